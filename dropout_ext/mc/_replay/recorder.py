"""Records the operators of one pass that depend on a mask. All else is computed once and kept as a constant.

A value that differs between samples must have no way out that the record does not see. So the model holds a `Hollow`
in its place: a tensor with the right shape and no memory. Whatever reaches for that memory, from NumPy to a C++
extension, raises or is noticed, and the model then runs once for each sample instead.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import torch_private
from ..._watch import recorder
from ..._watch.blame import is_our_error, user_line
from ..._watch.copies import copy_of_tensor
from ..._watch.memory import Memory, Origins
from ..._watch.operators import ORDINARY, Operator, results_of, storage_of, tensors_in
from ..._watch.recorder import CannotRecord, Execute
from .batching import NOT_DECOMPOSED, Extent, Instruction, Slot, converted, to_buffer, view_of
from .decoy import Decoy

aten = torch.ops.aten

_NO_MEMORY = "during a Monte Carlo prediction, a sampled tensor has no memory of its own"


def _leaving_the_record(name: str) -> Callable[..., Any]:
    def method(self: "Hollow", *args: Any, **kwargs: Any) -> Any:
        self.held.recorder.refuse(f"the model calls {name}() on a sampled tensor")
        return getattr(self, name)(*args, **kwargs)

    return method


class Hollow(Tensor):
    """The usual ways to its memory end the record and fill it again, so that the pass can go on."""

    held: "_Held"
    __torch_function__ = torch_private.no_torch_function

    numpy, tolist, data_ptr = map(_leaving_the_record, ("numpy", "tolist", "data_ptr"))
    untyped_storage, __dlpack__ = map(_leaving_the_record, ("untyped_storage", "__dlpack__"))
    __repr__, __deepcopy__ = map(_leaving_the_record, ("__repr__", "__deepcopy__"))  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.held.recorder.refuse("the model assigns to a sampled tensor's .data")
        self.data = value


class _Held(NamedTuple):
    recorder: "Recorder"
    value: Tensor  # in this pass
    slot: Slot | None
    version: int  # of its memory when the slot was made


class _Sampled(NamedTuple):
    """Memory that differs between samples. A write makes a new version, from which its other views are taken anew."""

    owner: Slot  # holds all of it
    layout: Extent
    dtype: torch.dtype
    version: int = 0
    written_at: int | None = None  # if the owner is a buffer that a replay writes into: the step after the last write


def _layout(x: Tensor) -> Extent:
    return Extent(tuple(x.shape), x.stride(), int(x.storage_offset()), x.untyped_storage().nbytes() // x.itemsize)


class Recorder(recorder.Recorder):
    def __init__(self, origins: Origins) -> None:
        super().__init__(origins)
        self.steps: list[Instruction] = []
        self.outputs: list[Slot | Tensor] = []
        self._is_on, self._has_hidden_memory = True, False
        self._hollows: list[weakref.ref] = []
        self._decoy: Decoy | None = None

    def refuse(self, reason: str) -> None:
        if self._is_on:
            self.refusal = f"{reason}{user_line()}"
            self.finish()

    def set_outputs(self, outputs: list[Tensor]) -> None:
        self.outputs = [self.operand(x) for x in outputs] if self._is_on else []

    def finish(self) -> None:
        self._is_on = False
        if self._hollows:
            torch_private.unobserved(self._fill)

    def check(self, error: Exception | None) -> None:
        if isinstance(error, CannotRecord):
            raise CannotRecord(f"{error}{user_line(error)}")
        if self._decoy and not error and self._decoy.was_reached():
            raise CannotRecord("it reads the memory of a sampled tensor directly")
        if not error or not self._has_hidden_memory or isinstance(error, torch.OutOfMemoryError):
            return
        if _NO_MEMORY in str(error):
            raise CannotRecord(f"it reads the memory of a sampled tensor directly{user_line(error)}")
        if not is_our_error(error):
            raise CannotRecord(f"it raises {error!r} while it is recorded{user_line(error)}")

    def restart(self) -> None:
        torch_private.unobserved(self._fill)
        self.steps.clear()

    def _fill(self) -> None:
        """Gives each hollow tensor its value, which makes it a constant."""
        self.has_begun = False
        for reference in self._hollows:
            if type(x := reference()) is Hollow:
                value, x.__class__ = x.held.value, Tensor  # type: ignore[assignment]
                x.data = value
                del x.held
                if memory := self._origins.memory_of(value):
                    memory.sampled = None
                    memory.aliases.append(reference)
        self._hollows.clear()

    def _hollow_out(self, x: Tensor, value: Tensor, slot: Slot | None, version: int) -> Tensor:
        self.has_begun = self._has_hidden_memory = True
        if torch_private.hide_storage:
            torch_private.hide_storage(x, _NO_MEMORY)
        elif type(x) is not Hollow:
            self._decoy = self._decoy or Decoy()
            torch_private.unobserved(self._decoy.take_the_place_of, x)
        x.__class__, x.held = Hollow, _Held(self, value, slot, version)  # type: ignore[attr-defined]
        self._hollows.append(weakref.ref(x))
        return x

    def reads_sampled(self, values: Iterable[Any]) -> bool:
        for value in values:  # noqa: SIM110 (`any` takes twice as long)
            if type(value) is Hollow or (type(value) is list and Hollow in map(type, value)):
                return True
        return False

    def should_decompose(self, operator: Operator) -> bool:
        return operator.is_composite and operator.name not in NOT_DECOMPOSED

    def values(self, value: Any) -> Any:
        kind = type(value)
        if kind is Hollow:
            return value.held.value
        if kind is tuple or kind is list:
            return kind([self.values(item) for item in value])
        return {name: self.values(item) for name, item in value.items()} if kind is dict else value

    def operand(self, value: Any) -> Any:
        """An argument as a step holds it: a slot for a sampled tensor, and a constant that no later write can reach."""
        if type(value) is Hollow:
            _, x, slot, version = value.held
            sampled = self._memory(x).sampled
            if version != sampled.version:
                slot = self._view(sampled, x)
                value.held = _Held(self, x, slot, sampled.version)
            return slot
        if isinstance(value, Tensor):
            return self._constant(value)
        return [self.operand(item) for item in value] if type(value) is list else value

    def _constant(self, x: Tensor) -> Tensor:
        if type(x) in ORDINARY and x.layout is torch.strided and self._origins.memory_of(x) is None:
            return x.detach()  # a pass never overwrites a weight
        return copy_of_tensor(x.detach())

    def _memory(self, value: Tensor) -> Any:
        return self._origins.memory_of(value)

    def _add(self, op: Any, args: list, shape: Any, nbytes: int = 0, varies: bool = False) -> Slot:
        varies = varies or (type(args[0]) is Slot and args[0].varies)
        self.steps.append(Instruction(op, args, {}, [slot := Slot(shape, nbytes, None, varies)]))
        return slot

    def _view(self, sampled: _Sampled, x: Tensor) -> Slot:
        if sampled.dtype != x.dtype or not sampled.layout.is_whole:
            raise CannotRecord("a sampled tensor's memory is viewed in a way that cannot be replayed")
        return self._add(view_of, [sampled.owner, sampled.layout, _layout(x)], x.shape)

    def record(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], execute: Execute, stream: Any = None
    ) -> Any:
        if self._is_on:
            inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
            written = operator.written(args, kwargs) if operator.may_write else []
            if strange := [x for x in inputs if type(x) not in (Hollow, *ORDINARY) or x.is_nested]:
                self.refuse(f"a sampled tensor meets a {type(strange[0]).__name__}")
            elif torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
                self.refuse("the model uses autograd inside forward")
            elif written and (reason := self._why_not_writable(operator, written)):
                self.refuse(reason)
        if not self._is_on:
            return execute(operator, args, kwargs)
        if written:
            return self._record_write(operator, args, kwargs, execute, stream, written[0])

        step = self._step(operator.op, args, kwargs, stream)
        out = execute(operator, self.values(args), self.values(kwargs))
        values, results = results_of(out), []
        for index, value in enumerate(values):
            if operator.name == "_pack_padded_sequence" and index == 1 and type(args[1]) is not Hollow:
                step.results.append(None)  # it only restates the lengths
            elif isinstance(value, Tensor):
                if (value := self._result(step, value, operator)) is None:
                    self.refuse(f"{operator.name} gives a kind of tensor that cannot be replayed")
                    return out
            elif isinstance(value, (list, tuple)):
                self.refuse(f"{operator.name} returns nested lists")
                return out
            else:
                step.results.append(None)
                step.seen[index] = value
            results.append(value)
        if step.seen or operator.depends_on_values or operator.name in ("one_hot", "_pack_padded_sequence"):
            step.line = user_line()
        if operator.name != "as_strided":
            self.steps.append(step)
        return type(out)(results) if values is out else results[0]

    def _step(self, op: Any, args: tuple, kwargs: dict[str, Any], stream: Any) -> Instruction:
        operands = {name: self.operand(value) for name, value in kwargs.items()}
        return Instruction(op, [self.operand(value) for value in args], operands, [], stream)

    def _result(self, step: Instruction, value: Tensor, operator: Operator) -> Tensor | None:
        memory = None if value.is_quantized or value.is_nested else self._memory(value)
        if memory is None or (memory.sampled is None and len(memory.aliases) > 1):  # not new, and not sampled either
            return None
        is_view = memory.sampled is not None
        step.results.append(slot := Slot(value.shape, 0 if is_view else value.nbytes, value.dtype, step.varies))
        if not is_view:
            memory.sampled = _Sampled(slot, _layout(value), value.dtype)
        # Explicit strides refer to the memory as it is laid out in this pass, so such a view is taken from its owner.
        return self._hollow_out(
            value.detach(), value, slot, -1 if operator.name == "as_strided" else memory.sampled.version
        )

    def _why_not_writable(self, operator: Operator, written: list[Tensor]) -> str | None:
        (x, *others), name = written, operator.name
        if others or (operator.reshapes_in_place and operator.out_of_place is None) or name == "resize_":
            return f"{name} changes its arguments in a way that cannot be replayed"
        if type(x) is Hollow:
            return None
        memory, storage = self._memory(x), storage_of(x)
        if memory is None or not memory.is_new:
            return f"{name} writes a sampled value into a tensor that outlives the pass"
        aliases = {id(alias) for reference in memory.aliases if type(alias := reference()) is Tensor}
        if not storage.resizable() or torch_private.tensors_on(storage) != len(aliases) or not x.numel():
            return f"{name} writes a sampled value into memory that something else can read"
        return None

    def _record_write(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], execute: Execute, stream: Any, x: Tensor
    ) -> Tensor:
        value = self.values(x)
        memory: Memory = self._memory(value)
        old, layout, is_copy = memory.sampled, _layout(value), operator.name == "copy_"
        if operator.reshapes_in_place or (layout.is_whole and (is_copy or operator.out_of_place)):
            if is_copy and type(args[1]) is Hollow:
                slot, mixed = self.operand(args[1]), True
            else:
                op = aten.copy.default if is_copy else operator.out_of_place
                self.steps.append(step := self._step(op, args, kwargs, stream))
                mixed = any(part.dtype not in (value.dtype, torch.bool) for part in tensors_in(args))
                mixed = mixed or not (value.is_floating_point() or operator.reshapes_in_place)
                nbytes = 0 if operator.reshapes_in_place else value.nbytes
                step.results.append(slot := Slot(value.shape, nbytes, None if mixed else value.dtype, step.varies))
            if mixed:
                slot = self._add(converted, [slot, value.shape, value.dtype, value.device], value.shape, value.nbytes)
            new = (
                old
                if operator.reshapes_in_place
                else _Sampled(slot, layout, value.dtype, old.version + 1 if old else 0)
            )
        else:
            new, slot = self._record_into_buffer(operator, args, kwargs, stream, x), None

        execute(operator, self.values(args), self.values(kwargs))
        if operator.reshapes_in_place:
            slot.shape = value.shape
            x.__class__ = Tensor
            x.data = value
        elif _layout(value) != layout:
            raise CannotRecord(f"{operator.name} resizes its output, which cannot be replayed")
        if old is None:
            for alias in [reference() for reference in memory.aliases]:
                if type(alias) is Tensor:
                    self._hollow_out(alias, alias.detach(), None, -1)
            value = self.values(x)
        memory.sampled = new
        return self._hollow_out(x, value, slot, -1 if slot is None else new.version)

    def _record_into_buffer(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], stream: Any, x: Tensor
    ) -> _Sampled:
        """For a write to a part of some memory. Each sample gets a buffer that is laid out as that memory is now."""
        value = self.values(x)
        old, size = self._memory(value).sampled, _layout(value).size
        flat = Extent((size,), (1,), 0, size)
        if old is not None and (old.dtype != value.dtype or not old.layout.is_whole):
            raise CannotRecord("a sampled tensor's memory is written in a way that cannot be replayed")
        others = [self.operand(part) for part in tensors_in((*args, *kwargs.values())) if part is not x]
        slots = [*others, old and old.owner]
        varies = stream is not None or any(type(slot) is Slot and slot.varies for slot in slots)
        if old is not None and self._can_write_again(old, varies):
            buffer = old.owner
        else:
            source = [value.as_strided((size,), (1,), 0).clone(), flat] if old is None else [old.owner, old.layout]
            buffer = self._add(to_buffer, source, flat.shape, size * value.itemsize, varies)
        new = _Sampled(buffer, flat, value.dtype, old.version + 1 if old else 0)
        target = self._view(new, value)
        operands = [target if part is x else self.operand(part) for part in args]
        named = {name: target if part is x else self.operand(part) for name, part in kwargs.items()}
        self.steps.append(Instruction(operator.op, operands, named, [], stream, writes=True))
        return new._replace(written_at=len(self.steps))

    def _can_write_again(self, old: _Sampled, varies: bool) -> bool:
        """Steps that do not vary are replayed first, so they must not overwrite what one that varies has read."""
        if old.written_at is None or old.owner.varies:
            return old.written_at is not None
        return not (varies or any(step.varies for step in self.steps[old.written_at :]))


class InputRecorder(Recorder):
    """Also records what depends only on the inputs, so that the record serves other inputs of their shapes."""

    def take_inputs(self, inputs: dict[int, Tensor]) -> None:
        self.inputs: dict[int, Slot] = {}  # by the id of the original
        for original, x in inputs.items():
            slot = self.inputs[original] = Slot(x.shape, x.nbytes, x.dtype, varies=False)
            self._memory(x).sampled = _Sampled(slot, _layout(x), x.dtype)
            self._hollow_out(x, x.detach(), slot, 0)
