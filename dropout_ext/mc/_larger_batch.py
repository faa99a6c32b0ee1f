"""Runs several samples as one batch, for a model whose examples do not affect each other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._watch import ModelCall, Pass, Runner, map_inputs, tensors_among
from ._replay.replay import MOST_SAMPLES

# A batch has about this many input values, where an integer counts as the embedding that it probably selects.
_VALUES, _VALUES_AN_INTEGER = 2**22, 512


def examples_in(call: ModelCall, dim: int) -> int | None:
    """The size of the first input that has this dimension."""
    return next((x.shape[dim] for x in tensors_among((call.args, call.kwargs)) if x.dim() > dim), None)


def samples_a_batch(call: ModelCall) -> int:
    tensors = tensors_among((call.args, call.kwargs))
    values = max((x.numel() * (1 if x.is_floating_point() else _VALUES_AN_INTEGER) for x in tensors), default=1)
    return max(1, min(MOST_SAMPLES, _VALUES // max(values, 1)))


def _by_sample(leaves: Sequence[Any], dim: int, examples: int, count: int) -> list[Tensor]:
    outputs = []
    for x in leaves:
        if isinstance(x, Tensor) and x.dim() > dim and not x.shape[dim] % max(1, count * examples):
            outputs.append(x.unflatten(dim, (count, x.shape[dim] // count)).movedim(dim, 0))
        elif isinstance(x, (Tensor, int, float, list)) or type(x).__module__ == "numpy":
            what = f"tensor of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(
                f"batch_dim={dim} ran {count * examples} rows as one batch, but the output has a {what}, which does "
                "not have them along that dimension. Pick a tensor that does with output="
            )
    return outputs


def run_as_batch(runner: Runner, dim: int, first: int, count: int) -> tuple[list[Tensor], Pass]:
    """The output's tensors for that many samples, and the pass that gave them."""
    call = runner.call
    if (examples := examples_in(call, dim)) is None:
        raise ValueError(f"batch_dim={dim}, but no input is a tensor that has that dimension")

    def repeated(x: Tensor) -> Tensor:
        return torch.cat([x] * count, dim) if x.shape[dim : dim + 1] == (examples,) else x

    args, kwargs = map_inputs((call.args, call.kwargs), repeated)
    larger = runner.on(replace(call, args=args, kwargs=kwargs))
    result = larger.sample(first, watches_only_randomness=True)
    runner.learn(larger)
    return _by_sample(result.leaves, dim, examples, count), result
