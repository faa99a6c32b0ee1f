"""Draws a range of samples of a model's output, a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ._chunks import chunk_size, keep_freed_memory
from ._pass import Inputs, Pass
from ._plan import Plan
from ._replay import Replay
from ._tape import Diverged


class Sampler:
    """What is kept from one call of a model to the next."""

    def __init__(self, sites: str | Sequence[str], stochastic_depth: bool) -> None:
        self._options = sites, stochastic_depth
        self.plan = Plan(*self._options)
        self.unbatched: set[Callable[..., Any]] = set()
        # For each sequence of recorded operators, why its replay is not to be trusted, or None.
        self.verdicts: dict[int, str | None] = {}

    def __reduce__(self) -> tuple:
        """Operators cannot be pickled, so a copy starts afresh."""
        return Sampler, self._options

    def refresh(self) -> None:
        if self.plan.is_stale():
            self.plan = Plan(*self._options)


def _distance(first: Tensor, second: Tensor) -> float:
    return (first.double() - second.double()).nan_to_num(0, 0, 0).norm().item()


def _agrees(replayed: Tensor, true: Tensor, other_sample: Tensor) -> bool:
    """Whether a replayed sample is far nearer to the model's own than another sample is."""
    rounding = 8 * torch.finfo(true.dtype).eps if true.is_floating_point() else 0
    allowed = 0.05 * _distance(true, other_sample) + rounding * _distance(true, torch.zeros_like(true))
    return replayed.shape == true.shape == other_sample.shape and _distance(replayed, true) <= allowed


class Draws:
    """The samples of one call. The first comes from the model itself, and the rest from its tape if they can."""

    def __init__(self, sampler: Sampler, inputs: Inputs, key: list[int], samples: range, chunk: int | None) -> None:
        sampler.refresh()
        self._sampler, self._samples = sampler, samples
        self.first = sampler.plan.run(inputs, key, samples.start)
        self.why_looped = self.first.tape.refusal
        self.replay: Replay | None = None
        self.chunk_size = 1
        if self.is_random() and not self.why_looped:
            keep_freed_memory()
            self.replay = Replay(self.first.tape, self.first.slots, sampler.unbatched)
            self.chunk_size = chunk or chunk_size(self.replay, self.first.outputs[0].device)

    def is_random(self) -> bool:
        """False if the output cannot differ between samples."""
        tape = self.first.tape
        seen_by_python = any(type(x) is not torch.Size for step in tape.steps for x in step.observed)
        return bool(tape.keys) and (bool(tape.refusal) or seen_by_python or any(x.sampled for x in self.first.slots))

    def __iter__(self) -> Iterator[list[Tensor]]:
        """The output's tensors for successive chunks, with the samples along dimension 0."""
        yield [x.unsqueeze(0) for x in self.first.outputs]
        done, total = 1, len(self._samples)
        while done < total:
            count = min(self.chunk_size, total - done)
            outputs = None if self.why_looped else self._replayed(done, count)
            if outputs is None:
                count, outputs = 1, [x.unsqueeze(0) for x in self._from_model(done).outputs]
            yield outputs
            done += count

    def _from_model(self, index: int) -> Pass:
        result = self._sampler.plan.run(self.first.inputs, self.first.key, self._samples[index])
        shapes = [[tuple(x.shape) for x in run.outputs] for run in (self.first, result)]
        if shapes[0] != shapes[1]:
            raise RuntimeError(f"the output's shapes differ between samples: {shapes[0]} and {shapes[1]}")
        return result

    def _replayed(self, first: int, count: int) -> list[Tensor] | None:
        """None if the tape will not do. Earlier chunks still stand, since both routes give the same samples."""
        assert self.replay is not None
        try:
            outputs = self.replay.run(first, count)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            # If the fault is the model's, running it will raise the error again.
            self.why_looped = str(error) if isinstance(error, Diverged) else f"the replay raised {error!r}"
            return None
        if first == 1:
            self.why_looped = self._verdict(outputs)
        return None if self.why_looped else outputs

    def _verdict(self, outputs: list[Tensor]) -> str | None:
        """Checks each new tape against the model once, which catches work that a dispatch mode cannot see."""
        signature = hash((len(outputs[0]) > 1, *(step.op for step in self.first.tape.steps)))
        verdicts = self._sampler.verdicts
        if signature not in verdicts:
            true = self._from_model(len(outputs[0])).outputs
            agrees = all(map(_agrees, (x[-1] for x in outputs), true, self.first.outputs))
            verdicts[signature] = None if agrees else "a replayed sample differs from the model's own"
        return verdicts[signature]
