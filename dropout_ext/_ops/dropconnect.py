"""DropConnect on matrices, with a mask for each row of x or one for all. Backward keeps x, the weight and the key.

For a fixed mask the layer is linear in x and in its parameters, so derivatives of any order are the same two
operators again. The kernels take contiguous tensors, and are called as:

- ``dropconnect(x, weight, bias, key, threshold, gain, out)``
- ``dropconnect_backward(grad_out, x, weight, key, threshold, gain, for_x, for_weight, for_bias)``
- ``masked_matmul`` and ``masked_matmul_backward`` likewise, for one mask. The latter has no ``for_bias``.

The first two write each result as slices along a new first dimension, which are added up here in a fixed order.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import stream
from .._core.checks import check_supported, sum_dtype, why_unsupported
from .._core.entry import converting
from .._core.keys import Key, moved
from .._core.layout import allocator
from .._core.noise_kinds import BERNOULLI, Noise, noise_of
from .._core.primitive import Primitive, Run, batch_first
from ..backends import Kernel, kernel_for
from .noise import NOISE, NOISE_IN_PLACE

# A GPU thread draws four masks at a time, and 2^16 threads fill a large card.
_MASKS_IN_FLIGHT = 4 * 2**16
_LEAST_STEPS = 4
# With more rows the matmul, not the weight's traffic, takes the time, and the BLAS is better at that.
_MOST_FUSED_ROWS = 64
# The reference makes masks for a few rows at a time.
_MASK_ELEMENTS = 2**20
_ROW_MAJOR = (0, 1), (), False, ()

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def check_operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Checks the arguments of a linear layer, whose x may have any leading dimensions."""
    for name, part in (("x", x), ("weight", weight), ("bias", bias)):
        if part is None and name == "bias":
            continue
        if not isinstance(part, Tensor):
            raise TypeError(f"{name} has to be a Tensor, but got {type(part).__name__}")
        if reason := why_unsupported(part):
            raise TypeError(f"{name} is {reason}; it has to be a strided float32, float64, float16 or bfloat16 tensor")
        if part.dtype != x.dtype:
            raise TypeError(f"{name} has dtype {part.dtype} but x has {x.dtype}")
        if part.device != x.device:
            raise ValueError(f"{name} is on {part.device} but x is on {x.device}")
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}, but have to be (..., in) and (out, in)"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)} but weight has {tuple(weight.shape)}")


def _check_matrix(name: str, matrix: Tensor | None, shape: tuple[int, ...], like: Tensor) -> None:
    if matrix is not None and (matrix.shape, matrix.dtype, matrix.device) != (shape, like.dtype, like.device):
        raise ValueError(
            f"{name} has to be {like.dtype} of shape {shape} on {like.device}, but is {matrix.dtype} of shape "
            f"{tuple(matrix.shape)} on {matrix.device}. Was it changed after the forward pass?"
        )


def _on_contiguous(run: Run, *tensors: Tensor | None) -> Run:
    return converting(run, *[None if x is None or x.is_contiguous() else Tensor.contiguous for x in tensors])


def _row_blocks(columns: int) -> int:
    """The Philox blocks that mask the weights and the bias of one output for one row."""
    return columns // 8 + 1


