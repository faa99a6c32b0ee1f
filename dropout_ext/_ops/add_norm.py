"""``sum = residual + dropout((x + x_bias) * scale)`` and the norm of each of its rows, in one pass each way.

The mask counts in row-major order, and both results are contiguous. Backward keeps the key, the sum and the
parameters, and x only for the scale's gradient. It takes each row's statistics again. The kernels are called as:

- ``add_norm(x, residual, parameters, options, out, sum)``
- ``add_norm_backward(grad_out, grad_sum, sum, x, parameters, options, (for_x, for_residual, for_parameters))``

``parameters`` is ``(weight, bias, x_bias, scale)`` and ``options`` is ``(key, noise, geometry, rms, eps)``. The rows of
``for_parameters`` take the first two, three or four of their gradients. Any tensor but the first may be None, except
``out`` and backward's ``sum``. The residual has the sum's dtype.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, contiguous_format, empty_like

from .._core.checks import DTYPES, check_beside, check_storage, check_supported, sum_dtype
from .._core.keys import Key, key_beside
from .._core.layout import Dims, layout_of
from .._core.noise_kinds import noise_of
from .._core.primitive import Primitive
from .._core.torch_private import inside_forward_ad, is_plain, is_plain_tensor
from ..backends import kernel_for
from .fused import dtype_of_sum
from .noise import NOISE

PARAMETERS = ("weight", "bias", "x_bias", "scale")

Parameters = Sequence[Tensor | None]


class Options(NamedTuple):
    """What follows the key in both schemas."""

    p: float
    shared: Dims
    rms: bool
    eps: float
    x_dtype: torch.dtype  # for backward, which does not keep x
    window: Dims


_OPTIONS = "float p, int[] shared, bool rms, float eps, ScalarType x_dtype, SymInt[] window"


def check_eps(eps: float) -> None:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps has to be finite and not negative, but got {eps}")


def are_plain(first: Tensor, *others: Any) -> bool:
    """Whether a call is plain. Of ``others``, only the tensors count."""
    if not is_plain(first):
        return False
    for other in others:  # noqa: SIM110 (a generator would take longer than the tests do)
        if other is not None and isinstance(other, Tensor) and not is_plain_tensor(other):
            return False
    return True


def _refuse(name: str, part: Tensor, x: Tensor, shape: tuple[int, ...]) -> NoReturn:
    check_beside(name, part, x, shape)
    raise TypeError(f"{name} has dtype {part.dtype}; it has to be float32, float64, float16 or bfloat16")


def check_parts(x: Tensor, residual: Tensor | None, parameters: Parameters, second: str = "residual") -> None:
    """Checks shapes, devices and dtypes. ``second`` is the name of the tensor in the residual's place."""
    shape, device = x.shape, x.device
    if not shape:
        raise ValueError("x is a scalar, but the norm needs a last dimension")
    if x.dtype not in DTYPES:
        check_supported(x)
    wanted, row = tuple(shape), (shape[-1],)
    for index, part in enumerate((residual, *parameters)):
        if part is not None and not (
            isinstance(part, Tensor) and part.shape == wanted and part.device == device and part.dtype in DTYPES
        ):
            _refuse((second, *PARAMETERS)[index], part, x, wanted)
        wanted = row


def result_dtypes(x: Tensor, residual: Tensor | None, weight: Tensor | None) -> tuple[torch.dtype, torch.dtype]:
    """Those of the normalised output and of the sum. A 16-bit model keeps its dtype beside a float32 residual."""
    dtype = dtype_of_sum(x, residual)
    return x.dtype if dtype == torch.float32 and weight is not None and weight.dtype == x.dtype else dtype, dtype


def branch(x: Tensor, x_bias: Tensor | None, scale: Tensor | None) -> Tensor:
    """What dropout is applied to."""
    x = x if x_bias is None else x + x_bias
    return x if scale is None else x * scale


def _centred(total: Tensor) -> Tensor:
    """A shift that changes no layer norm, but keeps it accurate when the mean is far larger than the spread."""
    return total - total.detach().mean(-1, keepdim=True)


