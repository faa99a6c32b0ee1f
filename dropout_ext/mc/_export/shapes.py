"""Which sizes of an exported module's inputs are free."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim

from ..._core.torch_private import pytree
from ..._watch import ModelCall
from .module import flattened


class Free(NamedTuple):
    name: str  # sizes with one name are equal
    least: int | None = None
    most: int | None = None
    may_be_fixed: bool = False


type Sizes = dict[int, Free]  # by dimension


def _sizes_of(x: Tensor, wanted: Any, place: str) -> Sizes:
    if not isinstance(wanted, (dict, tuple, list, type(None))):
        raise TypeError(f"dynamic_shapes has to give {place} a dict from dimensions to Dims, but gives {wanted!r}")
    sizes = {}
    for dim, size in wanted.items() if isinstance(wanted, dict) else enumerate(wanted or ()):
        if not (isinstance(dim, int) and -x.dim() <= dim < x.dim()):
            raise ValueError(f"dynamic_shapes names dimension {dim!r} of {place}, which has shape {tuple(x.shape)}")
        if size is None or isinstance(size, int) or size == Dim.STATIC:
            continue
        if isinstance(size, type(Dim.AUTO)):
            name = f"size {dim % x.dim()} of {place}"
        elif isinstance(size, Dim) and not hasattr(size, "root"):
            name = size.__name__
        else:
            raise TypeError(f"dynamic_shapes takes a Dim that is not derived from another, but got {size!r}")
        least, most = (bound if isinstance(bound, int) else None for bound in (size.min, size.max))
        sizes[dim % x.dim()] = Free(name, least, most, size == Dim.AUTO)
    return sizes


def _walk(value: Any, wanted: Any, place: str) -> Iterator[Sizes]:
    """For each tensor in the value, in pytree's order."""
    if isinstance(value, Tensor):
        yield _sizes_of(value, wanted, place)
    elif wanted is None:
        yield from ({} for x in pytree.tree_leaves(value) if isinstance(x, Tensor))
    elif isinstance(value, dict) and isinstance(wanted, dict) and wanted.keys() <= value.keys():
        for name, item in value.items():
            yield from _walk(item, wanted.get(name), f"{place}[{name!r}]")
    elif isinstance(value, (tuple, list)) and isinstance(wanted, (tuple, list)) and len(value) == len(wanted):
        for index, item in enumerate(value):
            yield from _walk(item, wanted[index], f"{place}[{index}]")
    else:
        raise ValueError(f"dynamic_shapes gives {place} {wanted!r}, which does not match its nesting")


def free_sizes(call: ModelCall, dynamic_shapes: Any, batch_dim: int) -> list[Sizes]:
    """For each tensor among the inputs. By default only the batch is free."""
    args, kwargs = call.args, dict(sorted(call.kwargs.items()))
    if dynamic_shapes is None:
        tensors = [x for x in flattened(args, kwargs)[0] if isinstance(x, Tensor)]
        sizes = [x.shape[batch_dim : batch_dim + 1] for x in tensors]
        return [{batch_dim: Free("batch")} if size and size == next(filter(None, sizes)) else {} for size in sizes]
    if isinstance(dynamic_shapes, dict):
        parameters = list(inspect.signature(getattr(call.model, call.method)).parameters)
        names = [*parameters[: len(args)], *[None] * (len(args) - len(parameters)), *call.kwargs]
        if unknown := dynamic_shapes.keys() - set(names):
            raise ValueError(f"dynamic_shapes names {sorted(map(str, unknown))}, but the inputs are {names}")
        dynamic_shapes = [dynamic_shapes.get(name) for name in names]
    if not isinstance(dynamic_shapes, (tuple, list)) or len(dynamic_shapes) != len(args) + len(kwargs):
        count = len(args) + len(kwargs)
        raise ValueError(f"dynamic_shapes needs an entry for each of {count} inputs, but is {dynamic_shapes!r}")
    by_name = dict(zip(call.kwargs, dynamic_shapes[len(args) :], strict=True))
    return [*_walk(args, dynamic_shapes[: len(args)], "args"), *_walk(kwargs, by_name, "kwargs")]


def widened(x: Tensor, sizes: Sizes) -> Tensor:
    """The tracer takes a size of 1 to be fixed, so a free one is doubled."""
    for dim in sizes:
        if not x.shape[dim]:
            raise ValueError(f"export needs at least one example, but an input has shape {tuple(x.shape)}")
        x = torch.cat([x, x], dim) if x.shape[dim] == 1 else x
    return x.detach().contiguous()
