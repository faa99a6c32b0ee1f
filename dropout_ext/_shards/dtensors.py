"""Runs an operator on each rank's shard of a DTensor, with the shard's window of the whole tensor's mask.

A mask is a function of the key and of an element's place in the whole tensor, so no rank needs another to draw it.
Nothing here imports ``torch.distributed.tensor``: whoever has a DTensor has done that.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compile.private import note_in_graph, running_compilation
from .._core.checks import DTYPES
from .._core.keys import Source, key_tensor
from .._core.layout import Dims, dense_strides
from .._core.plain import is_plain
from .._core.torch_private import dtensor_like, find_now, unobserved

type DTensor = Any
type Placement = Any

_MODULE = "torch.distributed.tensor"


def api() -> Any:
    return sys.modules[_MODULE]


def is_dtensor(x: Any) -> bool:
    """Whether ``x`` is a DTensor that our operators take, which is any of a dtype that they take."""
    dtensor: Any = getattr(sys.modules.get(_MODULE), "DTensor", ())
    return isinstance(x, dtensor) and x.dtype in DTYPES


def share_a_mesh(x: DTensor, *others: Tensor | None) -> bool:
    """Whether ``x`` and the others that are given are all such DTensors, on one mesh."""
    return is_dtensor(x) and all(y is None or (is_dtensor(y) and y.device_mesh == x.device_mesh) for y in others)  # type: ignore[attr-defined]


def sharded_dim(placement: Placement) -> int | None:
    """None unless each rank has one slice of a dimension. A strided shard has several."""
    return placement.dim if type(placement) is api().Shard else None


def placed(x: DTensor, placements: Sequence[Placement]) -> DTensor:
    # A redistribution that moves nothing would still reduce a partial gradient.
    return x if tuple(placements) == x.placements else x.redistribute(placements=placements)


def shard_of(x: DTensor) -> Tensor:
    """This rank's shard, without autograd."""
    if not torch.is_grad_enabled():
        return x.to_local()
    with torch.no_grad():
        return x.to_local()


def whole_key(source: Any) -> Any:
    """A key that is a module's buffer may have become a DTensor with the rest of the module."""
    return source.full_tensor() if isinstance(source, api().DTensor) else source


def start_ranks_alike(x: DTensor) -> None:
    """On GPUs, the first random operator on any DTensor gives all ranks the generator of rank 0. Ours count too."""
    if not x.is_cuda or (random := find_now(f"{_MODULE}._random"))._rng_tracker:
        return
    # A compiler would undo the change, so PyTorch skips it there too.
    if x.device_mesh.get_coordinate() is not None and not running_compilation():
        random._rng_tracker = unobserved(random.OffsetBasedRNGTracker, x.device_mesh)


def key_for(x: Tensor, source: Source) -> Tensor:
    """`key_tensor`, for a tensor that may be a DTensor."""
    if source is None and not is_dynamo_compiling() and is_dtensor(x):
        start_ranks_alike(x)
    return key_tensor(x, source)


def coordinate_of(x: DTensor) -> Sequence[int]:
    """This rank's place in the mesh, which becomes a constant of any compiled code."""
    setting, settings = "compile_on_one_rank", torch.compiler.config
    if not hasattr(settings, setting):  # where torch 2.11 has it
        settings = sys.modules.get("torch.distributed.config")  # type: ignore[assignment]
    if getattr(settings, setting, False) and not is_plain(shard_of(x)):
        raise RuntimeError("each rank has its own part of a mask, so dropout cannot be compiled on one rank for all")
    note_in_graph("this rank's place", coordinate := tuple(x.device_mesh.get_coordinate() or ()))
    return coordinate


def window_of(x: DTensor, local: Tensor) -> Dims:
    """The window of this rank's shard, or none if the shard is empty or the whole tensor."""
    if not local.numel() or all(sharded_dim(placement) is None for placement in x.placements):
        return ()
    shape, start = list(x.shape), [0] * x.dim()
    for placement, ranks, rank in zip(x.placements, x.device_mesh.shape, coordinate_of(x), strict=True):
        if (dim := sharded_dim(placement)) is not None:  # cut as by `torch.chunk`
            chunk = (shape[dim] + ranks - 1) // ranks
            start[dim], shape[dim] = start[dim] + rank * chunk, min(chunk, shape[dim] - rank * chunk)
    if list(local.shape) != shape:
        raise ValueError(
            f"a DTensor of shape {tuple(x.shape)} with placements {x.placements} should have a shard of shape "
            f"{tuple(shape)} on this rank, but has {tuple(local.shape)}"
        )
    return *x.shape, *start


def joined(local: Tensor, like: DTensor, order: Dims) -> DTensor:
    """The DTensor with the shape and placements of ``like``, from shards that are dense in this order."""
    strides = dense_strides(like.shape, order)
    if not local.requires_grad and local.dtype == like.dtype and strides == like.stride():
        return dtensor_like(local, like)
    return api().DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=strides)


def on_shards(
    function: Callable[..., Sequence[Tensor]],
    x: DTensor,
    residual: DTensor | None,
    parameters: Sequence[DTensor | None],
    order: Dims,
    whole_rows: bool,
) -> list[DTensor]:
    """The results of ``function(window, x, residual, *parameters)`` on each rank, as DTensors in this order.

    The parameters have a value for each column. Partial sums are reduced first, since the function is not linear,
    straight to the residual's shards if it has any. With ``whole_rows`` the last dimension is gathered too.
    """
    last, tensors = x.dim() - 1, [x] if residual is None else [x, residual]
    placements, for_parameters, for_gradients = [], [], []
    for offered in zip(*[tensor.placements for tensor in tensors], strict=True):
        dims = [dim for dim in map(sharded_dim, offered) if dim is not None and not (whole_rows and dim == last)]
        splits_rows = bool(dims) and dims[0] == last
        placements.append(api().Shard(dims[0]) if dims else api().Replicate())
        for_parameters.append(api().Shard(0) if splits_rows else api().Replicate())
        # A rank that has some of the rows has a part of each parameter's gradient.
        for_gradients.append(api().Partial() if dims and not splits_rows else for_parameters[-1])
    x = placed(x, placements)
    local = x.to_local()
    results = function(
        window_of(x, local),
        local,
        residual if residual is None else placed(residual, placements).to_local(),
        *[y if y is None else placed(y, for_parameters).to_local(grad_placements=for_gradients) for y in parameters],
    )
    return [joined(result, x, order) for result in results]
