"""A record that serves any inputs of the shapes that it was made for, as straight-line Python.

The steps that depend only on the inputs run first. Their results then stand where an ordinary record has constants, so
both kinds of record go through the same optimiser and the same rules.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

from torch import DispatchKey, DispatchKeySet, Tensor

from ..._core import torch_private
from ..._core.primitive import OPERATORS
from ..._watch import Stream, copy_of_tensor
from ..._watch.operators import storage_of
from .batching import Diverged, GivenKey, Instruction, Slot, has_rule, run_once, view_of
from .optimiser import Weights, needed
from .recorder import InputRecorder
from .replay import Replay, constants_in, run_all
from .tape import CannotTape, Tape

_MOST_CHUNK_SIZES = 8
# A record has its casts already, and needs no gradients.
_SKIPPED = "AutocastCPU", "AutocastCUDA", "AutogradFunctionality", "AutogradOther", "ADInplaceOrView"
_SKIPPED_KEYS = reduce(or_, (DispatchKeySet(getattr(DispatchKey, name)) for name in _SKIPPED))


def lock_among(locks: dict[int, Any]) -> AbstractContextManager:
    """This process's own, since a fork may have copied its parent's lock while another thread held that."""
    return locks.get(pid := os.getpid()) or locks.setdefault(pid, threading.RLock())


def _attempt(
    taped: Callable[..., list[Tensor]], root: Stream, first: int, tensors: list[Tensor]
) -> list[Tensor] | None:
    try:
        with torch_private.exclude_keys(_SKIPPED_KEYS):
            return taped(root, first, *tensors)
    except (RuntimeError, ValueError, IndexError):  # an operator's error, or `Diverged`
        return None


def _can_be_taped(step: Instruction) -> bool:
    """False if its Python has to run each time: to look at values, sizes or strides, or to loop over the samples."""
    if not isinstance(step.op, torch_private.OpOverload):
        return step.op is not view_of or len(step.args[1].shape) == 1  # a buffer is flat, and its strides are ours
    if step.line is not None or step.op.namespace not in ("aten", "dropout_ext"):
        return False
    return step.op in OPERATORS or (step.stream is None and (not step.varies or has_rule(step.op)))


def _called_by(tape: Tape, step: Instruction, run: Callable[..., Sequence[Any]], root: Stream, first: int) -> Any:
    """Makes the taped function call ``run(step, first)``, on slots of its own, since threads share that function."""
    tensors: list[Tensor] = []

    def taken_out(x: Any) -> Any:
        tensors.append(x.tensor if type(x) is Slot else x)
        return x if type(x) is Slot else Slot((), -1)

    outline = step.with_operands(taken_out)

    def function(root: Stream, first: int, *tensors: Tensor) -> Sequence[Any]:
        given = iter(tensors)

        def filled(x: Slot) -> Any:
            if x.nbytes < 0:  # it stands for a tensor
                return next(given)
            slot = Slot(x.shape, x.nbytes, x.dtype)
            slot.tensor = next(given)
            return slot

        stream = outline.stream and reduce(Stream.folded, outline.stream.path, root)
        values = run(outline.with_operands(filled, stream=stream), first)
        return () if outline.writes else values

    return tape.call(function, root, first, tensors)


def _checked_once(step: Instruction, first: int) -> Sequence[Any]:
    values = run_once(step)
    if not step.writes:
        step.check(values, None)
    return values


class KeptReplay:
    def __init__(self, recorder: InputRecorder, inputs: list[Tensor], weights: Weights) -> None:
        steps = needed(recorder.steps, [x for x in recorder.outputs if type(x) is Slot])
        if recorder.inputs.keys() != set(map(id, inputs)) or any(s.stream and s.stream.path is None for s in steps):
            raise CannotTape
        tape, sampled = Tape(inputs), [step for step in steps if step.varies]
        kept = {x for x in (*recorder.outputs, *(x for step in sampled for x in step.reads)) if type(x) is Slot}

        def once(step: Instruction) -> Sequence[Any]:
            return run_once(step) if _can_be_taped(step) else _called_by(tape, step, _checked_once, Stream(0, 0), 0)

        def as_constant(x: Any) -> Any:
            return x.tensor if type(x) is Slot and not x.varies else x

        def prefix() -> Replay:
            for x in inputs:
                recorder.inputs[id(x)].tensor = copy_of_tensor(x)
            run_all([step for step in steps if not step.varies], kept, once)
            outputs = list(map(as_constant, recorder.outputs))
            with torch_private.no_autocast():
                return Replay([step.with_operands(as_constant) for step in sampled], outputs, weights)

        self.replay = tape.run(prefix)
        constants = [*constants_in(self.replay.steps), *(x for x in self.replay.outputs if type(x) is not Slot)]
        self._given = list({id(x): x for x in constants if tape.follows(x)}.values())
        self._prefix = tape.function(self._given)
        self._chunks: dict[int, Callable[..., list[Tensor]]] = {}  # by the number of samples
        self._locks, self._weights = dict[int, Any](), weights
        self._sizes: dict[int, int] = {}
        self._count_memory([*constants, *tape.constants])

    def _count_memory(self, tensors: list[Tensor]) -> None:
        for x in (x for x in tensors if not self._weights.holds(x)):
            storage = storage_of(x)
            self._sizes[id(storage or x)] = x.numel() * x.itemsize if storage is None else storage.nbytes()

    @property
    def nbytes(self) -> int:
        """Of the tensors that it holds, apart from the shared weights."""
        return sum(self._sizes.copy().values())

    def on(self, root: Stream, inputs: list[Tensor]) -> Callable[[int, int], list[Tensor]] | None:
        """`Replay.run` for these inputs. None if the model's Python would see other values in them, or an error."""
        given = _attempt(self._prefix, root, 0, inputs)
        return None if given is None else partial(self._run, root, given)

    def on_first_inputs(self, root: Stream) -> Callable[[int, int], list[Tensor]]:
        return partial(self._run, root, self._given)

    def _run(self, root: Stream, given: list[Tensor], first: int, count: int) -> list[Tensor]:
        if (function := self._chunks.get(count)) and (outputs := _attempt(function, root, first, given)):
            return outputs
        # After an error the steps run again one at a time, which shows whether the model would meet it too.
        with lock_among(self._locks):
            return self._run_on_tape(root, given, first, count)

    def _run_on_tape(self, root: Stream, given: list[Tensor], first: int, count: int) -> list[Tensor]:
        tape, replay, current = Tape(given), self.replay, dict(zip(map(id, self._given), given, strict=True))

        def run_step(step: Instruction, first: int, count: int) -> Sequence[Any]:
            step = step.with_operands(lambda x: current.get(id(x), x))
            if not _can_be_taped(step):
                return _called_by(tape, step, partial(replay.run_step, count=count), root, first)
            if step.stream:
                step = replace(step, stream=GivenKey(tape.key(root, step.stream.path, first)))
            tape.may_overwrite = "overwrite" in step.kwargs
            return replay.run_step(step, first, count)

        def chunk() -> list[Tensor]:
            # A caller may write to its outputs, so they cannot be constants.
            return [
                y if type(x) is Slot else tape.call(_copies, root, first, [current.get(id(x), x)])[0].expand(y.shape)
                for x, y in zip(replay.outputs, replay.run(first, count, run_step), strict=True)
            ]

        try:
            outputs = tape.run(chunk)
        except CannotTape:
            raise Diverged("its record would not serve other inputs") from None
        if len(self._chunks) >= _MOST_CHUNK_SIZES:
            self._chunks.clear()
        self._chunks[count] = tape.function(outputs)
        self._count_memory(tape.constants)
        return outputs


def _copies(root: Stream, first: int, x: Tensor) -> tuple[Tensor]:
    return (x.clone(),)
