"""The elementwise operator: ``out = x * (gain + gain_z * z) + (shift + shift_z * z)`` for noise values ``z``.

Its kernels are called as ``noise(x, out, key, noise, geometry, fusion)``, where ``out`` is dense and may be ``x``.
The kernel named ``general_noise`` also takes a window, and inputs whose dtypes differ from the output's. The CPU's
kernel reads inputs of any strides, and the others need them laid out as the output is.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from .._core import stream
from .._core.checks import DTYPES, check_supported, sum_dtype
from .._core.keys import Key, key_beside, moved
from .._core.layout import Dims, Layout, Walk, empty_in_order, fits, layout_of, mask_shape
from .._core.noise_kinds import Noise, gradient_kind, noise_of
from .._core.primitive import Primitive, batch_first
from .._core.torch_private import is_plain
from ..backends import Kernel, kernel_for

_VALUES_ALONE = {"gain": 0.0, "gain_z": 0.0, "shift": 0.0, "shift_z": 1.0}


def _reference_values(shape: Dims, key: Tensor, noise: Noise, walk: Walk) -> Tensor:
    """The noise values in the mask's shape, from plain PyTorch."""
    sizes, dims = mask_shape(shape, walk), walk.order[walk.sampled :]
    keys = stream.sample_keys(key, shape[0]) if walk.sampled and key.dim() == 1 else key
    if walk.window:
        whole, start, index = walk.window[: len(shape)], walk.window[len(shape) :], key.new_zeros(1)
        for dim in (dim for dim in dims if dim not in walk.shared):
            index = (index[:, None] * whole[dim] + start[dim] + torch.arange(shape[dim], device=key.device)).flatten()
        z = stream.noise_values_at(keys, noise.distribution, noise.threshold, index)
    else:
        z = stream.noise_values(keys, noise.distribution, noise.threshold, prod(sizes[dim] for dim in dims))
    return z.reshape([sizes[dim] for dim in walk.order]).permute([walk.order.index(dim) for dim in range(len(shape))])


def _apply_values(x: Tensor, z: Tensor, noise: Noise, out: Tensor) -> Tensor:
    x = x.detach().to(sum_dtype(x.dtype))
    z = z.to(x.dtype)
    # Through .data, as a kernel would write: the caller does autograd's bookkeeping.
    out.data.copy_(torch.addcmul(noise.shift + noise.shift_z * z, x, noise.gain + noise.gain_z * z))
    return out


def laid_out_for(kernel: Kernel, x: Tensor, layout: Layout) -> Tensor:
    """``x``, or a copy of it if the kernel cannot read its strides. One input for all samples is copied once."""
    if kernel.backend == "cpu" or fits(x, layout.strides, layout.walk.sampled):
        return x
    source = x[:1] if layout.walk.sampled and x.stride(0) == 0 else x
    return source.new_empty_strided(source.shape, layout.strides).copy_(source).expand_as(x)


def write_noise(x: Tensor, key: Key, noise: Noise, layout: Layout, out: Tensor | None = None) -> Tensor:
    """Applies the noise to ``x`` of any strides. ``out``, if given, has to have the layout's strides."""
    walk, strides, geometry = layout
    if out is None:
        out = torch.empty_like(x) if x.stride() == strides else x.new_empty_strided(x.shape, strides)
    if type(key) is not list:
        key = key_beside(x, key, x.shape[: walk.sampled])  # type: ignore[arg-type]
    kernel = kernel_for("general_noise" if walk.window else "noise", x.device)
    if kernel is not None and geometry is not None:
        if geometry.samples and geometry.size:
            kernel.run(laid_out_for(kernel, x, layout), out, key, noise, geometry, None)
        return out
    if kernel is None:
        return _apply_values(x, _reference_values(x.shape, moved(key, x.device), noise, walk), noise, out)
    # Shared dimensions alternate with others, so the kernel draws the small mask and PyTorch broadcasts it.
    zeros = x.new_zeros(mask_shape(x.shape, walk), dtype=torch.float32)
    z = write_noise(zeros, key, noise._replace(**_VALUES_ALONE), layout_of(zeros.shape, *walk))  # type: ignore[arg-type]
    return _apply_values(x, z, noise, out)


def _for_samples(rank: int, order: Dims, shared: Dims, window: Dims, count: int) -> Walk:
    """The walk of the same call with a new first dimension of samples."""
    whole = (count, *window[:rank], 0, *window[rank:]) if window else ()
    return Walk((0, *[dim + 1 for dim in order]), tuple([dim + 1 for dim in shared]), True, whole)


class NoiseOperator(Primitive):
    """The options after ``p`` are a `Walk`. Backward is the same operator without the shift."""

    schema = (
        "noise(Tensor x, Tensor key, str kind, float p, int[] order, int[] shared, bool sampled, SymInt[] window=[]) "
        "-> Tensor"
    )

    def launch(self, x: Tensor, key: Key, kind: str, p: float, *walk: Any) -> Tensor:
        if x.dtype not in DTYPES:
            check_supported(x)
        return write_noise(x, key, noise_of(kind, p), layout_of(x.shape, *walk))

    def fake(self, x: Tensor, key: Tensor, kind: str, p: float, order: Dims, *_: Any) -> Tensor:
        return empty_in_order(x, order)

    def vjp(self, needs: Any, saved: Any, grads: tuple[Tensor], key: Key, kind: str, *options: Any) -> tuple[Tensor]:
        linear = gradient_kind(kind)
        return grads if linear is None else (self(grads[0], key, linear, *options),)

    def jvp(self, tangents: tuple[Tensor], x: Tensor, *rest: Any) -> Tensor:
        (result,) = self.vjp(None, None, tangents, *rest)
        return result.clone() if result is tangents[0] else result

    def batch(self, size: int, dims: Sequence[Any], x: Tensor, key: Tensor, kind: str, p: float, *walk: Any) -> Tensor:
        """The batch becomes the kernel's samples. An unbatched x is expanded, which the kernel reads once."""
        order, shared, sampled, window = walk
        x, key = batch_first(x, dims[0], size), batch_first(key, dims[1], size)
        if not sampled:
            return self(x, key, kind, p, *_for_samples(len(order), order, shared, window, size))
        keys = stream.sample_keys(key, x.shape[1]) if key.dim() == 2 else key
        window = window and (size * x.shape[1], *window[1:])
        return self(x.flatten(0, 1), keys.flatten(0, 1), kind, p, order, shared, True, window).unflatten(0, x.shape[:2])

    def over_samples(
        self,
        count: int,
        dims: Sequence[Any],
        x: Tensor,
        key: Key,
        kind: str,
        p: float,
        *walk: Any,
        overwrite: bool = False,
    ) -> Any:
        """With ``overwrite``, the caller has no more use for ``x``."""
        order, shared, sampled, window = walk
        if sampled:
            return super().over_samples(count, dims, x, key, kind, p, *walk)
        x, walk = batch_first(x, dims[0], count), _for_samples(len(order), order, shared, window, count)
        if overwrite and is_plain(x) and fits(x, (layout := layout_of(x.shape, *walk)).strides):
            return write_noise(x, key, noise_of(kind, p), layout, x)
        return self(x, key, kind, p, *walk)


NOISE = NoiseOperator()
