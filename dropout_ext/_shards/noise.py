"""The noise operator on a DTensor. Backward takes the gradient as it is placed, so neither direction communicates."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.keys import Key, draw_key_tensor, ready_key
from .._core.layout import Dims, Walk, choose_walk, in_order, order_of
from .._core.noise_kinds import gradient_kind
from .._core.plain import is_plain
from .._ops.noise import NOISE, NOISE_IN_PLACE
from .dtensors import (
    DTensor,
    Placement,
    api,
    coordinate_of,
    joined,
    placed,
    shard_of,
    sharded_dim,
    start_ranks_alike,
    whole_key,
    window_of,
)


def _suits(placement: Placement, walk: Walk) -> bool:
    """Whether noise on each rank's own values is noise on the whole tensor. The kernel counts samples from zero."""
    if type(placement) is api().Partial:
        return placement.reduce_op in ("sum", "avg")
    return placement.is_replicate() or sharded_dim(placement) not in ((None, 0) if walk.sampled else (None,))


def _kind_on_this_rank(x: DTensor, kind: str) -> str | None:
    """Of the ranks whose values add up to an element, only the first adds the noise's shift."""
    summed = [axis for axis, placement in enumerate(x.placements) if placement.is_partial("sum")]
    return gradient_kind(kind) if any(coordinate_of(x)[axis] for axis in summed) else kind


def _on_shard(x: DTensor, key: Key, kind: str, p: float, walk: Walk) -> Tensor:
    local = shard_of(x)
    if not local.numel() or (own := _kind_on_this_rank(x, kind)) is None:
        return local.clone()
    return NOISE(local, key, own, p, *walk._replace(window=window_of(x, local)))


class _ShardedNoise(Function):
    """Given no order for its output, it only marks ``x`` as changed, so autograd can refuse while the data is whole."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, call: tuple[Key, str, float, Walk], order: Dims | None) -> DTensor:
        ctx.call = call
        if order is None:
            ctx.mark_dirty(x)
            return x
        out = _on_shard(x, *call)
        return joined(in_order(out, order) if order != call[-1].order and out.numel() else out, x, order)

    @staticmethod
    def backward(ctx: Any, grad_out: DTensor) -> tuple[DTensor, None, None]:
        key, kind, p, walk = ctx.call
        linear = gradient_kind(kind)
        return grad_out if linear is None else _apply(grad_out, key, linear, p, walk, walk.order), None, None


def _apply(x: DTensor, key: Key, kind: str, p: float, walk: Walk, order: Dims) -> DTensor:
    """A placement that does not suit is replicated for the call. The result has it again, unless it was partial."""
    placements = [place if _suits(place, walk) else api().Replicate() for place in x.placements]
    if tuple(placements) == x.placements:
        return _ShardedNoise.apply(x, (key, kind, p, walk), order)
    out = _ShardedNoise.apply(placed(x, placements), (key, kind, p, walk), order)
    return placed(out, [new if old.is_partial() else old for old, new in zip(x.placements, placements, strict=True)])


def _in_place(x: DTensor, local: Tensor, key: Key, kind: str, p: float, walk: Walk) -> DTensor:
    own, window = _kind_on_this_rank(x, kind) if local.numel() else None, window_of(x, local)
    if x.requires_grad and torch.is_grad_enabled():
        _ShardedNoise.apply(x, (key, kind, p, walk), None)
    else:
        torch.autograd.graph.increment_version(x)
    if own:
        with torch.no_grad():
            NOISE_IN_PLACE.enter(local, key, own, p, *walk._replace(window=window))
    return x


def sharded_noise(
    x: DTensor,
    source: Any,
    keyed: bool,
    kind: str,
    p: float,
    shared: Dims,
    sampled: bool,
    inplace: bool,
    compiled: bool,
) -> DTensor:
    """The mask is the one that a single process draws for a tensor with the shape and strides of ``x``."""
    if isinstance(count := x.numel(), int) and count == 0:
        return x
    local, source = shard_of(x), whole_key(source)
    walk, restore = choose_walk(x.shape, order_of(x), tuple(shared), sampled, keyed, False)
    if inplace and (others := [y for y in x.placements if y.is_partial() and not _suits(y, walk)]):
        raise RuntimeError(f"a DTensor with the placement {others[0]} has to be reduced, so it cannot change in place")
    if source is None:
        start_ranks_alike(x)
    # A rank whose shard is empty draws a key too, which keeps the generators in step.
    key: Key
    if is_plain(local, source):
        key = ready_key(local, source, True)
    else:
        key = source.clone() if isinstance(source, Tensor) else draw_key_tensor(x.device, source, compiled)
    if inplace and is_plain(local) and all(_suits(place, walk) for place in x.placements):
        return _in_place(x, local, key, kind, float(p), walk)
    out = _apply(x, key, kind, float(p), walk, restore or walk.order)
    return x.copy_(out) if inplace else out
