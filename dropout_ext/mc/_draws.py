"""Draws the samples of one call: from the record of a pass if that is safe, and else from the model itself."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, log, log1p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._watch import ModelCall, Pass, Runner, Visit, map_inputs, search, tensors_among
from ._replay.batching import Diverged, Slot
from ._replay.recorder import Recorder
from ._replay.replay import Replay

# Noise that changes every element a little, so that no outcome is rare.
_SMOOTH = (
    "gaussian_noise",
    "gaussian_dropout",
    "uniform_dropout",
    "randn",
    "randn_like",
    "normal",
    "normal_",
)
_LEAST_SAMPLES, _CHANCE_OF_A_MISS = 32, 1e-3


class Chunk(NamedTuple):
    outputs: list[Tensor]  # the output's tensors, with the samples along dimension 0
    count_: int
    source: Pass  # has the structure of the output, and the rest of its leaves


class Draws:
    def __init__(self, call: ModelCall, chunk_size: int | None = None, consistent: bool = False) -> None:
        self.runner, self.first = search(call) if consistent else search(call, Recorder)
        if consistent:
            self.runner.batch_dims = self._batch_dims_of_masks()
            self.first = self.runner.run(Recorder)
        recorder = self.first.recorder
        self.why_looped = self.first.python_draws or self.runner.why_unrecorded or recorder.refusal
        self.replay = None if self.why_looped else Replay(recorder.steps, recorder.outputs)
        self.chunk_size = 1
        if self.replay and self.first.outputs:
            self.chunk_size = chunk_size or self.replay.chunk_size(self.first.outputs[0].device)

    def is_random(self) -> bool:
        """False if the output cannot differ between samples."""
        first = self.first
        if self.replay is None:
            return first.python_draws is not None or any(v.is_on or v.rate is None for v in first.visits)
        return self.replay.python_sees_samples or any(isinstance(x, Slot) for x in first.recorder.outputs)

    def reaches_output(self, visits: Sequence[Visit]) -> bool:
        """True also where that is not known."""
        return self.replay is None or any(not v.streams or v.streams & self.replay.streams for v in visits)

    def samples_for_a_spread(self) -> int:
        """How many samples it takes until each element has almost surely been both dropped and kept."""
        rates = {v.rate for v in self.first.visits if (v.is_on or v.rate is None) and v.kind not in _SMOOTH}
        if None in rates or self.first.python_draws:  # the model draws for itself, at a rate that we cannot see
            return 2**31
        rarest = min((min(p, 1 - p) for p in rates if p and p < 1), default=0.5)
        return max(_LEAST_SAMPLES, ceil(log(_CHANCE_OF_A_MISS) / log1p(-rarest)))

    def chunks(self, samples: range) -> Iterator[Chunk]:
        done = samples.start
        while done < samples.stop:
            count = min(self.chunk_size, samples.stop - done)
            outputs = None if self.why_looped else self._replayed(done, count)
            if outputs is None:
                source = self.runner.sample(done)
                chunk = Chunk([x.unsqueeze(0) for x in source.outputs], 1, source)
            else:
                chunk = Chunk(outputs, count, self.first)
            del outputs
            done += chunk.count_
            yield chunk
            del chunk

    def _replayed(self, first: int, count: int) -> list[Tensor] | None:
        """None if the record will not do. Earlier chunks still stand, since both ways give the same samples."""
        assert self.replay is not None
        try:
            return self.replay.run(first, count)
        except Diverged as reason:
            self.why_looped = str(reason)
            return None

    def examples(self) -> int | None:
        """The size of the batch, which lies along dimension 0 of the first input."""
        call = self.runner.call
        return next((len(x) for x in tensors_among((call.args, call.kwargs)) if x.dim()), None)

    def on_inputs(self, args: tuple, kwargs: dict[str, Any]) -> Runner:
        return replace(self.runner, call=replace(self.runner.call, args=args, kwargs=kwargs))

    def own_draws(self) -> dict[tuple, torch.Size]:
        """The shape of each draw that the model's own code makes."""
        places = ((visit.site, visit.call_index, 0) for visit in self.first.visits if visit.rate is None)
        return {place: self.first.mask_shapes[place] for place in places if place in self.first.mask_shapes}

    def on_one_example(self, purpose: str) -> Pass:
        """A pass on the first example alone, whose shapes show where the batch lies in each tensor."""
        call, examples = self.runner.call, self.examples()
        args, kwargs = map_inputs((call.args, call.kwargs), lambda x: x[:1] if x.shape[:1] == (examples,) else x)
        try:
            return replace(self.on_inputs(args, kwargs), batch_dims=None).run()
        except Exception as error:
            raise ValueError(f"{purpose} has to run the model on one example, and that raised {error!r}") from error

    def _batch_dims_of_masks(self) -> dict[tuple, tuple[int, ...]]:
        if (examples := self.examples()) in (None, 0, 1):
            return defaultdict(tuple)
        alone, dims = self.on_one_example("consistent=True").mask_shapes, {}
        for place, shape in self.first.mask_shapes.items():
            if (own := batch_dims(shape, alone.get(place), examples)) is None:
                raise ValueError(
                    f"consistent=True cannot tell the examples apart at {place[0]}, whose input has shape "
                    f"{tuple(shape)} for {examples} examples. Leave it out with sites=, or use batches of one"
                )
            dims[place] = own
        return dims


def batch_dims(shape: Sequence[int], alone: Any, examples: int | None) -> tuple[int, ...] | None:
    """The dimensions that count examples, given the shape for one. None if they are mixed with something else."""
    if alone is None or len(alone) != len(shape):
        return None
    dims = tuple(dim for dim in range(len(shape)) if shape[dim] != alone[dim])
    return dims if all((shape[dim], alone[dim]) == (examples, 1) for dim in dims) else None
