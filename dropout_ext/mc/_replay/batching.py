"""The steps of a record, and how each runs for a chunk of samples, which lie along dimension 0 of a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.primitive import OPERATORS, batch_first
from ..._watch.operators import USES_BATCH_STATISTICS, operator_of, results_of
from ..._watch.recurrent import RECURRENT

aten = torch.ops.aten


class Slot:
    """A tensor that each replay fills in. Unless it `varies` between samples, it depends only on the inputs."""

    __slots__ = ("dtype", "nbytes", "shape", "tensor", "varies")

    def __init__(
        self, shape: Sequence[int], nbytes: int, dtype: torch.dtype | None = None, varies: bool = True
    ) -> None:
        self.dtype = dtype  # if it is known
        self.shape = shape  # of one sample
        self.nbytes = nbytes  # of memory that it does not share with an earlier slot
        self.varies = varies
        self.tensor: Any = None


class GivenKey(NamedTuple):
    """Stands for a stream, where the key of a chunk's first sample is at hand as a tensor."""

    tensor: Tensor

    def key(self, sample: int) -> Tensor:
        return self.tensor


@dataclass(slots=True)
class Instruction:
    op: Any  # an operator, or a function of ours that takes the number of samples first
    args: list[Any]  # with slots for sampled tensors
    kwargs: dict[str, Any]
    results: list[Slot | None]
    stream: Any = None  # where its random numbers come from
    writes: bool = False  # it changes a buffer in place
    # Results that are no tensors, by position. Python has seen them, so every sample has to give the same.
    seen: dict[int, Any] = field(default_factory=dict)
    line: str | None = None  # of the user's code, if Python can see a value or a size that depends on the sample
    name: str = field(init=False)
    reads: list[Slot] = field(init=False)

    def __post_init__(self) -> None:
        self.name, self.reads = self.op.__name__.partition(".")[0], []
        for value in (*self.args, *self.kwargs.values()) if self.kwargs else self.args:
            if type(value) is Slot:
                self.reads.append(value)
            elif type(value) is list:
                self.reads += [x for x in value if type(x) is Slot]

    @property
    def varies(self) -> bool:
        return self.stream is not None or any(x and x.varies for x in (*self.reads, *self.results))

    def with_operands(self, swap: Callable[[Any], Any], **changes: Any) -> "Instruction":
        """The step with each of its slots and tensors swapped, in the order of its arguments."""

        def swapped(value: Any) -> Any:
            if type(value) is list:
                return [swapped(item) for item in value]
            return swap(value) if isinstance(value, (Slot, Tensor)) else value

        return replace(self, args=swapped(self.args), kwargs={k: swapped(x) for k, x in self.kwargs.items()}, **changes)

    def divergence(self, error: Exception | None = None) -> "Diverged":
        what = f"some samples raise {error!r}" if error else "its Python reads a value or a size that differs by sample"
        return Diverged(f"{what}{self.line or ''}")

    def check(self, values: Sequence[Any], count: int | None) -> None:
        """Raises unless the results, of that many samples or of the inputs alone, look as the recorded ones did."""
        for index, (slot, value) in enumerate(zip(self.results, values, strict=True)):
            if slot is not None and value.shape[count is not None :] != slot.shape:
                raise self.divergence()
            if index in self.seen and value != (self.seen[index] if count is None else [self.seen[index]] * count):
                raise self.divergence()


class Diverged(RuntimeError):
    """The model's Python code might take another path for a sample than the recorded one."""


