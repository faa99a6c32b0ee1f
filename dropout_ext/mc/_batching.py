"""Runs one step of a tape for a chunk of samples. Sampled tensors have the samples as dimension 0."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops.fused import activate
from ._keyed import noise, recurrent_layer
from ._tape import Diverged, Slot, Step, alias, aten, fan_out, results_of

functorch: Any = torch._C._functorch  # its stub lacks the switch for the fallback

# Returns None for a call that it cannot take.
Rule = Callable[[Step, int], Any]


def _filled(value: Any, get: Callable[[Slot], Tensor]) -> Any:
    if type(value) is Slot:
        return get(value) if value.sampled else value.tensor
    return [_filled(item, get) for item in value] if type(value) is list else value


def _as_is(slot: Slot) -> Tensor:
    return slot.tensor


def call(step: Step, get: Callable[[Slot], Tensor] = _as_is) -> Any:
    """The step's operator on what ``get`` makes of each sampled slot."""
    kwargs = {name: _filled(value, get) for name, value in step.kwargs.items()}
    return step.op(*[_filled(value, get) for value in step.args], **kwargs)


def _batched(slot: Slot, count: int) -> Tensor:
    return slot.tensor if slot.sampled else slot.tensor.expand(count, *slot.tensor.shape)


def _only_first_is_sampled(step: Step) -> bool:
    return not any(slot.sampled for slot in step.reads[1:])


def _native(step: Step, count: int) -> Any:
    return call(step)


def _leading(step: Step, count: int) -> Any:
    """For operators that take any number of leading dimensions."""
    return call(step) if _only_first_is_sampled(step) else None


def _folded(step: Step, count: int) -> Any:
    """For operators that treat each entry of dimension 0 alone."""
    if not _only_first_is_sampled(step):
        return None
    return call(step, lambda slot: slot.tensor.flatten(0, 1)).unflatten(0, step.args[0].tensor.shape[:2])


def _batch_norm(step: Step, count: int) -> Any:
    uses_batch_statistics = step.args[5]
    return None if uses_batch_statistics else _folded(step, count)


def _attention(step: Step, count: int) -> Any:
    """Without dropout, which is written out instead. The fused kernels take four dimensions."""
    slots = {name: slot for name, slot in step.kwargs.items() if type(slot) is Slot}
    parts = {name: _batched(slot, count) for name, slot in slots.items()}
    batch = parts["query"].shape[1]
    if not all(slots[name].sampled and parts[name].shape[:-3] == (count, batch) for name in ("query", "key", "value")):
        return None
    if (mask := parts.get("attn_mask")) is not None:
        parts["attn_mask"] = mask[(slice(None), *[None] * (5 - mask.dim()))].expand(-1, batch, -1, -1, -1)
    return step.op(**step.kwargs | {name: x.flatten(0, 1) for name, x in parts.items()}).unflatten(0, (count, batch))


def _recurrent(step: Step, count: int) -> Any:
    """The samples join the batch as its fastest dimension, which keeps a packed batch sorted by length."""
    op, x, state, *weights = step.args
    options = dict(step.kwargs)
    sizes = options.get("batch_sizes")
    if any(slot.sampled for slot in weights) or (sizes is not None and sizes.sampled):
        return None
    if sizes is not None:
        options["batch_sizes"] = sizes.tensor * count
    batch_dim = 0 if options.get("batch_first", True) else 1

    def fold(slot: Slot, dim: int) -> Tensor:
        return _batched(slot, count).movedim(0, dim + 1).flatten(dim, dim + 1).contiguous()

    def unfold(x: Tensor, dim: int) -> Tensor:
        return x.unflatten(dim, (-1, count)).movedim(dim + 1, 0).contiguous()

    initial = [fold(slot, 1) for slot in state] if isinstance(state, list) else fold(state, 1)
    out, *finals = recurrent_layer(op, fold(x, batch_dim), initial, *map(_as_is, weights), **options)
    if batch_dim == 0 and sizes is None:
        # As PyTorch lays a batch_first output out, so that the model's views of it still work.
        return unfold(out.transpose(0, 1), 1).transpose(1, 2), *(unfold(final, 1) for final in finals)
    return unfold(out, batch_dim), *(unfold(final, 1) for final in finals)


def _fused(step: Step, count: int) -> Any:
    x, bias, other, key, p, order, activation = step.args[:7]
    if bias is not None and bias.sampled:
        return None
    active = activate(x.tensor, bias and bias.tensor, activation)
    out = noise(active, key.tensor, "bernoulli", p, tuple(order), ())
    return out if other is None else out.add_(other.tensor)


# vmap has no rule for these, or one that costs extra passes over the data.
RULES: dict[Callable[..., Any], Rule] = {
    noise: _native,
    fan_out: _native,
    alias: _native,
    recurrent_layer: _recurrent,
    torch.ops.dropout_ext.fused.default: _fused,
    aten.linear.default: _leading,
    aten.gelu_.default: _leading,
    aten.layer_norm.default: _leading,
    aten.batch_norm.default: _batch_norm,
    aten.group_norm.default: _folded,
    aten.adaptive_avg_pool2d.default: _folded,
    aten.scaled_dot_product_attention.default: _attention,
}


def vmapped(step: Step, count: int) -> Sequence[Any]:
    """``torch.vmap`` without its 30 us of argument handling. Raises RuntimeError where vmap would loop."""
    fallback = functorch._is_vmap_fallback_enabled()
    level = functorch._vmap_increment_nesting(count, "error")
    try:
        functorch._set_vmap_fallback_enabled(False)
        out = call(step, lambda slot: functorch._add_batch_dim(slot.tensor, 0, level))
        return [functorch._remove_batch_dim(x, level, count, 0) for x in results_of(out)]
    finally:
        functorch._set_vmap_fallback_enabled(fallback)
        functorch._vmap_decrement_nesting()


def one_by_one(step: Step, count: int) -> Sequence[Any]:
    """Any operator, once a sample. A result that is no tensor comes back as a list of its values."""
    rows = {slot: slot.tensor.unbind() for slot in step.reads if slot.sampled}

    def sample(index: int) -> Sequence[Any]:
        return results_of(call(step, lambda slot: rows[slot][index]))

    def joined(values: Sequence[Any]) -> Any:
        if not isinstance(first := values[0], Tensor):
            return list(values)
        if any(value.shape != first.shape for value in values):
            raise Diverged(step)
        for slot in rows:
            if first.untyped_storage() is slot.tensor.untyped_storage():  # a view, or an operator that works in place
                gap = values[1].storage_offset() - first.storage_offset()
                return first.as_strided((count, *first.shape), (gap, *first.stride()))
        return torch.stack(list(values))

    return [joined(values) for values in zip(*map(sample, range(count)), strict=True)]
