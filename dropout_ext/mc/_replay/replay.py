"""Replays a record for chunks of samples."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from ..._ops.attention import ATTENTION
from ..._watch.operators import tensors_in
from .batching import Diverged, Instruction, Slot, run_step
from .optimiser import Weights, needed, optimised

# What one chunk's live tensors may take on a CPU, so that they stay in the last-level cache.
_CACHE_BYTES = 8 << 20
# Tensors above 32 MiB get fresh pages from the system every time.
_MOST_CPU_BYTES = 48 << 20
# On a GPU, this much keeps every multiprocessor busy, and more would only take memory.
_GPU_BYTES = 1 << 30
MOST_SAMPLES = 1024


def _releases(steps: list[Instruction], kept: Container[Slot]) -> list[list[Slot]]:
    """For each step, the slots that no later one reads."""
    last_use = {slot: index for index, step in enumerate(steps) for slot in (*step.reads, *step.results)}
    released: list[list[Slot]] = [[] for _ in steps]
    for slot, index in last_use.items():
        if slot is not None and slot not in kept:
            released[index].append(slot)
    return released


def run_all(steps: list[Instruction], kept: Container[Slot], run: Callable[[Instruction], Sequence[Any]]) -> None:
    """Fills in the slots, and empties each again as soon as it can, apart from those that are kept."""
    with torch_private.no_autocast():  # autocast's casts are in the record already
        for step, released in zip(steps, _releases(steps, kept), strict=True):
            for slot, value in zip(step.results, run(step), strict=False):
                if slot is not None:
                    slot.tensor, value = value, None
            for slot in released:
                slot.tensor = None


def constants_in(steps: list[Instruction]) -> list[Tensor]:
    return tensors_in(value for step in steps for value in (*step.args, *step.kwargs.values()))


class Replay:
    def __init__(self, steps: list[Instruction], outputs: list[Slot | Tensor], weights: Weights) -> None:
        self.outputs, self._kept = outputs, [x for x in outputs if isinstance(x, Slot)]
        steps = needed(steps, self._kept)
        for step in steps:
            if step.op is ATTENTION.operator:
                step.results[1] = None  # only backward reads it, so a replay leaves most of it out
        self.operators = len(steps)
        self.streams = {step.stream for step in steps if step.stream}  # those that matter to the outputs
        self.looped: set[str] = set()  # the operators that have had to run once a sample
        self.python_sees_samples = any(step.seen for step in steps)
        self.has_diverged = False
        self.is_random = self.python_sees_samples or bool(self._kept)
        self._largest_constant = max((x.nbytes for x in constants_in(steps) if x.layout == torch.strided), default=0)
        self.steps = optimised(steps, self._kept, weights)

    def _bytes_a_sample(self) -> int:
        """The most memory that one sample's tensors hold at once."""
        owners: dict[Slot, Slot] = {}  # each live slot, and the one whose memory it uses
        peak = 1
        for step, released in zip(self.steps, _releases(self.steps, self._kept), strict=True):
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
        return max(1, min(MOST_SAMPLES, budget // self._bytes_a_sample()))

    def run_step(self, step: Instruction, first: int, count: int) -> Sequence[Any]:
        values = run_step(step, count, first, self.looped)
        if not step.writes:
            step.check(values, count)
        return values

    def run(self, first: int, count: int, run: Callable[..., Sequence[Any]] | None = None) -> list[Tensor]:
        """The outputs for samples [first, first + count), along dimension 0. ``run`` stands in for `run_step`."""
        try:
            run_all(self.steps, self._kept, partial(run or self.run_step, first=first, count=count))
            return [x.tensor if isinstance(x, Slot) else x.expand(count, *x.shape) for x in self.outputs]
        except Diverged:
            self.has_diverged = True
            raise
        finally:
            for slot in self._kept:
                slot.tensor = None