def _normalised(total: Tensor, rms: bool, eps: float) -> tuple[Tensor, Tensor]:
    """The rows, and the factor of each."""
    if not rms:
        total = _centred(total)
        total = total - total.mean(-1, keepdim=True)
    factor = (total.square().mean(-1, keepdim=True) + eps).rsqrt()
    return total * factor, factor


def torch_norm(total: Tensor, weight: Tensor | None, bias: Tensor | None, rms: bool, eps: float) -> Tensor:
    """PyTorch's norm, with parameters of any dtype."""
    dtype = total.dtype
    if (weight is not None and weight.dtype != dtype) or (bias is not None and bias.dtype != dtype):
        total = total.to(sum_dtype(dtype))
        weight, bias = (part if part is None else part.to(total.dtype) for part in (weight, bias))
    if not rms:
        return torch.layer_norm(total, (total.shape[-1],), weight, bias, eps)
    out = torch.rms_norm(total, (total.shape[-1],), weight, eps)
    return out if bias is None else out + bias


def _dropout(x: Tensor, key: Key, options: Options) -> Tensor:
    if options.p == 0:
        return x
    return NOISE(x, key, "bernoulli", options.p, tuple(range(x.dim())), options.shared, False, options.window)


def _readable(x: Tensor, dtype: torch.dtype, rows_anywhere: bool = False) -> Tensor:
    """``x`` in this dtype and contiguous, or with contiguous rows if those may lie anywhere."""
    if x.dtype == dtype and (x.is_contiguous() or (rows_anywhere and x.stride(-1) == 1)):
        return x
    check_storage(x)
    return _empty(x, dtype).copy_(x)


def _empty(like: Tensor, dtype: torch.dtype) -> Tensor:
    return empty_like(like, dtype=dtype, memory_format=contiguous_format)


def _parameters_for(dtype: torch.dtype, parameters: Parameters) -> tuple:
    """The kernels read parameters of any dtype, except that float64 goes only with float64."""
    wide, readable = sum_dtype(dtype), []
    for part in parameters:
        if part is not None and not (part.dtype == dtype and part.is_contiguous()):
            part = _readable(part, part.dtype if sum_dtype(part.dtype) == wide else wide)
        readable.append(part)
    return tuple(readable)


@lru_cache(maxsize=1024)
def _settings(shape: Dims, dtype: torch.dtype, options: Options) -> tuple | None:
    """The kernels' ``options`` after the key, for a sum of this dtype. None if no kernel takes the call."""
    geometry = layout_of(shape, tuple(range(len(shape))), options.shared, False, options.window).geometry
    if not geometry or not geometry.size or dtype not in (options.x_dtype, sum_dtype(options.x_dtype)):
        return None
    return noise_of("bernoulli", options.p), geometry, options.rms, options.eps


def forward(
    x: Tensor, residual: Tensor | None, parameters: Parameters, key: Key, options: Options, keeps_sum: bool
) -> tuple[Tensor, Tensor | None]:
    """The operator on plain tensors that `check_parts` has passed. A sum that is not kept never goes to memory."""
    out_dtype, dtype = result_dtypes(x, residual, parameters[0])
    kernel, settings = kernel_for("add_norm", x.device), _settings(x.shape, dtype, options)
    # The CPU's binding checks every tensor itself, and its kernels find each row wherever it lies.
    native = kernel is not None and kernel.backend == "cpu"
    if not (native and settings):
        check_storage(x, residual, *parameters)
    if kernel is None or settings is None:
        return ADD_NORM.reference(x, residual, *parameters, key, *options)
    out, total = _empty(x, out_dtype), _empty(x, dtype) if keeps_sum else None
    kernel.run(
        _readable(x, x.dtype, native),
        residual if residual is None else _readable(residual, dtype, native),
        _parameters_for(dtype, parameters),
        (key if type(key) is list else key_beside(x, key), *settings),  # type: ignore[arg-type]
        out,
        total,
    )
    return out, total


