"""``residual + dropout(activation(x + bias))`` in one pass each way, on the kernels of the noise operator.

Backward keeps the key, and also x and the bias if there is an activation. The residual may have another dtype than
x, as it does under autocast, and the output then has the wider one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from .._core.checks import check_beside, check_supported, sum_dtype
from .._core.keys import Key, checked_source, key_beside
from .._core.layout import Dims, choose_walk, empty_in_order, in_order, layout_of, order_of, walk_for
from .._core.noise_kinds import noise_of
from .._core.primitive import Primitive, kept_whole, key_tensor
from .._core.torch_private import is_plain
from ..backends import kernel_for
from .noise import NOISE, laid_out_for
from .shards import is_dtensor, on_shards, whole_key

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")


class Fusion(NamedTuple):
    """Forward is ``other + gain * activation(x + bias)``; backward ``other * gain * activation'(x + bias)``."""

    bias: Tensor | None
    other: Tensor | None
    activation: str | None
    backward: bool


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


def _launch(x: Tensor, fusion: Fusion, key: Key, options: Sequence[Any], dtype: torch.dtype) -> Tensor | None:
    """None if there is no kernel for these tensors."""
    (bias, other, activation, backward), (p, order, _, window) = fusion, options
    check_supported(x)
    check_activation(activation)
    if bias is not None:
        check_beside("bias", bias, x, x.shape[-1:])
        if bias.dtype != x.dtype or order[-1:] != (x.dim() - 1,):
            raise ValueError(f"bias is {bias.dtype} but x is {x.dtype}, or the order {order} does not end in its rows")
    if other is not None:
        check_supported(other)
        check_beside("the gradient" if backward else "residual", other, x, x.shape)
    mixed = other is not None and other.dtype != x.dtype
    kernel = kernel_for("general_noise" if mixed or window else "noise", x.device)
    if kernel is None or not x.numel() or (mixed and torch.float64 in (x.dtype, other.dtype)):  # type: ignore[union-attr]
        return None
    layout = layout_of(x.shape, order, (), False, window)
    out = x.new_empty_strided(x.shape, layout.strides, dtype=dtype)
    parts = bias if bias is None else bias.contiguous(), other if other is None else laid_out_for(kernel, other, layout)
    key = key if isinstance(key, list) else key_beside(x, key)
    noise = noise_of("bernoulli", p)
    kernel.run(laid_out_for(kernel, x, layout), out, key, noise, layout.geometry, (*parts, activation, backward))
    return out


class Fused(Primitive):
    schema = (
        "fused(Tensor x, Tensor? bias, Tensor? residual, Tensor key, float p, int[] order, str? activation, "
        "SymInt[] window=[]) -> Tensor"
    )

    def launch(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, key: Key, *options: Any) -> Tensor:
        out = _launch(x, Fusion(bias, residual, options[2], False), key, options, dtype_of_sum(x, residual))
        return self.reference(x, bias, residual, key, *options) if out is None else out

    def fake(
        self, x: Tensor, bias: Any, residual: Tensor | None, key: Tensor, p: float, order: Dims, *_: Any
    ) -> Tensor:
        return empty_in_order(x, order, dtype_of_sum(x, residual))

    def expansion(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, key: Key, *options: Any) -> Tensor:
        p, order, activation, window = options
        out = _dropout(activate(x.to(sum_dtype(x.dtype)), bias, activation), key, p, order, window)
        return (out if residual is None else out + residual).to(dtype_of_sum(x, residual))

    def saved(self, needs: Sequence[bool], out: Tensor, x: Tensor, bias: Tensor | None, *rest: Any) -> tuple:
        return (x, bias) if rest[-2] is not None and (needs[0] or needs[1]) else ()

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

    def launch(self, grad_out: Tensor, x: Tensor, bias: Tensor | None, key: Key, *options: Any) -> Tensor:
        out = _launch(x, Fusion(bias, grad_out, options[2], True), key, options, x.dtype)
        return self.reference(grad_out, x, bias, key, *options) if out is None else out

    def fake(self, grad_out: Tensor, x: Tensor, bias: Any, key: Tensor, p: float, order: Dims, *_: Any) -> Tensor:
        return empty_in_order(x, order)

    def expansion(self, grad_out: Tensor, x: Tensor, bias: Tensor | None, key: Key, *options: Any) -> Tensor:
        (p, order, activation, window), wide = options, sum_dtype(x.dtype)
        passed = _dropout(grad_out.to(wide), key, p, order, window)
        return _activate_backward(passed, activate(x.to(wide), bias, None), activation).to(x.dtype)


FUSED, FUSED_BACKWARD = Fused(), FusedBackward()


@kept_whole
def _when_not_plain(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, key: Tensor, keyed: bool, p: float, activation: str | None
) -> Tensor:
    walk, restore = choose_walk(x.shape, order_of(x), (), False, keyed, bias is not None)

    def on_part(window: Dims, x: Tensor, residual: Tensor | None, bias: Tensor | None) -> list[Tensor]:
        if x.dim() != len(walk.order):  # this rank is outside the mesh
            return [x.to(dtype_of_sum(x, residual))]
        out = FUSED(x, bias, residual, key, float(p), walk.order, activation, window)
        return [out if restore is None else in_order(out, restore)]

    if is_dtensor(x):
        key = whole_key(key)
        return on_shards(on_part, x, residual, [bias], restore or walk.order, whole_rows=False)[0]
    return on_part((), x, residual, bias)[0]


def fuse(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    p: float,
    activation: str | None,
    key: Tensor | None,
    generator: Generator | None,
) -> Tensor:
    """The operator on non-empty tensors, of which ``x`` and ``bias`` have one dtype. All or none are DTensors."""
    source, keyed = checked_source(key, generator), key is not None
    if not is_plain(x):
        return _when_not_plain(x, bias, residual, key_tensor(x, source), keyed, p, activation)
    walk, restore = walk_for(x.shape, x.stride(), (), False, keyed, bias is not None)
    out = FUSED(x, bias, residual, source, float(p), walk.order, activation, ())
    return out if restore is None else in_order(out, restore)
