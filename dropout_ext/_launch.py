"""Brings real tensors into the dense form that backends take, and launches. No autograd here."""

import torch
from torch import Tensor

from ._keys import Key
from ._layout import Layout, fits, layout_of, mask_shape
from ._noise import Noise
from .backends import Fusion, apply_values, backend_for


def _empty(x: Tensor, layout: Layout) -> Tensor:
    return x.new_empty_strided(x.shape, layout.strides)


def key_for(x: Tensor, key: Tensor) -> Key:
    """A key tensor as a kernel on the device of ``x`` can read it."""
    if key.is_cpu and key.dim() == 1:
        return key.tolist()
    return key.to(x.device).contiguous()


def launch(
    x: Tensor, key: Key, noise: Noise, layout: Layout, out: Tensor | None = None, fusion: Fusion | None = None
) -> Tensor:
    """Applies the noise to a non-empty ``x`` of any strides. ``out``, if given, has to fit the layout."""
    walk, strides, geometry = layout
    if not isinstance(key, list):
        key = key_for(x, key)
    if geometry is None:
        return _scattered(x, key, noise, layout, _empty(x, layout) if out is None else out)

    if x.stride() == strides and not walk.sampled:
        if out is None:
            out = torch.empty_like(x)
    else:
        if out is None:
            out = _empty(x, layout)
        if not fits(x, strides, walk.sampled):
            fans_out = walk.sampled and x.stride(0) == 0
            x = _empty(x[:1], layout).copy_(x[:1]).expand_as(x) if fans_out else out.copy_(x)
    if fusion is not None:
        fusion = _dense(fusion, layout)
    backend_for(x.device).noise(x, out, x.stride(0) if walk.sampled else 0, key, noise, geometry, fusion)
    return out


def _dense(fusion: Fusion, layout: Layout) -> Fusion:
    bias, other, activation, backward = fusion
    if other is not None and not fits(other, layout.strides):
        other = _empty(other, layout).copy_(other)
    return Fusion(None if bias is None else bias.contiguous(), other, activation, backward)


def _scattered(x: Tensor, key: Key, noise: Noise, layout: Layout, out: Tensor) -> Tensor:
    """Shared dimensions that alternate with others: draws the small mask, and PyTorch broadcasts it."""
    walk = layout.walk
    shape = mask_shape(x.shape, walk)
    values = noise._replace(gain=0.0, gain_z=0.0, shift=0.0, shift_z=1.0)
    z = launch(x.new_zeros(shape, dtype=torch.float32), key, values, layout_of(shape, walk))
    out.data.copy_(apply_values(x.detach(), z, noise))
    return out