class Extent(NamedTuple):
    """Where a tensor lies in memory of ``size`` elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    size: int

    @property
    def is_whole(self) -> bool:
        """Whether it holds each element of that memory once."""
        step = 1
        for stride, length in sorted(pair for pair in zip(self.strides, self.shape, strict=True) if pair[1] != 1):
            step = step * length if stride == step else -1
        return step == self.size == prod(self.shape)


def to_buffer(count: int, x: Tensor, layout: Extent) -> Tensor:
    buffer = x.new_empty(count, layout.size)
    buffer.as_strided((count, *layout.shape), (layout.size, *layout.strides)).copy_(x)
    return buffer


def view_of(count: int, owner: Tensor, whole: Extent, part: Extent) -> Tensor:
    if owner.stride() != (whole.size, *whole.strides):
        owner = to_buffer(count, owner, whole)
    return owner.as_strided((count, *part.shape), (whole.size, *part.strides), owner.storage_offset() + part.offset)


def _aligned(x: Tensor, rank: int) -> Tensor:
    """A sampled tensor that broadcasts against tensors of this rank, as each of its samples does."""
    return x if x.dim() > rank else x[(slice(None), *[None] * (rank + 1 - x.dim()))]


def converted(count: int, x: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """What ``copy_`` or an operator in place leaves in a tensor."""
    return _aligned(x, len(shape)).expand(count, *shape).to(device, dtype, copy=True)


def _filled(value: Any, get: Callable[[Slot], Tensor]) -> Any:
    if type(value) is Slot:
        return get(value)
    return [_filled(item, get) for item in value] if type(value) is list else value


def _arguments(
    step: Instruction, get: Callable[[Slot], Tensor] = lambda slot: slot.tensor
) -> tuple[list, dict[str, Any]]:
    return [_filled(value, get) for value in step.args], {name: _filled(x, get) for name, x in step.kwargs.items()}


def _call(step: Instruction, get: Callable[[Slot], Tensor] = lambda slot: slot.tensor) -> Any:
    args, kwargs = _arguments(step, get)
    return step.op(*args, **kwargs)


def _stacked(value: Slot | Tensor, count: int) -> Tensor:
    return value.tensor if isinstance(value, Slot) else batch_first(value, None, count)


def _only_first_is_sampled(step: Instruction) -> bool:
    return len(step.reads) == 1 and type(step.args[0]) is Slot


# Each rule returns None for a call that it cannot take.


def _pointwise(step: Instruction, count: int) -> Any:
    reads = step.reads
    # Beside another tensor, one of rank 0 promotes dtypes differently.
    is_alone = sum(isinstance(x, (Slot, Tensor)) for x in (*step.args, *step.kwargs.values())) == 1
    if "out" in step.kwargs or not (is_alone or all(slot.shape for slot in reads)):
        return None
    rank = len((step.args[0] if step.writes else step.results[0]).shape)  # type: ignore[union-attr]
    return _call(step, lambda slot: _aligned(slot.tensor, rank))


def _reshaped(step: Instruction, count: int) -> Any:
    """A replay may have other strides than the record had, so no view is insisted on."""
    is_cast = step.op is aten.view.dtype
    return None if is_cast else step.args[0].tensor.reshape(count, *step.results[0].shape)  # type: ignore[union-attr]


def _unchanged(step: Instruction, count: int) -> Any:
    return step.args[0].tensor


def _leading(step: Instruction, count: int) -> Any:
    """For operators that take any number of leading dimensions."""
    return _call(step) if _only_first_is_sampled(step) else None


def _folded(spatial: int | None) -> Callable[[Instruction, int], Any]:
    """For operators that treat each entry of dimension 0 alone, and may take that many dimensions with no batch."""

    def rule(step: Instruction, count: int) -> Any:
        if not _only_first_is_sampled(step):
            return None
        shape = step.args[0].shape
        if len(shape) - 1 == spatial:
            return _call(step)
        return _call(step, lambda slot: slot.tensor.flatten(0, 1)).unflatten(0, (count, shape[0]))

    return rule


def _batch_norm(step: Instruction, count: int) -> Any:
    return None if step.args[USES_BATCH_STATISTICS] else _folded(None)(step, count)


def _instance_norm(step: Instruction, count: int) -> Any:
    has_running_statistics = operator_of(step.op).bind(tuple(step.args), step.kwargs)["running_mean"] is not None
    return None if has_running_statistics else _folded(None)(step, count)


def _one_hot(step: Instruction, count: int) -> Any:
    """Without a number of classes, each sample takes its own from its values."""
    return _call(step) if operator_of(step.op).bind(tuple(step.args), step.kwargs)["num_classes"] > 0 else None


def _attention(step: Instruction, count: int) -> Any:
    """Without dropout. The fused kernels take four dimensions."""
    call = operator_of(step.op).bind(tuple(step.args), step.kwargs)
    parts = {name: _stacked(x, count) for name, x in call.items() if isinstance(x, (Slot, Tensor))}
    batch = parts["query"].shape[1]
    if not all(parts[name].shape[:-3] == (count, batch) for name in ("query", "key", "value")):
        return None
    if (mask := parts.get("attn_mask")) is not None:
        parts["attn_mask"] = _aligned(mask, 4).expand(-1, batch, -1, -1, -1)
    return step.op(**call | {name: x.flatten(0, 1) for name, x in parts.items()}).unflatten(0, (count, batch))


def _recurrent(step: Instruction, count: int) -> Any:
    """The samples join the batch as its fastest dimension, which keeps a packed batch sorted by length."""
    call = operator_of(step.op).bind(tuple(step.args), step.kwargs)
    first, sizes = "data" if "data" in call else "input", call.get("batch_sizes")
    if any(type(x) is Slot for x in (*call["params"], sizes)):
        return None
    batch_dim = 0 if call.get("batch_first", True) else 1

    def fold(value: Slot | Tensor, dim: int) -> Tensor:
        return _stacked(value, count).movedim(0, dim + 1).flatten(dim, dim + 1).contiguous()

    def unfold(x: Tensor, dim: int) -> Tensor:
        return x.unflatten(dim, (-1, count)).movedim(dim + 1, 0)

    state = call["hx"]
    call |= {
        first: fold(call[first], batch_dim),
        "hx": [fold(x, 1) for x in state] if type(state) is list else fold(state, 1),
    }
    out, *finals = step.op(**call | ({} if sizes is None else {"batch_sizes": sizes * count}))
    return unfold(out, batch_dim), *(unfold(final, 1) for final in finals)


def _cell(step: Instruction, count: int) -> Any:
    """One step of an RNN, with the samples as more rows."""
    x, state, *weights = step.args
    if any(type(weight) is Slot for weight in weights) or step.kwargs:
        return None

    def fold(value: Slot | Tensor) -> Tensor:
        return _stacked(value, count).flatten(0, 1)

    out = step.op(fold(x), list(map(fold, state)) if type(state) is list else fold(state), *weights)
    return [part.unflatten(0, (count, x.shape[0])) for part in results_of(out)]


def _joined(step: Instruction, count: int) -> Any:
    parts, dim = step.args[0], (*step.args[1:], step.kwargs.get("dim", 0))[0]
    if "out" in step.kwargs or any(type(x) is Slot and x.shape == (0,) for x in parts):
        return None
    # cat passes over an empty vector, whatever the rank of the others.
    return step.op([x if x.shape == (0,) else _stacked(x, count) for x in parts], dim + (dim >= 0))


def _slice_scatter(step: Instruction, count: int) -> Any:
    """vmap's own rule fails on a negative start."""
    call = operator_of(step.op).bind(tuple(step.args), step.kwargs)
    whole, part, dim, *bounds = call.values()
    return step.op(_stacked(whole, count).contiguous(), _stacked(part, count), dim + (dim >= 0), *bounds)


