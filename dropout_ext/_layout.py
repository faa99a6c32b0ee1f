"""From shapes and strides to the flat geometry that kernels take."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from math import prod
from typing import NamedTuple

from torch import Tensor

Dims = tuple[int, ...]


class Walk(NamedTuple):
    """How noise values are laid over a tensor."""

    order: Dims  # dimensions from outermost to innermost, for the mask's index and the output's memory
    shared: Dims  # dimensions along which the mask repeats
    sampled: bool  # dimension 0 counts samples, each with its own key


class Geometry(NamedTuple):
    """dx::Geometry: each sample is (outer, repeat, inner), and its mask is (outer, 1, inner)."""

    samples: int
    size: int
    repeat: int
    inner: int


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


@lru_cache(maxsize=1024)
def layout_of(shape: Dims, walk: Walk) -> Layout:
    strides, step = [0] * len(shape), 1
    for dim in reversed(walk.order):
        strides[dim] = step
        step *= max(shape[dim], 1)

    dims = [dim for dim in walk.order[walk.sampled :] if shape[dim] != 1]
    runs = [(is_shared, prod(shape[dim] for dim in run)) for is_shared, run in groupby(dims, walk.shared.__contains__)]
    repeats = [size for is_shared, size in runs if is_shared]
    if len(repeats) > 1:
        return Layout(walk, tuple(strides), None)
    inner = runs[-1][1] if repeats and not runs[-1][0] else 1
    samples = shape[0] if walk.sampled else 1
    return Layout(walk, tuple(strides), Geometry(samples, prod(shape[dim] for dim in dims), prod(repeats), inner))


@lru_cache(maxsize=1024)
def plan(
    shape: Dims, strides: Dims, shared: Dims, sampled: bool, keyed: bool, biased: bool
) -> tuple[Layout, Dims | None]:
    """`choose_walk` and `layout_of` in one lookup, for plain calls."""
    walk, restore = choose_walk(shape, memory_order(shape, strides), shared, sampled, keyed, biased)
    return layout_of(shape, walk), restore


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
