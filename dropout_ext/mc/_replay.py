"""Replays a tape for other samples."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .._core.stream import sample_keys
from ._batching import RULES, call, one_by_one, vmapped
from ._keyed import noise
from ._tape import Diverged, Slot, Step, Tape, aten, results_of

_ONE_SAMPLE = torch.tensor([0, 1], device="cpu")


_IN_PLACE: dict[Any, Any] = {aten.relu.default: aten.relu_.default, aten.gelu.default: aten.gelu_.default}
# Their results are always new memory.
_ALLOCATING = {"linear", "conv1d", "conv2d", "conv3d", "batch_norm", "relu", "gelu", "add", "softmax", "noise"}


def _reusing_memory(steps: list[Step], outputs: list[Slot]) -> Iterator[Step]:
    """The steps, with activations and noise done in place, and so in the cache, if nothing else reads their input."""
    reads = Counter(chain(outputs, *(step.reads for step in steps)))
    made = (step.results[0] for step in steps if step.name in _ALLOCATING)
    spare = {slot for slot in made if slot is not None and slot.nbytes and reads[slot] == 1}
    for step in steps:
        if step.op in _IN_PLACE and step.args[0] in spare:
            yield step._replace(op=_IN_PLACE[step.op])
        else:
            yield step._replace(kwargs={"spare": True}) if step.op is noise and step.args[0] in spare else step


class Replay:
    def __init__(self, tape: Tape, outputs: list[Slot], unbatched: set[Callable[..., Any]]) -> None:
        """``unbatched`` collects the operators that vmap has turned down, so that it is asked only once."""
        self.steps, self._outputs, self._unbatched = list(_reusing_memory(tape.steps, outputs)), outputs, unbatched
        self._key_slots = list(tape.keys)
        self._keys = torch.tensor(list(tape.keys.values()), dtype=torch.int64, device="cpu").unsqueeze(1)

        last_use = {
            slot: index
            for index, step in enumerate(self.steps)
            for slot in (*step.reads, *step.results)
            if slot is not None and slot.sampled
        }
        self._released: list[list[Slot]] = [[] for _ in self.steps]
        for slot, index in last_use.items():
            if slot not in outputs:
                self._released[index].append(slot)

    def bytes_a_sample(self) -> int:
        """The most memory that one sample's tensors hold at once."""
        held: dict[Slot, Slot] = {}  # each live slot, and the one whose memory it uses
        peak = 1
        for step, released in zip(self.steps, self._released, strict=True):
            for slot in filter(None, step.results):
                held[slot] = slot if slot.nbytes else held.get(step.reads[0], slot)
            peak = max(peak, sum(owner.nbytes for owner in set(held.values())))
            for slot in released:
                held.pop(slot, None)
        return peak

    def largest_constant(self) -> int:
        """In bytes."""
        constants = (slot.tensor for step in self.steps for slot in step.reads if not slot.sampled)
        return max((x.nbytes for x in constants if x.layout == torch.strided), default=0)

    def run(self, first: int, count: int) -> list[Tensor]:
        """The outputs for ``count`` samples, from the ``first`` after the recorded one, stacked along dimension 0."""
        if count > self._keys.shape[1]:
            self._keys = sample_keys(self._keys[:, 0], count)
        keys = self._keys[:, :count].add(_ONE_SAMPLE, alpha=first)
        # One sample needs no batching, and runs the very operators that the model did.
        lead = () if count == 1 else (count,)
        for key_slot, key in zip(self._key_slots, keys.view(-1, *lead, 2).unbind(), strict=True):
            key_slot.tensor = key

        # Autocast's casts are on the tape already.
        with torch.no_grad(), torch._C._DisableAutocast():
            for step, released in zip(self.steps, self._released, strict=True):
                self._store(step, self._batched(step, count) if lead else results_of(call(step)), lead)
                for slot in released:
                    slot.tensor = None

        outputs = [x.tensor if x.sampled and lead else x.tensor.expand(count, *x.tensor.shape) for x in self._outputs]
        for slot in self._outputs:
            if slot.sampled:
                slot.tensor = None
        return outputs

    def _batched(self, step: Step, count: int) -> Sequence[Any]:
        if (rule := RULES.get(step.op)) and (out := rule(step, count)) is not None:
            return results_of(out)
        if step.op not in self._unbatched:
            if isinstance(step.op, torch._ops.OpOverload) and all(type(x) is torch.Size for x in step.observed):
                try:
                    return vmapped(step, count)
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError:
                    pass
            self._unbatched.add(step.op)
        return one_by_one(step, count)

    @staticmethod
    def _store(step: Step, values: Sequence[Any], lead: tuple[int, ...]) -> None:
        for slot, observed, value in zip(step.results, step.observed, values, strict=True):
            if isinstance(value, Tensor):
                same = value.shape[len(lead) :] == observed
            else:
                same = value == ([observed] * lead[0] if lead else observed)
            if not same:
                raise Diverged(step)
            if slot is not None:
                slot.tensor = value