def _scalar(step: Instruction, count: int) -> Any:
    return (step.args[0].tensor.flatten().tolist(),)


_SPATIAL = ("conv{}d", "conv_transpose{}d", "max_pool{}d", "avg_pool{}d", "adaptive_avg_pool{}d")
_RESIZES = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d")
# Their results are new memory.
LAYERS: dict[str, Callable[[Instruction, int], Any]] = {
    **dict.fromkeys(["linear", "layer_norm", "rms_norm"], _leading),
    **{name.format(dims): _folded(dims) for name in _SPATIAL for dims in (1, 2, 3)},
    **dict.fromkeys(["group_norm", *(f"upsample_{mode}" for mode in _RESIZES)], _folded(None)),
    **dict.fromkeys(RECURRENT, _recurrent),
    **{f"{name}_cell": _cell for name in RECURRENT},
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "scaled_dot_product_attention": _attention,
}
# vmap has no rule for these, or one that costs extra passes over the data.
_RULES: dict[str, Callable[[Instruction, int], Any]] = {
    **LAYERS,
    **dict.fromkeys(["view", "reshape", "_unsafe_view", "_reshape_alias", "flatten", "unflatten"], _reshaped),
    **dict.fromkeys(["squeeze", "unsqueeze"], _reshaped),
    **dict.fromkeys(["detach", "alias"], _unchanged),
    **dict.fromkeys(["cat", "stack"], _joined),
    "_local_scalar_dense": _scalar,
    "clone": lambda step, count: step.args[0].tensor.clone(),
    "one_hot": _one_hot,
    "slice_scatter": _slice_scatter,
    "copy_": _pointwise,
    "gelu_": _pointwise,
}
# Other composite operators are recorded as the operators that they call.
NOT_DECOMPOSED = {*_RULES, "matmul", "softmax"}


