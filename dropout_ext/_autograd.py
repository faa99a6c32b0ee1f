"""Autograd for the noise kernel. Backward draws the noise again from the key, so only the key is kept."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import _stream
from ._keys import Key
from ._launch import launch
from ._layout import Layout, Walk
from ._noise import gradient_kind, noise_of
from ._ops import batch_first, register_differentiable
from ._plain import is_plain


def save_key(ctx: Any, key: Key, *tensors: Tensor | None) -> None:
    """Keeps a key by value, or as the last saved tensor, where autograd notices if it is overwritten."""
    ctx.key = key if isinstance(key, list) else None
    if ctx.key is None:
        ctx.save_for_backward(*tensors, key)
    elif tensors:
        ctx.save_for_backward(*tensors)


def noise_gradient(grad_out: Tensor, key: Key, kind: str, p: float, walk: Walk, layout: Layout | None) -> Tensor:
    """The gradient for x, or the output's tangent. It can be differentiated again."""
    linear = gradient_kind(kind)
    if linear is None:
        return grad_out
    if layout is None or not is_plain(grad_out):
        key = torch.tensor(key, device="cpu") if isinstance(key, list) else key
        return TracedNoise.apply(grad_out, key, linear, p, *walk)
    if grad_out.requires_grad and torch.is_grad_enabled():
        return PlainNoise.apply(grad_out, (key, linear, p, layout, False))
    return launch(grad_out, key, noise_of(linear, p), layout)


class PlainNoise(Function):
    """For plain calls. The old style of Function costs a fifth of what ``setup_context`` does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Key, str, float, Layout, bool]) -> Tensor:
        key, kind, p, layout, inplace = call
        ctx.call = kind, p, layout.walk, layout
        save_key(ctx, key)
        if inplace:
            # The caller launches afterwards, once autograd has had its chance to refuse.
            ctx.mark_dirty(x)
            return x
        return launch(x, key, noise_of(kind, p), layout)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        return noise_gradient(grad_out, ctx.key or ctx.saved_tensors[0], *ctx.call), None


class TracedNoise(Function):
    """For every other call. It takes the arguments of the ``noise`` operator."""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.dropout_ext.noise.default(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _, key, kind, p, *walk = inputs
        ctx.call = kind, p, Walk(*walk), None
        ctx.save_for_backward(key)
        ctx.save_for_forward(key)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return noise_gradient(grad_out, ctx.saved_tensors[0], *ctx.call), *[None] * 6

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        result = noise_gradient(tangent, ctx.saved_tensors[0], *ctx.call)
        return result.clone() if result is tangent else result

    @staticmethod
    def vmap(info: Any, in_dims: tuple, x: Tensor, key: Tensor, kind: str, p: float, *walk: Any) -> tuple:
        """The batch becomes the kernel's samples. An unbatched x is expanded, which the kernel reads once."""
        order, shared, sampled = walk
        x, key = batch_first(x, in_dims[0], info.batch_size), batch_first(key, in_dims[1], info.batch_size)
        if not sampled:
            order, shared = (0, *(dim + 1 for dim in order)), tuple(dim + 1 for dim in shared)
            return TracedNoise.apply(x, key, kind, p, order, shared, True), 0
        if key.dim() == 2:
            key = _stream.sample_keys(key, x.shape[1])
        out = TracedNoise.apply(x.flatten(0, 1), key.flatten(0, 1), kind, p, order, shared, True)
        return out.unflatten(0, x.shape[:2]), 0


register_differentiable("noise", TracedNoise.apply)