def _check_backward(grad_out: Tensor, grad_sum: Tensor | None, saved: Sequence[Any], count: int) -> None:
    total, x, weight, x_bias, scale = saved
    check_parts(total, grad_out, (weight, None, x_bias, scale), "the output's gradient")
    check_parts(total, grad_sum, (), "the sum's gradient")
    check_parts(total, x, (), "the saved x")
    check_storage(grad_out, grad_sum, *saved)
    if count not in ((0, 2, 3) if x is None else (4,)):
        raise ValueError(f"parameters has to be 0, 2 or 3, or 4 if x is given, but got {count}")


def _backward(
    grad_out: Tensor, grad_sum: Tensor | None, saved: Sequence[Any], key: Key, options: Options, wanted: Sequence[Any]
) -> tuple:
    """The backward operator on plain tensors, except that a result that is not wanted may be None."""
    (total, x, weight, x_bias, scale), (for_x, for_residual, count) = saved, wanted
    dtype, x_dtype = total.dtype, options.x_dtype
    kernel, settings = kernel_for("add_norm_backward", total.device), _settings(total.shape, dtype, options)
    native = kernel is not None and kernel.backend == "cpu"
    if not (native and settings):
        _check_backward(grad_out, grad_sum, saved, count)
    if kernel is None or settings is None:
        return ADD_NORM_BACKWARD.reference(grad_out, grad_sum, *saved, key, *options, *wanted)
    results = (
        _empty(total, x_dtype) if for_x else None,
        _empty(total, dtype) if for_residual else None,
        _for_parameters(total, count) if count else None,
    )
    kernel.run(
        _readable(grad_out, x_dtype if grad_out.dtype == x_dtype else dtype, native),
        grad_sum if grad_sum is None else _readable(grad_sum, dtype, native),
        _readable(total, dtype),
        x if x is None else _readable(x, x_dtype),
        _parameters_for(dtype, (weight, None, x_bias, scale)),
        (key if type(key) is list else key_beside(total, key), *settings),  # type: ignore[arg-type]
        results,
    )
    return results


def _for_parameters(total: Tensor, count: int) -> Tensor:
    return torch.empty(count, *total.shape[-1:], dtype=sum_dtype(total.dtype), device=total.device)


