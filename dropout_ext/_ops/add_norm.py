"""``sum = residual + dropout((x + x_bias) * scale)`` and the norm of each of its rows, in one pass each way.

The mask counts in row-major order, and both results are contiguous. Backward keeps the key, the sum and the
parameters, and x only for the scale's gradient. It takes each row's statistics again. The kernels are called as:

- ``add_norm(x, residual, parameters, options, out, sum)``
- ``add_norm_backward(grad_out, grad_sum, sum, x, parameters, options, (for_x, for_residual, for_parameters))``

``parameters`` is ``(weight, bias, x_bias, scale)`` and ``options`` is ``(key, noise, geometry, rms, eps)``. The rows of
``for_parameters`` take the first two, three or four of their gradients, on the CPU in the dtype that sums are taken in.
Any tensor but the first may be None, except ``out`` and backward's ``sum``. The residual has the sum's dtype.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import DTYPES, check_beside, check_number, check_supported, sum_dtype
from .._core.entry import converting
from .._core.keys import Key
from .._core.layout import Dims, Geometry, allocator, empty_in_order, layout_of
from .._core.noise_kinds import noise_of
from .._core.primitive import Primitive, Run
from .._core.torch_private import inside_forward_ad
from ..backends import Kernel, kernel_for
from .fused import dtype_of_sum
from .noise import NOISE

PARAMETERS = ("weight", "bias", "x_bias", "scale")

Parameters = Sequence[Tensor | None]


class Options(NamedTuple):
    """What follows the key in the forward operator's schema."""

    p: float
    shared: Dims
    rms: bool
    eps: float
    x_dtype: torch.dtype  # for backward, which does not keep x
    window: Dims
    parameter_dtype: torch.dtype | None = None  # for backward: that of all the parameters, if they have one


class Backward(NamedTuple):
    """The backward operator's arguments."""

    grad_out: Tensor
    grad_sum: Tensor | None
    total: Tensor
    x: Tensor | None
    weight: Tensor | None
    x_bias: Tensor | None
    scale: Tensor | None
    key: Key
    p: float
    shared: Dims
    rms: bool
    eps: float
    x_dtype: torch.dtype
    window: Dims
    for_x: bool
    for_residual: bool
    parameters: int
    parameter_dtype: torch.dtype | None = None

    def results(self) -> list[tuple[Sequence[int], torch.dtype]]:
        """The shape and dtype of each."""
        shape, dtype = self.total.shape, self.total.dtype
        return [
            (shape if self.for_x else (0,), self.x_dtype),
            (shape if self.for_residual else (0,), dtype),
            ((self.parameters, shape[-1]), self.parameter_dtype or sum_dtype(dtype)),
        ]


_OPTIONS = "float p, int[] shared, bool rms, float eps, ScalarType x_dtype, SymInt[] window"


def check_eps(eps: float) -> None:
    check_number("eps", eps)
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps has to be finite and not negative, but got {eps}")


def check_parts(x: Tensor, residual: Tensor | None, parameters: Parameters, second: str = "residual") -> None:
    """Checks shapes, devices and dtypes. ``second`` is the name of the tensor in the residual's place."""
    if not x.dim():
        raise ValueError("x is a scalar, but the norm needs a last dimension")
    if x.dtype not in DTYPES:
        check_supported(x)
    for name, part in zip((second, *PARAMETERS), (residual, *parameters), strict=False):
        if part is not None:
            check_beside(name, part, x, x.shape if name == second else x.shape[-1:])
            if part.dtype not in DTYPES:
                raise TypeError(f"{name} has dtype {part.dtype}; it has to be float32, float64, float16 or bfloat16")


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


def _dropout(x: Tensor, key: Key, options: Options | Backward) -> Tensor:
    if options.p == 0:
        return x
    return NOISE(x, key, "bernoulli", options.p, tuple(range(x.dim())), options.shared, False, options.window)


def _copier(x: Tensor | None, dtype: torch.dtype, rows_anywhere: bool = False) -> Callable[[Tensor], Tensor] | None:
    """None if ``x`` has this dtype and is contiguous, or has contiguous rows where those may lie anywhere."""
    if x is None or (x.dtype == dtype and (x.is_contiguous() or (rows_anywhere and x.stride(-1) == 1))):
        return None
    empty = allocator(x, x.shape, dtype)
    return lambda x: empty().copy_(x)


