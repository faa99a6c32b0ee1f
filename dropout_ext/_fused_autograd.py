"""Autograd for ``residual + dropout(activation(x + bias))``."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ._activations import activate_backward
from ._autograd import noise_gradient, save_key
from ._keys import Key
from ._launch import launch
from ._layout import Layout, Walk
from ._noise import noise_of
from ._ops import register_differentiable
from ._plain import is_plain, is_transformed
from .backends import Fusion


def _run(x: Tensor, fusion: Fusion, key: Key, p: float, walk: Walk, layout: Layout | None) -> Tensor:
    """Launches directly if there is a layout, and through the operator if not."""
    if layout is not None:
        return launch(x, key, noise_of("bernoulli", p), layout, None, fusion)
    bias, other, activation, backward = fusion
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.dropout_ext.fused.default(x, bias, other, key, p, walk.order, activation, backward)


class Fused(Function):
    """Keeps the key, and also x and the bias if there is an activation."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        call: tuple[Key, float, Walk, Layout | None, str | None],
    ) -> Tensor:
        key, p, walk, layout, activation = call
        ctx.call = call[1:]
        save_key(ctx, key, *(() if activation is None else (x, bias)))
        return _run(x, Fusion(bias, residual, activation, False), key, p, walk, layout)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        p, walk, layout, activation = ctx.call
        needs_x, needs_bias, needs_residual, _ = ctx.needs_input_grad
        grad_x = grad_bias = None
        if needs_x or needs_bias:
            saved = ctx.saved_tensors
            key = ctx.key or saved[-1]
            one_pass = not torch.is_grad_enabled() and (is_plain(grad_out) if layout else not is_transformed())
            if activation is not None and one_pass:
                grad_x = _run(saved[0], Fusion(saved[1], grad_out, activation, True), key, p, walk, layout)
            else:
                grad_x = noise_gradient(grad_out, key, "bernoulli", p, walk, layout)
                if activation is not None:
                    grad_x = activate_backward(grad_x, saved[0], saved[1], activation)
            if needs_bias:
                grad_bias = grad_x.sum_to_size(grad_x.shape[-1])
        return grad_x if needs_x else None, grad_bias, grad_out if needs_residual else None, None


def _differentiable_operator(
    x: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    key: Tensor,
    p: float,
    order: list[int],
    activation: str | None,
    backward: bool,
) -> Tensor:
    walk = Walk(tuple(order), (), False)
    if not backward:
        return Fused.apply(x, bias, other, (key, p, walk, None, activation))
    if other is None or activation is None:
        raise ValueError("the backward pass needs grad_out and an activation")
    return activate_backward(noise_gradient(other, key, "bernoulli", p, walk, None), x, bias, activation)


register_differentiable("fused", _differentiable_operator)
