"""Draws the samples of one call: from the record of a pass if that is safe, and else from the model itself."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from math import ceil, log, log1p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._watch import ModelCall, Pass, Runner, Visit, map_inputs, search
from ._larger_batch import examples_in, run_as_batch, samples_a_batch
from ._replay.batching import Diverged
from ._replay.optimiser import Weights
from ._replay.recorder import InputRecorder, Recorder
from ._replay.replay import Replay

type Keeper = Callable[[InputRecorder], Replay] | None

# Noise that changes every element a little, so that no outcome is rare.
_SMOOTH = "gaussian_noise", "gaussian_dropout", "uniform_dropout", "randn", "randn_like", "normal", "normal_"
_LEAST_SAMPLES, _CHANCE_OF_A_MISS = 32, 1e-3


class Chunk(NamedTuple):
    outputs: list[Tensor]  # the output's tensors, with the samples along dimension 0
    count_: int
    source: Pass  # has the structure of the output, and the rest of its leaves


class Options(NamedTuple):
    samples: int
    chunk_size: int | None = None
    consistent: bool = False
    batch_dim: int | None = None


class Draws:
    """It takes the quickest of three ways that is safe: a replay, one larger batch, or the loop."""

    run_replay: Callable[[int, int], list[Tensor]]
    why_watched: str | None = None  # for a prepared predictor that can keep no record of the call

    def __init__(self, call: ModelCall, options: Options, known: Runner | None = None, keeps: Keeper = None) -> None:
        """``known`` has the answers of an earlier search. ``keeps`` turns a record into one for other inputs too."""
        self.call, self.options, self.has_logits = call, options, set[int]()  # the outputs that have shown to be logits
        recorder = InputRecorder if keeps else Recorder
        wanted = () if options.consistent else (recorder,)
        if known is None:
            self.runner, self.first = search(call, *wanted)
        else:
            self.runner = known.on(call)
            self.first = self.runner.sample(0, *wanted)
            known.learn(self.runner)
        if options.consistent:
            self.runner.batch_dims = self._batch_dims_of_masks()
            self.first = self.runner.run(recorder)
        self.first_runner, record = self.runner, self.first.recorder
        self.why_not_replayed = self.first.python_draws or self.runner.why_unrecorded or record.refusal
        self.replay: Replay | None = None
        if self.why_not_replayed:
            self._give_up_replay(self.why_not_replayed)
            return
        self.replay = keeps(record) if keeps else Replay(record.steps, record.outputs, Weights(options.samples))
        self.run_replay, device = self.replay.run, next((x.device for x in self.first.outputs), None)
        self.chunk_size = options.chunk_size or (self.replay.chunk_size(device) if device else 1)
        # A replay might have to be given up halfway, or would run a quantised layer for each sample.
        for step in self.replay.steps if self.may_be_one_batch else ():
            if step.seen or getattr(step.op, "namespace", None) == "quantized":
                what = f"its Python reads a sampled value{step.line}" if step.seen else f"it calls {step.name}"
                self._give_up_replay(what)
                break

    @cached_property
    def runner(self) -> Runner:
        runner = self.first_runner.on(self.call)
        runner.batch_dims = self.first_runner.batch_dims
        return runner

    def on(self, call: ModelCall, run_replay: Callable[[int, int], list[Tensor]] | None = None) -> "Draws":
        """The same way for another call, without watching the model."""
        other = object.__new__(Draws)
        vars(other).update(vars(self), call=call, run_replay=run_replay)
        del other.runner
        if run_replay is None:
            other._give_up_replay(self.why_not_replayed)
        return other

    def forget_record(self) -> None:
        """Lets go of the tensors in the recorder and in the call, so that `nbytes` is all that is held."""
        self.first, self.call = replace(self.first, recorder=None), replace(self.call, args=(), kwargs={})
        self.runner.call = self.call

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self.first.outputs, *self.first.tensors.clones))

    @property
    def may_be_one_batch(self) -> bool:
        return self.options.batch_dim is not None and not self.options.consistent

    def _give_up_replay(self, reason: str) -> None:
        self.why_not_replayed, self.chunk_size = reason, 1
        if self.may_be_one_batch:
            self.chunk_size = self.options.chunk_size or samples_a_batch(self.call)
            self.call.cloned_tensors = self.first_runner.call.cloned_tensors = (
                self.first.tensors.level_for_unseen_writes
            )

    def is_random(self) -> bool:
        """False if the output cannot differ between samples."""
        if self.replay is None:
            return self.first.python_draws is not None or any(v.is_on or v.rate is None for v in self.first.visits)
        return self.replay.is_random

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
            chunk = self._chunk(done, samples.stop - done)
            done += chunk.count_
            yield chunk
            del chunk

    def _chunk(self, first: int, most: int) -> Chunk:
        if not self.why_not_replayed:
            try:
                return Chunk(self.run_replay(first, count := min(self.chunk_size, most)), count, self.first)
            except Diverged as reason:  # earlier chunks still stand
                self._give_up_replay(str(reason))
        if self.may_be_one_batch:
            count = min(self.chunk_size, most)
            outputs, source = run_as_batch(self.runner, self.options.batch_dim or 0, first, count)
        else:
            source, count = self.runner.sample(first), 1
            outputs = [x.unsqueeze(0) for x in source.outputs]
        self.first_runner.learn(self.runner)
        return Chunk(outputs, count, source)

    def examples(self) -> int | None:
        return examples_in(self.call, self.options.batch_dim or 0)

    def on_inputs(self, args: tuple, kwargs: dict[str, Any]) -> Runner:
        return replace(self.runner, call=replace(self.call, args=args, kwargs=kwargs))

    def own_draws(self) -> dict[tuple, torch.Size]:
        """The shape of each draw that the model's own code makes."""
        places = ((visit.site, visit.call_index, 0) for visit in self.first.visits if visit.rate is None)
        return {place: self.first.mask_shapes[place] for place in places if place in self.first.mask_shapes}

    def on_one_example(self, purpose: str) -> Pass:
        """A pass on the first example alone, whose shapes show where the batch lies in each tensor."""
        inputs, dim, size = (self.call.args, self.call.kwargs), self.options.batch_dim or 0, (self.examples(),)
        args, kwargs = map_inputs(inputs, lambda x: x.narrow(dim, 0, 1) if x.shape[dim : dim + 1] == size else x)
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