def _parameter_copiers(dtype: torch.dtype, parameters: Parameters) -> list:
    """The kernels read parameters of any dtype, except that float64 goes only with float64."""
    wide = sum_dtype(dtype)
    return [
        part if part is None else _copier(part, part.dtype if sum_dtype(part.dtype) == wide else wide)
        for part in parameters
    ]


def _kernel_and_geometry(
    name: str, like: Tensor, dtype: torch.dtype, options: Options | Backward
) -> tuple[Kernel, Geometry] | None:
    """For a sum of this dtype. None if no kernel takes the call."""
    noise_of("bernoulli", options.p)
    geometry = layout_of(like.shape, tuple(range(like.dim())), options.shared, False, options.window).geometry
    kernel, can_mix = kernel_for(name, like.device), dtype in (options.x_dtype, sum_dtype(options.x_dtype))
    return (kernel, geometry) if kernel and geometry and geometry.size and can_mix else None


def _nothing() -> None:
    return None


class AddNorm(Primitive):
    """Returns the normalised output and the sum."""

    schema = (
        "add_norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? x_bias, Tensor? scale, "
        f"Tensor key, {_OPTIONS}, ScalarType? parameter_dtype=None) -> (Tensor, Tensor)"
    )
    takes_missing_grads = True

    def plan(self, x: Tensor, residual: Tensor | None, *rest: Any, keeps_sum: bool = True) -> Run:
        """A sum that is not kept never goes to memory, and None takes its place."""
        parameters, options = rest[:4], Options(*rest[5:])
        check_parts(x, residual, parameters)
        if x.dtype != options.x_dtype:
            raise ValueError(f"x has dtype {x.dtype}, but x_dtype is {options.x_dtype}")
        out_dtype, dtype = result_dtypes(x, residual, parameters[0])
        if (found := _kernel_and_geometry("add_norm", x, dtype, options)) is None:
            return self.reference
        ((backend, write), geometry), rms, eps = found, options.rms, options.eps
        empty_out, empty_sum = allocator(x, x.shape, out_dtype), allocator(x, x.shape, dtype) if keeps_sum else _nothing

        def run(
            x: Tensor, residual: Any, weight: Any, bias: Any, x_bias: Any, scale: Any, key: Key, p: float, *_: Any
        ) -> tuple:
            out, total = empty_out(), empty_sum()
            write(
                x,
                residual,
                (weight, bias, x_bias, scale),
                (key, noise_of("bernoulli", p), geometry, rms, eps),
                out,
                total,
            )
            return out, total

        copiers = _copier(x, x.dtype, backend == "cpu"), _copier(residual, dtype, backend == "cpu")
        return converting(run, *copiers, *_parameter_copiers(dtype, parameters))

    def fake(self, x: Tensor, residual: Tensor | None, weight: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
        return tuple(empty_in_order(x, tuple(range(x.dim())), dtype) for dtype in result_dtypes(x, residual, weight))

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
        (_, x_bias, scale), needs_scale = rest[:3], needs[-1]
        return out[1], x if needs_scale else None, weight, x_bias if needs_scale else None, scale

    def vjp(self, needs: Sequence[bool], saved: tuple, grads: tuple, key: Key, *options: Any) -> tuple:
        (grad_out, grad_sum), (total, _, _, _, scale) = grads, saved
        needs_x, needs_residual, needs_weight, needs_bias, needs_x_bias, needs_scale = needs
        p, shared, rms, eps, x_dtype, window, parameter_dtype = options
        if grad_out is None:
            grad_out = torch.zeros_like(total)
        # Where x enters the sum as it is, one tensor is the gradient of both terms.
        alike = p == 0 and scale is None and x_dtype == total.dtype
        count = 4 if needs_scale else 3 if needs_x_bias else 2 if needs_weight or needs_bias else 0
        wanted = (False, needs_x or needs_residual) if alike else (needs_x, needs_residual)
        for_x, for_residual, rows = ADD_NORM_BACKWARD(
            grad_out, grad_sum, *saved, key, p, shared, rms, eps, x_dtype, window, *wanted, count, parameter_dtype
        )
        gradients = for_residual if alike else for_x, for_residual, *(rows.unbind() if count else ())
        return tuple([gradients[index] if needed else None for index, needed in enumerate(needs)])


class AddNormBackward(Primitive):
    """The gradients for x and the residual, each empty unless wanted, and a row for each of the first parameters."""

    schema = (
        "add_norm_backward(Tensor grad_out, Tensor? grad_sum, Tensor sum, Tensor? x, Tensor? weight, Tensor? x_bias, "
        f"Tensor? scale, Tensor key, {_OPTIONS}, bool for_x, bool for_residual, int parameters, "
        "ScalarType? parameter_dtype=None) -> (Tensor, Tensor, Tensor)"
    )

    def plan(self, *arguments: Any) -> Run:
        call = Backward(*arguments)
        total, parameters = call.total, (call.weight, call.x_bias, call.scale)
        check_parts(total, call.grad_out, (call.weight, None, call.x_bias, call.scale), "the output's gradient")
        check_parts(total, call.grad_sum, (), "the sum's gradient")
        check_parts(total, call.x, (), "the saved x")
        if call.parameters not in ((0, 2, 3) if call.x is None else (4,)):
            raise ValueError(f"parameters has to be 0, 2 or 3, or 4 if x is given, but got {call.parameters}")
        if (found := _kernel_and_geometry("add_norm_backward", total, total.dtype, call)) is None:
            return self.reference
        ((backend, write), geometry), rms, eps = found, call.rms, call.eps
        *for_rows, (shape, dtype) = call.results()
        written = sum_dtype(total.dtype) if backend == "cpu" else dtype
        empty_x, empty_residual, empty_parameters = (allocator(total, *each) for each in (*for_rows, (shape, written)))
        wants_x, wants_residual, count = call.for_x, call.for_residual, call.parameters

        def run(
            grad_out: Tensor,
            grad_sum: Any,
            total: Tensor,
            x: Any,
            weight: Any,
            x_bias: Any,
            scale: Any,
            key: Key,
            p: float,
            *_: Any,
        ) -> tuple:
            for_x, for_residual, rows = empty_x(), empty_residual(), empty_parameters()
            options = key, noise_of("bernoulli", p), geometry, rms, eps
            results = for_x if wants_x else None, for_residual if wants_residual else None, rows if count else None
            write(grad_out, grad_sum, total, x, (weight, None, x_bias, scale), options, results)
            return for_x, for_residual, rows if written == dtype else rows.to(dtype)

        return converting(
            run,
            _copier(
                call.grad_out, call.x_dtype if call.grad_out.dtype == call.x_dtype else total.dtype, backend == "cpu"
            ),
            _copier(call.grad_sum, total.dtype, backend == "cpu"),
            _copier(total, total.dtype),
            _copier(call.x, call.x_dtype),
            *_parameter_copiers(total.dtype, parameters),
        )

    def fake(self, *arguments: Any) -> tuple[Tensor, ...]:
        call = Backward(*arguments)
        return tuple(call.total.new_empty(shape, dtype=dtype) for shape, dtype in call.results())

    def expansion(self, *arguments: Any) -> tuple:
        call = Backward(*arguments)
        total, wide = call.total, sum_dtype(call.total.dtype)
        normalised, factor = _normalised(total.to(wide), call.rms, call.eps)
        grad = branch(call.grad_out.to(wide), None, call.weight)
        grad = grad if call.rms else grad - grad.mean(-1, keepdim=True)
        grad = grad - normalised * (grad * normalised).mean(-1, keepdim=True)
        grad = grad * factor if call.grad_sum is None else grad * factor + call.grad_sum
        passed = _dropout(grad, call.key, call)
        grad_x = branch(passed, None, call.scale)
        terms = [call.grad_out * normalised, call.grad_out.to(wide), grad_x][: call.parameters]
        terms += [] if call.x is None else [passed * branch(call.x.to(wide), call.x_bias, None)]
        rows = torch.stack([term.sum_to_size(total.shape[-1]) for term in terms]) if terms else None
        wanted = call.for_x, call.for_residual, rows is not None
        return tuple(
            value.to(dtype) if is_wanted else total.new_empty(shape, dtype=dtype)  # type: ignore[union-attr]
            for value, is_wanted, (shape, dtype) in zip((grad_x, grad, rows), wanted, call.results(), strict=True)
        )


ADD_NORM, ADD_NORM_BACKWARD = AddNorm(), AddNormBackward()
# For plain calls that need neither the sum nor gradients.
NORM_ALONE = ADD_NORM.entry_for(lambda *call: ADD_NORM.as_plan(ADD_NORM.plan(*call, keeps_sum=False), call))