def _vmapped(step: Instruction, count: int) -> Any:
    reads = step.reads

    def one(*tensors: Tensor) -> Any:
        out = _call(step, dict(zip(reads, tensors, strict=True)).__getitem__)
        return tensors[0] if step.writes else out

    return torch.vmap(one)(*[slot.tensor for slot in reads])


def _one_by_one(step: Instruction, count: int, first: int) -> list[Any]:
    """Any operator, once a sample. A result that is no tensor comes back as a list of its values."""
    rows = {slot: slot.tensor.unbind() for slot in step.reads}

    def sample(index: int) -> Sequence[Any]:
        args, kwargs = _arguments(step, lambda slot: rows[slot][index])
        if step.stream is None:
            return results_of(step.op(*args, **kwargs))
        operator = operator_of(step.op)
        return results_of(step.stream.draw(first + index, operator, operator.bind(tuple(args), kwargs)))

    def joined(values: Sequence[Any]) -> Any:
        if not isinstance(values[0], Tensor):
            return list(values)
        if any(value.shape != values[0].shape for value in values):
            raise step.divergence()
        return torch.stack(list(values))

    try:
        samples = [sample(index) for index in range(count)]
    except (RuntimeError, ValueError, IndexError) as error:
        # The model would meet this error too, and might catch it.
        raise error if isinstance(error, torch.OutOfMemoryError) else step.divergence(error) from None
    return [] if step.writes else [joined(values) for values in zip(*samples, strict=True)]


def _ours(step: Instruction, count: int, first: int) -> Any:
    primitive = OPERATORS[step.op]
    given = primitive.complete(step.args)
    args, dims = [x.tensor if type(x) is Slot else x for x in given], [0 if type(x) is Slot else None for x in given]
    if step.stream is None:
        return primitive.batch(count, dims, *args)
    args[primitive.tensors] = step.stream.key(first)
    return primitive.over_samples(count, dims, *args, **step.kwargs)


@cache
def _rules_for(op: Any) -> tuple[Callable[[Instruction, int], Any], ...]:
    name = operator_of(op).name
    # Where vmap has no rule it would loop too, but warn.
    has_vmap = torch_private.has_kernel(op, "FuncTorchBatched") or name in ("matmul", "softmax", "linear", "layer_norm")
    is_static = not operator_of(op).depends_on_values or name == "index"
    own = _RULES.get(name) or (_pointwise if torch.Tag.pointwise in op.tags and is_static else None)
    return tuple(rule for rule in (own, _vmapped if has_vmap and is_static else None) if rule)


def has_rule(op: Any) -> bool:
    return op in OPERATORS or bool(_rules_for(op))


def run_once(step: Instruction) -> Sequence[Any]:
    """The results of a step that does not vary, whose slots have no dimension of samples."""
    if not isinstance(step.op, torch_private.OpOverload):
        args, kwargs = _arguments(step, lambda slot: slot.tensor.unsqueeze(0))
        return (step.op(1, *args, **kwargs).select(0, 0),)
    return results_of(_call(step))


def run_step(step: Instruction, count: int, first: int, looped: set[str]) -> Sequence[Any]:
    """The step's results for samples [first, first + count). ``looped`` collects what had to run once a sample."""
    if not isinstance(step.op, torch_private.OpOverload):
        args, kwargs = _arguments(step)
        return (step.op(count, *args, **kwargs),)
    if step.op in OPERATORS:
        return results_of(_ours(step, count, first))
    for rule in () if step.stream else _rules_for(step.op):
        try:
            if (out := rule(step, count)) is not None:
                return results_of(out)
        except (RuntimeError, ValueError, IndexError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            # vmap refuses some calls, such as a boolean index. A write may be half done, so it gets no second try.
            if rule is not _vmapped or step.writes:
                _one_by_one(step, count, first)  # raises `Diverged` if the fault is the model's, and not the rule's
                raise
    looped.add(step.name)
    return _one_by_one(step, count, first)
