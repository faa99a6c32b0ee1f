"""Records the operators of one pass that depend on its keys. All else is computed once and kept as a constant."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._operators import storage_of, tensors_in

aten = torch.ops.aten

# They read only the shape and type of their tensor.
_FACTORIES = {
    getattr(aten, pattern.format(fill)).default
    for pattern in ("new_{}", "{}_like")
    for fill in ("empty", "zeros", "ones", "full")
}
# Their second result only restates their second argument, the lengths.
_PACKING = {aten._pack_padded_sequence.default, aten._pad_packed_sequence.default}


class Slot:
    """A tensor on the tape: a constant, or one that differs between samples and that each replay fills in."""

    __slots__ = ("nbytes", "sampled", "tensor")

    def __init__(self, constant: Tensor | None = None, nbytes: int = 0) -> None:
        self.tensor: Any = constant
        self.sampled = constant is None
        self.nbytes = nbytes  # of memory that it does not share with an earlier slot


class Step(NamedTuple):
    op: Callable[..., Any]
    args: list[Any]  # with slots for tensors
    kwargs: dict[str, Any]
    reads: list[Slot]
    results: list[Slot | None]
    # Each result's shape, or its value if it is no tensor. Python saw these, so every sample has to match them.
    observed: list[Any]

    @property
    def name(self) -> str:
        return self.op.__name__.partition(".")[0]


class Diverged(RuntimeError):
    """The model's Python code might take another path for a sample than the recorded one."""

    def __init__(self, step: Step) -> None:
        super().__init__(f"the model's Python code sees a result of {step.name} that differs by sample")


def results_of(out: Any) -> Sequence[Any]:
    return out if isinstance(out, (tuple, list)) else (out,)


def fan_out(memory: Tensor, key: Tensor) -> Tensor:
    """A copy of flat memory for each sample that the key stands for."""
    return memory.expand(*key.shape[:-1], -1).clone(memory_format=torch.contiguous_format)


def alias(memory: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """A view of what `fan_out` made."""
    return memory.as_strided((*memory.shape[:-1], *shape), (*memory.stride()[:-1], *strides), offset)


class Tape:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.keys: dict[Slot, list[int]] = {}
        self.constants: dict[torch.UntypedStorage | None, list[Slot]] = {}
        self.refusal: str | None = None  # why the pass cannot be replayed
        self._slots: dict[int, tuple[weakref.ref, Slot]] = {}
        # Memory that differs between samples. If it began as a constant: its slot as a whole, and its dtype.
        self._sampled: weakref.WeakKeyDictionary[Any, tuple[Slot, torch.dtype] | None] = weakref.WeakKeyDictionary()

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def key(self, words: list[int]) -> Tensor:
        """A key as an input of the tape. A replay adds the sample's number to its offset."""
        key = torch.tensor(words, dtype=torch.int64, device="cpu")
        self.keys[self._new_slot(key)] = words
        return key

    def is_key(self, x: Tensor) -> bool:
        return self._known(x) in self.keys

    def is_sampled(self, x: Tensor) -> bool:
        return x.layout == torch.strided and x.untyped_storage() in self._sampled

    def call(self, op: Callable[..., Any], args: Sequence, kwargs: dict[str, Any], written: Sequence = ()) -> Any:
        """Runs ``op``, which overwrites the tensors in ``written``, and records it if it depends on a key."""
        if not self.keys or self.refusal:
            return op(*args, **kwargs)
        if op in _FACTORIES or not any(map(self.is_sampled, tensors_in((*args, *kwargs.values())))):
            for x in written:
                self.freeze(x)
            return op(*args, **kwargs)

        for x in written:
            if not self.is_sampled(x):
                self._unshare(x)
        reads: list[Slot] = []
        slots = [self._template(value, reads) for value in args]
        named = {name: self._template(value, reads) for name, value in kwargs.items()}
        out = op(*args, **kwargs)

        values = results_of(out)
        results = [self._result(value) for value in values]
        if op in _PACKING and not slots[1].sampled:
            del self._sampled[storage_of(values[1])], self._slots[id(values[1])]
            results[1] = None
        observed = [value.shape if isinstance(value, Tensor) else value for value in values]
        self.steps.append(Step(op, slots, named, reads, results, observed))
        return out

    def slot(self, x: Tensor) -> Slot:
        if known := self._known(x):
            return known
        storage = storage_of(x)
        if not self.is_sampled(x):
            slot = Slot(x.detach())
            self.constants.setdefault(storage, []).append(slot)
            return slot
        whole, slot = self._sampled[storage], self._new_slot(x)
        if whole is None or whole[1] != x.dtype:
            self.refuse("the model reaches a sampled tensor's memory outside PyTorch's operators")
        else:
            view = [whole[0], x.shape, x.stride(), x.storage_offset()]
            self.steps.append(Step(alias, view, {}, [whole[0]], [slot], [x.shape]))
        return slot

    def freeze(self, x: Tensor) -> None:
        """Before ``x`` is overwritten, gives the steps that have read its memory their own copy."""
        for slot in self.constants.pop(storage_of(x), ()):
            slot.tensor = slot.tensor.clone()

    def _known(self, x: Tensor) -> Slot | None:
        entry = self._slots.get(id(x))
        return entry[1] if entry is not None and entry[0]() is x else None

    def _new_slot(self, x: Tensor) -> Slot:
        storage = x.untyped_storage()
        slot = Slot(None, 0 if storage in self._sampled else storage.nbytes())
        self._sampled.setdefault(storage, None)
        self._slots[id(x)] = weakref.ref(x), slot
        return slot

    def _template(self, value: Any, reads: list[Slot]) -> Any:
        if isinstance(value, Tensor):
            reads.append(self.slot(value))
            return reads[-1]
        return [self._template(item, reads) for item in value] if isinstance(value, list) else value

    def _result(self, value: Any) -> Slot | None:
        if not isinstance(value, Tensor):
            if isinstance(value, (list, tuple)):
                self.refuse("an operator returns nested lists")
            return None
        if value.layout != torch.strided or value.is_nested:
            self.refuse("a sampled tensor is sparse or nested")
            return None
        # A view of a constant, as from `constant.expand_as(sampled)`, is a constant.
        return None if value.untyped_storage() in self.constants else self._new_slot(value)

    def _unshare(self, x: Tensor) -> None:
        """Sampled data is about to be written into a constant, so each sample needs its own copy of that."""
        self.freeze(x)
        storage = x.untyped_storage()
        before, whole = Slot(x.new_empty(0).set_(storage).clone()), Slot(None, storage.nbytes())
        reads = [before, next(iter(self.keys))]
        self.steps.append(Step(fan_out, [*reads], {}, reads, [whole], [before.tensor.shape]))
        self._sampled[storage] = whole, x.dtype