def _slices_for(kernel: Kernel, like: Tensor, sums: int, steps: int, *shape: int) -> Callable[[], Tensor]:
    """Makes room for a result whose ``sums`` sums are cut to keep a GPU busy. How depends on the shapes alone."""
    slices = 1 if kernel.backend == "cpu" else max(1, min(_MASKS_IN_FLIGHT // sums, steps // _LEAST_STEPS))
    return allocator(like, (slices, *shape), sum_dtype(like.dtype))


def _total(slices: Tensor, dtype: torch.dtype) -> Tensor:
    # An operator's result must not be a view, which autograd would not let a caller change in place.
    return (slices.squeeze_(0) if len(slices) == 1 else slices.sum(0)).to(dtype)


def _has_tensor_cores(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def _fused_matmul(name: str, like: Tensor, rows: int, columns: int, outputs: int) -> Kernel | None:
    suits = 0 < rows <= _MOST_FUSED_ROWS and columns and outputs and columns % 8 == 0 and like.dtype != torch.float64
    return kernel_for(name, like.device) if suits and _has_tensor_cores(like.device) else None


def _masked(weight: Tensor, key: Key, p: float) -> Tensor:
    return NOISE.untracked.enter(weight, key, "bernoulli", p, *_ROW_MAJOR)


def _reference_masks(
    key: Key, noise: Noise, like: Tensor, columns: int, outputs: int
) -> Iterator[tuple[slice, Tensor]]:
    """Runs of the rows of ``like``, and their masks of shape (rows, out, in + 1)."""
    key, width = moved(key, like.device), 8 * _row_blocks(columns)
    per_row = outputs * width
    step = max(1, _MASK_ELEMENTS // max(1, per_row))
    for first in range(0, len(like), step):
        rows = min(step, len(like) - first)
        z = stream.noise_values(key, BERNOULLI, noise.threshold, rows * per_row, first * per_row)
        yield slice(first, first + rows), z.view(rows, outputs, width)[..., : columns + 1]


def _columns(x: Any, weight: Any) -> int:
    return (weight if x is None else x).shape[1]


def _with_ones(x: Tensor) -> Tensor:
    return F.pad(x.to(sum_dtype(x.dtype)), (0, 1), value=1.0).unsqueeze(1)


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, key: Key, p: float, _: bool) -> Tensor:
    noise = noise_of("bernoulli", p)
    parameters = F.pad(weight, (0, 1)) if bias is None else torch.cat([weight, bias[:, None]], 1)
    out = x.new_empty(len(x), len(weight))
    for rows, mask in _reference_masks(key, noise, x, x.shape[1], len(weight)):
        out[rows] = (mask * parameters * _with_ones(x[rows])).sum(2) * noise.gain_z
    return out


def _reference_backward(grad_out: Tensor, x: Tensor | None, weight: Tensor | None, key: Key, p: float) -> Gradients:
    noise, columns = noise_of("bernoulli", p), _columns(x, weight)
    grads, outputs = grad_out.to(sum_dtype(grad_out.dtype)).unsqueeze(2) * noise.gain_z, grad_out.shape[1]
    for_x, sums = grad_out.new_empty(len(grad_out), columns), grads.new_zeros(outputs, columns + 1)
    for rows, mask in _reference_masks(key, noise, grad_out, columns, outputs):
        passed = mask * grads[rows]
        if weight is not None:
            for_x[rows] = (passed[..., :-1] * weight).sum(1)
        if x is not None:
            sums += (passed * _with_ones(x[rows])).sum(0)
    for_weight, for_bias = (
        None if x is None else part.to(grad_out.dtype, copy=True, memory_format=torch.contiguous_format)
        for part in (sums[:, :-1], sums[:, -1])
    )
    return None if weight is None else for_x, for_weight, for_bias


def _backward_for_each_row(grad_out: Tensor, x: Tensor | None, weight: Tensor | None) -> Callable[..., Gradients]:
    (rows, outputs), columns, dtype = grad_out.shape, _columns(x, weight), grad_out.dtype
    kernel, blocks = kernel_for("dropconnect_backward", grad_out.device), _row_blocks(columns)
    if kernel is None or not (rows and columns and outputs):
        return _reference_backward
    empties = [
        None if weight is None else _slices_for(kernel, grad_out, rows * blocks, outputs, rows, columns),
        None if x is None else _slices_for(kernel, grad_out, outputs * blocks, rows, outputs, columns),
        None if x is None else _slices_for(kernel, grad_out, outputs * blocks, rows, outputs),
    ]

    def run(grad_out: Tensor, x: Tensor | None, weight: Tensor | None, key: Key, p: float) -> Gradients:
        noise, results = noise_of("bernoulli", p), [empty and empty() for empty in empties]
        kernel.run(grad_out, x, weight, key, noise.threshold, noise.gain_z, *results)
        for_x, for_weight, for_bias = (part if part is None else _total(part, dtype) for part in results)
        return for_x, for_weight, for_bias

    return run


def _backward_for_one_mask(grad_out: Tensor, x: Tensor | None, weight: Tensor | None) -> Callable[..., Gradients]:
    (rows, outputs), columns = grad_out.shape, _columns(x, weight)
    kernel = _fused_matmul("masked_matmul_backward", grad_out, rows, columns, outputs)
    empty_x, empty_weight = (allocator(grad_out, (size, columns), grad_out.dtype) for size in (rows, outputs))

    def run(grad_out: Tensor, x: Tensor | None, weight: Tensor | None, key: Key, p: float) -> Gradients:
        for_x, for_bias = None if weight is None else empty_x(), None if x is None else grad_out.sum(0)
        if kernel:
            noise, for_weight = noise_of("bernoulli", p), None if x is None else empty_weight()
            kernel.run(grad_out, x, weight, key, noise.threshold, noise.gain_z, for_x, for_weight)
            return for_x, for_weight, for_bias
        # One buffer serves the masked weight and its gradient. Autocast leaves alone a matmul that is given `out`.
        buffer = empty_weight() if weight is None else _masked(weight, key, p)
        if weight is not None:
            torch.mm(grad_out, buffer, out=for_x)
        if x is None:
            return for_x, None, None
        torch.mm(grad_out.t(), x, out=buffer)
        return for_x, NOISE_IN_PLACE.enter(buffer, key, "bernoulli", p, *_ROW_MAJOR), for_bias

    return run


def _wanted(needs: Sequence[bool], gradients: Sequence[Tensor | None]) -> tuple:
    return tuple([gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True)])


class DropConnect(Primitive):
    schema = "dropconnect(Tensor x, Tensor weight, Tensor? bias, Tensor key, float p, bool per_example) -> Tensor"

    def plan(self, x: Tensor, weight: Tensor, bias: Tensor | None, key: Any, p: float, per_example: bool) -> Run:
        check_operands(x, weight, bias)
        if x.dim() != 2:
            raise ValueError(f"the operator takes matrices, but got shape {tuple(x.shape)}")
        noise_of("bernoulli", p)
        (rows, columns), outputs = x.shape, len(weight)
        if per_example:
            kernel = kernel_for("dropconnect", x.device) if rows and columns and outputs else None
            if kernel is None:
                return _reference
            empty = _slices_for(kernel, x, rows * outputs, _row_blocks(columns), rows, outputs)
        elif kernel := _fused_matmul("masked_matmul", x, rows, columns, outputs):
            empty = allocator(x, (rows, outputs), x.dtype)
        else:
            return lambda x, weight, bias, key, p, _: F.linear(x, _masked(weight, key, p), bias)

        def run(x: Tensor, weight: Tensor, bias: Tensor | None, key: Key, p: float, per_example: bool) -> Tensor:
            noise = noise_of("bernoulli", p)
            kernel.run(x, weight, bias, key, noise.threshold, noise.gain_z, out := empty())
            return _total(out, x.dtype) if per_example else out

        return _on_contiguous(run, x, weight, bias)

    def fake(self, x: Tensor, weight: Tensor, *_: Any) -> Tensor:
        return x.new_empty(x.shape[0], weight.shape[0])

    def flops(self, x: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
        return 2 * x.shape[0] * weight.numel()

    def saved(self, needs: Sequence[bool], out: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple:
        return x if needs[1] or needs[2] else None, weight if needs[0] else None

    def vjp(self, needs: Sequence[bool], saved: tuple, grads: tuple[Tensor], *rest: Any) -> tuple:
        return _wanted(needs, DROPCONNECT_BACKWARD(grads[0], *saved, *rest))

    def jvp(self, tangents: tuple, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        return self(tangents[0], weight, None, *rest) + self(x, *tangents[1:], *rest)

    def batch(self, size: int, dims: Sequence[int | None], *arguments: Any) -> Tensor:
        if arguments[-1]:  # each entry has masks of its own to draw
            return super().batch(size, dims, *arguments)
        x, weight, bias, key, p, _ = arguments
        options = "bernoulli", p, *_ROW_MAJOR
        if dims[1] is None and dims[3] is None:
            masked = NOISE(weight, key, *options)
        else:
            masked = NOISE.batch(size, (dims[1], dims[3]), weight, key, *options)
        out = batch_first(x, dims[0], size) @ masked.mT
        return out if bias is None else out + batch_first(bias, dims[2], size).unsqueeze(1)


class DropConnectBackward(Primitive):
    """The gradient for x if there is a weight, and those for the parameters if there is an x. The rest are empty."""

    schema = (
        "dropconnect_backward(Tensor grad_out, Tensor? x, Tensor? weight, Tensor key, float p, bool per_example) "
        "-> (Tensor, Tensor, Tensor)"
    )

    def plan(
        self, grad_out: Tensor, x: Tensor | None, weight: Tensor | None, key: Any, p: float, per_example: bool
    ) -> Run:
        factor = weight if x is None else x
        if factor is None:
            raise ValueError("the backward pass needs x or the weight")
        if factor.dim() != 2 or grad_out.dim() != 2:
            raise ValueError(
                f"the operator takes matrices, but got shapes {tuple(grad_out.shape), tuple(factor.shape)}"
            )
        check_supported(grad_out)
        (rows, outputs), columns = grad_out.shape, factor.shape[1]
        _check_matrix("x", x, (rows, columns), grad_out)
        _check_matrix("weight", weight, (outputs, columns), grad_out)
        backward = (_backward_for_each_row if per_example else _backward_for_one_mask)(grad_out, x, weight)
        nothing = allocator(grad_out, (0,), grad_out.dtype)

        def run(*arguments: Any) -> tuple[Tensor, ...]:
            return tuple([nothing() if gradient is None else gradient for gradient in backward(*arguments[:-1])])

        return _on_contiguous(run, grad_out, x, weight)

    def fake(self, grad_out: Tensor, x: Tensor | None, weight: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
        rows, outputs = grad_out.shape
        for_x = [(0,) if weight is None else (rows, weight.shape[1])]
        for_parameters = [(0,), (0,)] if x is None else [(outputs, x.shape[1]), (outputs,)]
        return tuple(grad_out.new_empty(shape) for shape in (*for_x, *for_parameters))

    def flops(self, grad_out: Tensor, x: Tensor | None, weight: Tensor | None, *_: Any, **__: Any) -> int:
        return sum(2 * grad_out.numel() * factor.shape[1] for factor in (x, weight) if factor is not None)

    def saved(self, needs: Sequence[bool], out: tuple, *arguments: Any) -> tuple:
        return arguments[:3]

    def vjp(self, needs: Sequence[bool], saved: tuple, grads: tuple, *rest: Any) -> tuple:
        (grad_out, x, weight), (for_x, for_weight, for_bias) = saved, grads
        terms: list[tuple] = [] if weight is None else [(for_x, weight, None)]
        terms += [] if x is None else [(x, for_weight, for_bias)]
        first, *others = (DROPCONNECT(*term, *rest) for term in terms)
        grad_x, grad_weight, _ = self(
            grad_out, None if weight is None else for_x, None if x is None else for_weight, *rest
        )
        return _wanted(needs, (sum(others, first), grad_x, grad_weight))

    def jvp(self, tangents: tuple, grad_out: Tensor, x: Tensor | None, weight: Tensor | None, *rest: Any) -> tuple:
        for_x, for_weight, for_bias = self(tangents[0], x, weight, *rest)
        more_for_x, more_for_weight, _ = self(grad_out, *tangents[1:], *rest)
        return for_x + more_for_x, for_weight + more_for_weight, for_bias


DROPCONNECT, DROPCONNECT_BACKWARD = DropConnect(), DropConnectBackward()