class AddNorm(Primitive):
    """Returns the normalised output and the sum."""

    schema = (
        "add_norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? x_bias, Tensor? scale, "
        f"Tensor key, {_OPTIONS}) -> (Tensor, Tensor)"
    )
    takes_missing_grads = True

    def launch(self, x: Tensor, residual: Tensor | None, *rest: Any) -> tuple:
        parameters, options = rest[:4], Options(*rest[5:])
        check_parts(x, residual, parameters)
        if x.dtype != options.x_dtype:
            raise ValueError(f"x has dtype {x.dtype}, but x_dtype is {options.x_dtype}")
        return forward(x, residual, parameters, rest[4], options, True)

    def recorded(self, x: Tensor, residual: Tensor | None, parameters: Parameters, key: Key, options: Options) -> tuple:
        """`forward` with an autograd node. It spares a call the checks that its caller has made."""
        return self._record(
            lambda *_: forward(x, residual, parameters, key, options, True), (key, *options), x, residual, *parameters
        )

    def fake(self, x: Tensor, residual: Tensor | None, weight: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
        return tuple(_empty(x, dtype) for dtype in result_dtypes(x, residual, weight))

    def expansion(self, x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        (weight, bias, x_bias, scale, key), options = rest[:5], Options(*rest[5:])
        out_dtype, dtype = result_dtypes(x, residual, weight)
        total = _dropout(branch(x.to(sum_dtype(dtype)), x_bias, scale), key, options)
        total = (total if residual is None else total + residual).to(dtype, copy=total is x)
        rows = total.to(sum_dtype(dtype))
        if not inside_forward_ad():
            out = torch_norm(rows if options.rms else _centred(rows), weight, bias, options.rms, options.eps)
            return out.to(out_dtype), total
        # The tangent of PyTorch's layer norm treats its statistics as constants, which spoils higher derivatives.
        out = branch(_normalised(rows, options.rms, options.eps)[0], None, weight)
        return branch(out, bias, None).to(out_dtype), total

    def saved(self, needs: Sequence[bool], out: tuple, x: Tensor, _: Any, weight: Any, *rest: Any) -> tuple:
        _, x_bias, scale = rest[:3]
        return out[1], x if needs[5] else None, weight, x_bias if needs[5] else None, scale

    def vjp(self, needs: Sequence[bool], saved: tuple, grads: tuple, key: Key, *rest: Any) -> tuple:
        (grad_out, grad_sum), (total, _, _, _, scale), options = grads, saved, Options(*rest)
        if grad_out is None:
            grad_out = torch.zeros_like(total)
        # Where x enters the sum as it is, one tensor is the gradient of both terms.
        alike = options.p == 0 and scale is None and options.x_dtype == total.dtype
        count = 4 if needs[5] else 3 if needs[4] else 2 if needs[2] or needs[3] else 0
        wanted = (False, needs[0] or needs[1], count) if alike else (needs[0], needs[1], count)
        if not torch.is_grad_enabled() and are_plain(grad_out, grad_sum, *saved, key):
            for_x, for_residual, rows = _backward(grad_out, grad_sum, saved, key, options, wanted)
        else:
            for_x, for_residual, rows = ADD_NORM_BACKWARD(grad_out, grad_sum, *saved, key, *rest, *wanted)
        gradients = for_residual if alike else for_x, for_residual, *(rows.unbind() if count else ())
        return tuple([gradients[index] if needed else None for index, needed in enumerate(needs)])


class AddNormBackward(Primitive):
    """The gradients for x and the residual, each empty unless wanted, and a row for each of the first parameters."""

    schema = (
        "add_norm_backward(Tensor grad_out, Tensor? grad_sum, Tensor sum, Tensor? x, Tensor? weight, Tensor? x_bias, "
        f"Tensor? scale, Tensor key, {_OPTIONS}, bool for_x, bool for_residual, int parameters) "
        "-> (Tensor, Tensor, Tensor)"
    )

    def launch(self, grad_out: Tensor, grad_sum: Tensor | None, *rest: Any) -> tuple:
        saved, key, options, wanted = rest[:5], rest[5], Options(*rest[6:-3]), rest[-3:]
        results = _backward(grad_out, grad_sum, saved, key, options, wanted)
        if all(wanted):
            return results
        empties = self.fake(grad_out, grad_sum, *rest[:-3], False, False, 0)
        return tuple(empty if result is None else result for result, empty in zip(results, empties, strict=True))

    def fake(self, grad_out: Tensor, grad_sum: Any, total: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        x_dtype, _, for_x, for_residual, count = rest[-5:]
        return (
            _empty(total, x_dtype) if for_x else total.new_empty(0, dtype=x_dtype),
            _empty(total, total.dtype) if for_residual else total.new_empty(0),
            _for_parameters(total, count),
        )

    def expansion(self, grad_out: Tensor, grad_sum: Tensor | None, total: Tensor, x: Any, *rest: Any) -> tuple:
        (weight, x_bias, scale, key), options, (for_x, for_residual, count) = rest[:4], Options(*rest[4:-3]), rest[-3:]
        wide, width = sum_dtype(total.dtype), total.shape[-1]
        normalised, factor = _normalised(total.to(wide), options.rms, options.eps)
        grad = branch(grad_out.to(wide), None, weight)
        grad = grad if options.rms else grad - grad.mean(-1, keepdim=True)
        grad = grad - normalised * (grad * normalised).mean(-1, keepdim=True)
        grad = grad * factor if grad_sum is None else grad * factor + grad_sum
        passed = _dropout(grad, key, options)
        grad_x = branch(passed, None, scale)
        terms = [grad_out * normalised, grad_out.to(wide), grad_x][:count]
        terms += [] if x is None else [passed * branch(x.to(wide), x_bias, None)]
        return (
            grad_x.to(options.x_dtype) if for_x else total.new_empty(0, dtype=options.x_dtype),
            grad.to(total.dtype) if for_residual else total.new_empty(0),
            torch.stack([term.sum_to_size(width) for term in terms]).to(wide) if count else _for_parameters(total, 0),
        )


ADD_NORM, ADD_NORM_BACKWARD = AddNorm(), AddNormBackward()
