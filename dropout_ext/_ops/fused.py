"""``residual + dropout(activation(x + bias))`` in one pass each way, on the kernels of the noise operator.

Backward keeps the key, and also x and the bias if there is an activation. The residual may have another dtype than
x, as it does under autocast, and the output then has the wider one.

The kernels' ``fusion`` is ``(bias, other, activation, backward)``. Forward is ``other + gain * activation(x + bias)``,
and backward is ``other * gain * activation'(x + bias)``.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import check_beside, check_supported, sum_dtype
from .._core.entry import converting
from .._core.keys import Key
from .._core.layout import Dims, allocator, empty_in_order, layout_of
from .._core.noise_kinds import noise_of
from .._core.primitive import Primitive, Run
from ..backends import kernel_for
from .noise import NOISE, copier_for

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")


def check_activation(activation: str | None) -> None:
    if not (activation is None or (isinstance(activation, str) and activation in ACTIVATIONS)):
        raise ValueError(f"activation has to be one of {list(ACTIVATIONS)}, but got {activation!r}")


def _approximation(activation: str) -> str:
    return "tanh" if activation == "gelu_tanh" else "none"


def activate(x: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    if bias is not None:
        x = x + bias
    if activation is None:
        return x
    if activation == "relu":
        return F.relu(x)
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate=_approximation(activation))


def _activate_backward(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    if activation == "relu":
        return grad * ~(x <= 0)
    if activation == "silu":  # PyTorch's own kernel for this cannot be differentiated
        sigmoid = x.sigmoid()
        return grad * (sigmoid * (1 + x * (1 - sigmoid)))
    return torch.ops.aten.gelu_backward(grad, x, approximate=_approximation(activation))


def _dropout(x: Tensor, key: Key, p: float, order: Dims, window: Dims) -> Tensor:
    return NOISE(x, key, "bernoulli", p, order, (), False, window)


def dtype_of_sum(x: Tensor, residual: Tensor | None) -> torch.dtype:
    if residual is None or residual.dtype == x.dtype:
        return x.dtype
    return torch.float64 if torch.float64 in (x.dtype, residual.dtype) else torch.float32


def _plan(x: Tensor, bias: Tensor | None, other: Tensor | None, backward: bool, options: Sequence[Any]) -> Run | None:
    """A function of ``(x, bias, other, key, p, ...)``, or None if there is no kernel for these tensors."""
    p, order, activation, window = options
    check_supported(x)
    check_activation(activation)
    noise_of("bernoulli", p)
    if bias is not None:
        check_beside("bias", bias, x, x.shape[-1:])
        if bias.dtype != x.dtype or order[-1:] != (x.dim() - 1,):
            raise ValueError(f"bias is {bias.dtype} but x is {x.dtype}, or the order {order} does not end in its rows")
    if other is not None:
        check_supported(other)
        check_beside("the gradient" if backward else "residual", other, x, x.shape)
    dtypes = {x.dtype, (x if other is None else other).dtype}
    kernel = kernel_for("general_noise" if len(dtypes) > 1 or window else "noise", x.device)
    if kernel is None or not x.numel() or (len(dtypes) > 1 and torch.float64 in dtypes):
        return None
    layout = layout_of(x.shape, order, (), False, window)
    write, geometry = kernel.run, layout.geometry
    empty = allocator(x, x.shape, x.dtype if backward else dtype_of_sum(x, other), order)

    def run(x: Tensor, bias: Tensor | None, other: Tensor | None, key: Key, p: float, *_: Any) -> Tensor:
        write(x, out := empty(), key, noise_of("bernoulli", p), geometry, (bias, other, activation, backward))
        return out

    for_bias = None if bias is None or bias.is_contiguous() else Tensor.contiguous
    return converting(run, copier_for(kernel, x, layout), for_bias, copier_for(kernel, other, layout))


class Fused(Primitive):
    schema = (
        "fused(Tensor x, Tensor? bias, Tensor? residual, Tensor key, float p, int[] order, str? activation, "
        "SymInt[] window=[]) -> Tensor"
    )

    def plan(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, key: Any, *options: Any) -> Run:
        return _plan(x, bias, residual, False, options) or self.reference

    def fake(
        self, x: Tensor, bias: Any, residual: Tensor | None, key: Tensor, p: float, order: Dims, *_: Any
    ) -> Tensor:
        return empty_in_order(x, order, dtype_of_sum(x, residual))

    def expansion(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, key: Key, *options: Any) -> Tensor:
        p, order, activation, window = options
        out = _dropout(activate(x.to(sum_dtype(x.dtype)), bias, activation), key, p, order, window)
        return (out if residual is None else out + residual).to(dtype_of_sum(x, residual))

    def saved(self, needs: Sequence[bool], out: Tensor, x: Tensor, bias: Tensor | None, *rest: Any) -> tuple:
        *_, activation, _ = rest
        return (x, bias) if activation is not None and (needs[0] or needs[1]) else ()

    def vjp(self, needs: Sequence[bool], saved: tuple, grads: tuple[Tensor], key: Key, *options: Any) -> tuple:
        (grad_out,), (p, order, activation, window), grad_x, grad_bias = grads, options, None, None
        if activation is not None and (needs[0] or needs[1]):
            grad_x = FUSED_BACKWARD(grad_out, *saved, key, *options)
        elif needs[0] or needs[1]:
            grad_x = _dropout(grad_out, key, p, order, window)
        if grad_x is not None and needs[1]:
            grad_bias = grad_x.sum_to_size(grad_x.shape[-1])
        return grad_x if needs[0] else None, grad_bias, grad_out if needs[2] else None


class FusedBackward(Primitive):
    """The gradient for x, where there is an activation."""

    schema = (
        "fused_backward(Tensor grad_out, Tensor x, Tensor? bias, Tensor key, float p, int[] order, str activation, "
        "SymInt[] window=[]) -> Tensor"
    )

    def plan(self, grad_out: Tensor, x: Tensor, bias: Tensor | None, key: Any, *options: Any) -> Run:
        if (run := _plan(x, bias, grad_out, True, options)) is None:
            return self.reference
        return lambda grad_out, x, bias, key, p, *_: run(x, bias, grad_out, key, p)

    def fake(self, grad_out: Tensor, x: Tensor, bias: Any, key: Tensor, p: float, order: Dims, *_: Any) -> Tensor:
        return empty_in_order(x, order)

    def expansion(self, grad_out: Tensor, x: Tensor, bias: Tensor | None, key: Key, *options: Any) -> Tensor:
        (p, order, activation, window), wide = options, sum_dtype(x.dtype)
        passed = _dropout(grad_out.to(wide), key, p, order, window)
        return _activate_backward(passed, activate(x.to(wide), bias, None), activation).to(x.dtype)


FUSED, FUSED_BACKWARD = Fused(), FusedBackward()
