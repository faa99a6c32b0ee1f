"""Replays a record for chunks of samples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from ..._watch.operators import tensors_in
from .batching import Diverged, Instruction, Slot, run_step
from .optimiser import needed, optimised

# What one chunk's live tensors may take on a CPU, so that they stay in the last-level cache.
_CACHE_BYTES = 8 << 20
# Tensors above 32 MiB get fresh pages from the system every time.
_MOST_CPU_BYTES = 48 << 20
# On a GPU, this much keeps every multiprocessor busy, and more would only take memory.
_GPU_BYTES = 1 << 30
_MOST_SAMPLES = 1024


class Replay:
    def __init__(self, steps: list[Instruction], outputs: list[Slot | Tensor]) -> None:
        self._outputs, kept = outputs, [x for x in outputs if isinstance(x, Slot)]
        steps = needed(steps, kept)
        self.operators = len(steps)
        self.streams = {step.stream for step in steps if step.stream}  # those that matter to the outputs
        self.looped: set[str] = set()  # the operators that have had to run once a sample
        self._largest_constant = max((x.nbytes for x in self._constants(steps)), default=0)
        self._steps = optimised(steps, kept)

        last_use = {slot: index for index, step in enumerate(self._steps) for slot in (*step.reads, *step.results)}
        self._released: list[list[Slot]] = [[] for _ in self._steps]
        for slot, index in last_use.items():
            if slot is not None and slot not in kept:
                self._released[index].append(slot)

    @staticmethod
    def _constants(steps: list[Instruction]) -> list[Tensor]:
        tensors = tensors_in(value for step in steps for value in (*step.args, *step.kwargs.values()))
        return [x for x in tensors if x.layout == torch.strided]

    @property
    def python_sees_samples(self) -> bool:
        return any(step.seen for step in self._steps)

    def _bytes_a_sample(self) -> int:
        """The most memory that one sample's tensors hold at once."""
        owners: dict[Slot, Slot] = {}  # each live slot, and the one whose memory it uses
        peak = 1
        for step, released in zip(self._steps, self._released, strict=True):
            for slot in filter(None, step.results):
                owners[slot] = slot if slot.nbytes or not step.reads else owners.get(step.reads[0], slot)
            peak = max(peak, sum(owner.nbytes for owner in set(owners.values())))
            for slot in released:
                owners.pop(slot, None)
        return peak

    def chunk_size(self, device: torch.device) -> int:
        """How many samples to run at once. The answer never depends on how many there are in all."""
        if device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            budget = min(_GPU_BYTES, (torch.cuda.mem_get_info(device)[0] + cached) // 4)
        else:
            # Weights that do not fit in the cache are read once a chunk, so larger chunks spread that cost.
            budget = max(_CACHE_BYTES, min(4 * self._largest_constant, _MOST_CPU_BYTES))
        return max(1, min(_MOST_SAMPLES, budget // self._bytes_a_sample()))

    def run(self, first: int, count: int) -> list[Tensor]:
        """The outputs for samples [first, first + count), stacked along dimension 0."""
        # Autocast's casts are in the record already.
        with torch_private.no_autocast():
            for step, released in zip(self._steps, self._released, strict=True):
                values = run_step(step, count, first, self.looped)
                if not step.writes:
                    self._store(step, values, count)
                del values
                for slot in released:
                    slot.tensor = None
        outputs = [x.tensor if isinstance(x, Slot) else x.expand(count, *x.shape) for x in self._outputs]
        for x in self._outputs:
            if isinstance(x, Slot):
                x.tensor = None
        return outputs

    @staticmethod
    def _store(step: Instruction, values: Sequence[Any], count: int) -> None:
        for index, (slot, value) in enumerate(zip(step.results, values, strict=True)):
            if slot is not None:
                slot.tensor = value
            if (slot is not None and value.shape[1:] != slot.shape) or (
                index in step.seen and value != [step.seen[index]] * count
            ):
                raise Diverged(step)
