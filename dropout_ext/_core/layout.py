"""From shapes and strides to the flat geometry that kernels take."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain, groupby
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from . import torch_private

Dims = tuple[int, ...]

_MOST_CUTS = 3  # dx::Window::kMostCuts


class Walk(NamedTuple):
    """How noise values are laid over a tensor."""

    order: Dims  # dimensions from outermost to innermost, for the mask's index and the output's memory
    shared: Dims = ()  # dimensions along which the mask repeats
    sampled: bool = False  # dimension 0 counts samples, each with its own key
    window: Dims = ()  # if the tensor is part of a larger one: the shape of that, and then where the part starts


class Geometry(NamedTuple):
    """dx::Geometry: each sample is (outer, repeat, inner), and its mask is (outer, 1, inner)."""

    samples: int
    size: int
    repeat: int
    inner: int
    window: Dims | None  # dx::Window: the first value's index in the larger mask, then the span and skip of each cut


class Layout(NamedTuple):
    walk: Walk
    strides: Dims  # of a tensor that is dense in the walk's order
    geometry: Geometry | None  # None if the shared dimensions are not neighbours in that order


def checked_dims(dims: Sequence[int], rank: int) -> Dims:
    """``shared_dims`` as a sorted tuple without negative entries."""
    if not isinstance(dims, (tuple, list, range)) or not all(isinstance(dim, int) for dim in dims):
        raise TypeError(f"shared_dims has to be a sequence of integers, but got {dims!r}")
    if not all(-rank <= dim < rank for dim in dims):
        raise IndexError(f"shared_dims {tuple(dims)} is out of range for a tensor with {rank} dimensions")
    unique = sorted({dim % rank for dim in dims})
    if len(unique) != len(dims):
        raise ValueError(f"shared_dims {tuple(dims)} names a dimension twice")
    return tuple(unique)


def dims_from(first: int, rank: int) -> Dims:
    """The shared dimensions of a mask with one draw for each entry of the ``first`` dimensions."""
    return tuple(range(first, rank))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Dims:
    """For dimensions in this order, by default row-major."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> Dims:
    """Dimensions from the largest stride to the smallest. Expanded ones stay where they are."""
    movable = [dim for dim, stride in enumerate(strides) if stride != 0]
    ranked = iter(sorted(movable, key=lambda dim: (strides[dim], shape[dim]), reverse=True))
    return tuple(next(ranked) if dim in movable else dim for dim in range(len(shape)))


def order_of(x: Tensor) -> Dims:
    # Contiguous tensors skip the sort, whose comparisons would become guards on symbolic strides.
    return tuple(range(x.dim())) if x.is_contiguous() else memory_order(x.shape, x.stride())


def choose_walk(
    shape: Sequence[int], order: Dims, shared: Dims, sampled: bool, keyed: bool, biased: bool
) -> tuple[Walk, Dims | None]:
    """Walks in the memory's ``order``, unless a key fixes another mask or a bias needs whole rows.

    The second result is the order that the output has to be put back in, if any.
    """
    if sampled:
        order = (0, *(dim for dim in order if dim != 0))
    natural = tuple(range(len(shape)))
    if order != natural:
        counted = [dim for dim in order if dim not in shared and shape[dim] != 1]
        if (keyed and counted != sorted(counted)) or (biased and order[-1] != natural[-1]):
            return Walk(natural, shared, sampled), None if sampled else order
    return Walk(order, shared, sampled), None


def _window(shape: Dims, walk: Walk) -> Dims:
    whole, start = walk.window[: len(shape)], walk.window[len(shape) :]
    if len(start) != len(shape) or not all(0 <= a <= w - n for a, n, w in zip(start, shape, whole, strict=True)):
        raise ValueError(f"a part of shape {tuple(shape)} at {start} does not lie in a tensor of shape {whole}")
    dims = [dim for dim in walk.order[walk.sampled :] if dim not in walk.shared]
    if prod(whole[dim] for dim in dims) >= 2**63:
        raise ValueError(f"a mask has to have fewer than 2**63 elements, but the whole tensor has shape {whole}")
    first, span, step, total, skips = 0, 1, 1, prod(shape[dim] for dim in dims), dict[int, int]()
    for dim in reversed(dims):
        first, span = first + start[dim] * step, span * shape[dim]
        if whole[dim] != shape[dim] and span < total:
            skips[span] = skips.get(span, 0) + (whole[dim] - shape[dim]) * step
        step *= whole[dim]
    if len(skips) > _MOST_CUTS:
        raise ValueError(f"shape {whole} is cut to {tuple(shape)} in too many dimensions; {_MOST_CUTS} always work")
    return first, *chain(*skips.items()), *(1, 0) * (_MOST_CUTS - len(skips))


@lru_cache(maxsize=1024)
def layout_of(shape: Dims, order: Dims, shared: Dims, sampled: bool, window: Dims) -> Layout:
    """The layout of a tensor of this shape under a walk, which it checks."""
    if sorted(order) != list(range(len(shape))) or not set(shared) <= set(order):
        raise ValueError(f"the order {order} and the shared dimensions {shared} do not suit shape {tuple(shape)}")
    if sampled and (order[:1] != (0,) or 0 in shared):
        raise ValueError(
            f"samples have to be outermost and not shared, but the order is {order} and {shared} is shared"
        )
    walk, strides = Walk(order, shared, sampled, window), dense_strides(shape, order)
    dims = [dim for dim in order[sampled:] if shape[dim] != 1]
    runs = [(is_shared, prod(shape[dim] for dim in run)) for is_shared, run in groupby(dims, shared.__contains__)]
    repeats = [size for is_shared, size in runs if is_shared]
    if len(repeats) > 1:
        return Layout(walk, strides, None)
    inner = runs[-1][1] if repeats and not runs[-1][0] else 1
    sizes = shape[0] if sampled else 1, prod(shape[dim] for dim in dims), prod(repeats), inner
    return Layout(walk, strides, Geometry(*sizes, _window(shape, walk) if window else None))


def allocator(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype, order: Dims | None = None
) -> Callable[[], Tensor]:
    """For a plan: a function that makes such an empty tensor on the device of ``like``, dense in this order."""
    device, facts = like.device, (tuple(shape), dense_strides(shape, order))
    general = partial(torch.empty_strided, *facts, dtype=dtype, device=device)
    if not torch_private.has(torch_private.empty_on_cpu, torch_private.empty_on_gpu):
        return general
    if like.is_cpu:
        return partial(torch_private.empty_on_cpu, *facts, dtype)
    quick, current, index = partial(torch_private.empty_on_gpu, *facts, dtype), torch_private.current_gpu, device.index
    return (lambda: quick() if current() == index else general()) if like.is_cuda else general


def empty_in_order(x: Tensor, order: Dims, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=dtype or x.dtype, device=x.device)


def mask_shape(shape: Sequence[int], walk: Walk) -> Dims:
    return tuple(1 if dim in walk.shared else size for dim, size in enumerate(shape))


def fits(x: Tensor, strides: Dims, first_dim: int = 0) -> bool:
    """Whether ``x`` has these strides wherever they matter."""
    own = x.stride()
    return own[first_dim:] == strides[first_dim:] or all(
        x.shape[dim] == 1 or own[dim] == strides[dim] for dim in range(first_dim, len(own))
    )


def in_order(x: Tensor, order: Dims) -> Tensor:
    """``x``, dense in this order of dimensions."""
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
