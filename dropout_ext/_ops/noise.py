"""The elementwise operator: ``out = x * (gain + gain_z * z) + (shift + shift_z * z)`` for noise values ``z``.

Its kernels are called as ``noise(x, out, key, noise, geometry, fusion)``, where ``out`` is dense and may be ``x``.
The kernel named ``general_noise`` also takes a window, and inputs whose dtypes differ from the output's. The CPU's
kernel reads inputs of any strides, and the others need them laid out as the output is.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._core import stream
from .._core.checks import check_supported, sum_dtype
from .._core.entry import Plan, converting
from .._core.keys import Key, moved
from .._core.layout import Dims, Layout, Walk, allocator, empty_in_order, fits, layout_of, mask_shape
from .._core.noise_kinds import BERNOULLI, GAUSSIAN, Noise, gradient_kind, noise_of
from .._core.plain import is_plain
from .._core.primitive import Primitive, Run, batch_first
from .._core.torch_private import one_level_function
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


def _apply_values(x: Tensor, z: Tensor, noise: Noise, out: Tensor) -> None:
    x = x.detach().to(sum_dtype(x.dtype))
    z = z.to(x.dtype)
    # Through .data, as a kernel would write: the caller does autograd's bookkeeping.
    out.data.copy_(torch.addcmul(noise.shift + noise.shift_z * z, x, noise.gain + noise.gain_z * z))


def with_fresh_noise(x: Tensor, key: Tensor, kind: str, p: float, *walk: Any) -> Tensor:
    """The operator's distribution from PyTorch's own random numbers, for a runtime that has no keys."""
    noise, shape = noise_of(kind, p), mask_shape(x.shape, Walk(*walk)) if walk else x.shape
    z = (torch.randn if noise.distribution == GAUSSIAN else torch.rand)(shape, dtype=torch.float32, device=x.device)
    z = (z >= noise.threshold / 2**32 if noise.distribution == BERNOULLI else z).to(sum_dtype(x.dtype))
    out = x.to(z.dtype) * (noise.gain + noise.gain_z * z)
    return (out + (noise.shift + noise.shift_z * z) if noise.shift or noise.shift_z else out).to(x.dtype)


def copier_for(kernel: Kernel, x: Tensor | None, layout: Layout) -> Callable[[Tensor], Tensor] | None:
    """None if the kernel can read the strides of ``x``. One input for all samples is copied once."""
    if x is None or kernel.backend == "cpu" or fits(x, layout.strides, layout.walk.sampled):
        return None
    if layout.walk.sampled and x.stride(0) == 0:
        one = allocator(x, (1, *x.shape[1:]), x.dtype, layout.walk.order)
        return lambda x: one().copy_(x[:1]).expand_as(x)
    whole = allocator(x, x.shape, x.dtype, layout.walk.order)
    return lambda x: whole().copy_(x)


def _writer(x: Tensor, layout: Layout) -> Callable[..., None]:
    """The kernel for tensors like ``x``, or a function with its arguments."""
    walk, kernel = layout.walk, kernel_for("general_noise" if layout.walk.window else "noise", x.device)
    if not x.numel():
        return lambda *_: None
    if kernel is not None and layout.geometry is not None:
        return converting(kernel.run, copier_for(kernel, x, layout))

    def with_torch(x: Tensor, out: Tensor, key: Key, noise: Noise, *_: Any) -> None:
        _apply_values(x, _reference_values(x.shape, moved(key, x.device), noise, walk), noise, out)

    def with_small_mask(x: Tensor, out: Tensor, key: Key, noise: Noise, *_: Any) -> None:
        """Shared dimensions alternate with others, so the kernel draws the small mask and PyTorch broadcasts it."""
        small = layout_of(mask_shape(x.shape, walk), *walk)
        z = x.new_empty_strided(mask_shape(x.shape, walk), small.strides, dtype=torch.float32).zero_()
        _writer(z, small)(z, z, key, noise._replace(**_VALUES_ALONE), small.geometry, None)  # type: ignore[arg-type]
        _apply_values(x, z, noise, out)

    return with_torch if kernel is None else with_small_mask


def _checked_layout(x: Tensor, kind: str, p: float, walk: Sequence[Any]) -> Layout:
    check_supported(x)
    noise_of(kind, p)
    return layout_of(x.shape, *walk)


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

    def plan(self, x: Tensor, key: Any, kind: str, p: float, *walk: Any) -> Run:
        layout = _checked_layout(x, kind, p, walk)
        write, empty, geometry = _writer(x, layout), allocator(x, x.shape, x.dtype, layout.walk.order), layout.geometry

        def run(x: Tensor, key: Key, kind: str, p: float, *_: Any) -> Tensor:
            write(x, out := empty(), key, noise_of(kind, p), geometry, None)
            return out

        return run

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
        if overwrite and is_plain(x) and fits(x, layout_of(x.shape, *walk).strides):
            return NOISE_IN_PLACE.enter(x, key, kind, p, *walk)
        return self(x, key, kind, p, *walk)


NOISE = NoiseOperator()


def _mark_overwritten(ctx: Any, x: Tensor, key_and_options: tuple) -> Tensor:
    ctx.key_and_options = key_and_options
    ctx.mark_dirty(x)
    return x


def _backward_of_overwritten(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
    return *NOISE.vjp(None, None, (grad_out,), *ctx.key_and_options), None


_record_overwritten = one_level_function(
    "DropoutExtNoiseInPlace", _backward_of_overwritten, forward=_mark_overwritten, backward=_backward_of_overwritten
)


def _plan_in_place(x: Tensor, source: Any, kind: str, p: float, *walk: Any) -> Plan:
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("an inference tensor cannot be updated in place outside inference mode")
    layout, is_tracked = _checked_layout(x, kind, p, walk), NOISE.is_tracked((x,))
    write, geometry = _writer(x, layout), layout.geometry

    def overwrite(x: Tensor, key: Key, kind: str, p: float, *walk: Any) -> Tensor:
        # The kernel runs last, so that autograd can refuse while the data is whole.
        if is_tracked:
            _record_overwritten(x, (key.clone() if isinstance(key, Tensor) else key, kind, p, *walk))
        else:
            increment_version(x)
        write(x, x, key, noise_of(kind, p), geometry, None)
        return x

    def copy_back(x: Tensor, *key_and_options: Any) -> Tensor:
        return x.copy_(NOISE(x, *key_and_options))

    return NOISE.as_plan(overwrite if fits(x, layout.strides) else copy_back, (x, source, kind, p, *walk))


# For plain calls: the operator's result, written over x.
NOISE_IN_PLACE = NOISE.entry_for(_plan_in_place)
