"""Broadcast masks under ``torch.compile``. The kernel draws only the mask, and PyTorch's operators apply it.

The compiler fuses those with their neighbours, where our operator on all of x would add a pass over memory.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ._layout import Walk, mask_shape
from ._noise import gradient_kind

# A mask that repeats less often costs more to write and read than fusing saves.
_LEAST_REPEATS = 8


def has_small_mask(x: Tensor, walk: Walk) -> bool:
    repeats = prod(x.shape[dim] for dim in walk.shared)
    # Comparing a symbolic size would add a guard.
    return not walk.sampled and (isinstance(repeats, torch.SymInt) or repeats >= _LEAST_REPEATS)


def _noise_on(value: float, x: Tensor, key: Tensor, kind: str, p: float, walk: Walk) -> Tensor:
    """The noise on a constant of the mask's shape, in float32 or wider."""
    constant = x.new_full(mask_shape(x.shape, walk), value, dtype=torch.promote_types(x.dtype, torch.float32))
    return torch.ops.dropout_ext.noise.default(constant, key, kind, p, *walk)


class BroadcastNoise(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, key: Tensor, kind: str, p: float, walk: Walk) -> Tensor:
        linear = gradient_kind(kind)
        ctx.call = linear, p, walk
        ctx.save_for_backward(key)
        out = x if linear is None else x * _noise_on(1, x, key, linear, p, walk)
        return (out if linear == kind else out + _noise_on(0, x, key, kind, p, walk)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        linear, p, walk = ctx.call
        if linear is not None:
            # Negated, or the compiler would merge this draw with forward's and save the mask.
            gain = -_noise_on(-1, grad_out, ctx.saved_tensors[0], linear, p, walk)
            grad_out = (grad_out * gain).to(grad_out.dtype)
        return grad_out, None, None, None, None
