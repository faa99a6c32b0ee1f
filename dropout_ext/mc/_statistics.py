"""Reduces samples to a `Prediction`, chunk by chunk."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import sum_dtype
from .._core.layout import allocator
from .._ops.softmax_moments import SOFTMAX_MOMENTS, SOFTMAX_SUMMARY, add_deviations, mean_and_std, squared_deviations
from ._prediction import Prediction
from ._ranks import ALONE, Ranks

TASKS = ("classification", "segmentation", "multilabel", "regression")

# With fewer classes than this, vectors are better filled with examples.
_FEW_CLASSES = 32
# How far 16-bit rounding and a bicubic resize may take probabilities from a sum of 1, and from [0, 1].
_SUM_TOLERANCE, _OVERSHOOT = 0.02, 0.25
# Even around a lone bright pixel, that resize leaves a sum of at least this share of the absolute sum.
_LEAST_POSITIVE = 0.6


class Head(NamedTuple):
    """How to read one output of a model."""

    task: str
    class_dim: int | None = None
    probabilities: bool | None = None  # None means logits, unless the values look like probabilities

    def class_dim_in(self, shape: Sequence[int]) -> int | None:
        """Where an output of this shape has its classes. None for a task without a softmax."""
        if self.task not in TASKS[:2]:
            return None
        if self.class_dim is None and self.task == "classification" and len(shape) > 2:
            raise ValueError(
                f"the output has shape {tuple(shape)}, so it is not clear where the classes are: pass class_dim "
                "(-1 for tokens), or task='segmentation' for dimension 1"
            )
        dim = (1 if self.task == "segmentation" else -1) if self.class_dim is None else self.class_dim
        if not -len(shape) <= dim < len(shape):
            raise IndexError(f"class_dim {dim} is out of range for an output of shape {tuple(shape)}")
        if not 2 <= shape[dim] < 2**31:
            raise ValueError(
                f"the output has shape {tuple(shape)}, but dimension {dim} has to hold from 2 to 2**31 - 1 classes: "
                "for one logit use task='multilabel', or task='regression'"
            )
        return dim % len(shape)


class ValueCheck:
    """Logits that get a second softmax, and probabilities that are renormalised, give plausible but wrong numbers."""

    def __init__(self, head: Head, shape: torch.Size, from_linear_layer: bool) -> None:
        self._head, self._from_linear_layer = head, from_linear_layer
        self._dim = head.class_dim_in(shape)
        self._suspect = head.task != "regression" and head.probabilities is None and prod(shape) > 0

    def add(self, chunk: Tensor) -> None:
        if not (self._suspect or (self._head.probabilities and chunk.numel())):
            return
        # One sample clears most logits, and costs little.
        for values in (chunk[:1], chunk) if self._suspect else (chunk,):
            finite = values.nan_to_num(0.5).to(sum_dtype(values.dtype))
            (low, high), surplus = finite.aminmax(), finite.sum() - _LEAST_POSITIVE * finite.abs().sum()
            sums = None if self._dim is None else values.sum(self._dim + 1, dtype=sum_dtype(values.dtype))
            off = low.new_ones(()) if sums is None else (sums - 1).nan_to_num(0).abs().amax()
            low, high, off, surplus = torch.stack([low, high, off, surplus]).tolist()
            is_near = low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT and surplus >= 0
            if self._suspect and not (is_near and (off <= _SUM_TOLERANCE or not self._from_linear_layer)):
                self._suspect = False
                return
        if self._head.probabilities and (low < 0 or high > 1.001):
            raise ValueError(f"probabilities=True, but the output is outside [0, 1]: {low:.4g} to {high:.4g}")
        if self._head.probabilities and sums is not None and off > _SUM_TOLERANCE:
            raise ValueError(
                f"probabilities=True, but the classes' sum is up to {off:.3g} away from 1. For independent labels, "
                "such as a sigmoid's, use task='multilabel'"
            )

    def finish(self, ranks: Ranks) -> None:
        if all(ranks.gathered(self._suspect)):
            raise ValueError(
                "every sample of the output looks like probabilities. If it is, pass probabilities=True, and "
                "task='multilabel' for a sigmoid. If it is logits after all, pass probabilities=False"
            )


def _quantiles_of(samples: Tensor, levels: Sequence[float]) -> Tensor:
    """As ``torch.quantile`` along dimension 0, which refuses more than 16 million elements."""
    ordered, results = samples.sort(0).values, []
    for level in levels:
        below = min(int(level * (len(samples) - 1)), len(samples) - 2)
        results.append(torch.lerp(ordered[below], ordered[below + 1], level * (len(samples) - 1) - below))
    return torch.stack(results).masked_fill(ordered[-1].isnan(), torch.nan)


def with_samples(
    result: Prediction, samples: Tensor, head: Head, levels: Sequence[float] | None, keep: bool
) -> Prediction:
    """Adds the statistics that need all samples at once: the quantiles, and with ``keep`` the samples themselves."""
    values = samples.to(sum_dtype(samples.dtype))
    if head.task != "regression" and not head.probabilities:
        dim = head.class_dim_in(samples.shape[1:])
        values = values.sigmoid() if dim is None else values.softmax(dim + 1)
    quantiles = _quantiles_of(values, levels) if levels else None
    return replace(result, samples=values if keep else result.samples, quantiles=quantiles)


class _Shapes(NamedTuple):
    sizes: tuple[int, ...]  # of one sample, as (outer, classes, inner)
    scores: tuple[int, ...]
    is_transposed: bool  # whether the sums swap outer and inner
    totals: list[tuple[tuple[int, ...], torch.dtype]]  # those of a `SoftmaxSums`, or for regression its first three


def _shapes_for(head: Head, shape: tuple[int, ...], dtype: torch.dtype, may_transpose: bool = True) -> _Shapes:
    sizes, scores = (1, 2 if head.task == "multilabel" else 1, prod(shape)), shape
    if (dim := head.class_dim_in(shape)) is not None:
        sizes, scores = (prod(shape[:dim]), shape[dim], prod(shape[dim + 1 :])), (*shape[:dim], *shape[dim + 1 :])
    is_transposed = may_transpose and dim == len(shape) - 1 and sizes[1] < _FEW_CLASSES and sizes[0] > 1
    own, wide = sizes[:: -1 if is_transposed else 1], torch.float64
    totals = [(own, dtype), (own, wide), (own, wide), (own[::2], wide), (own, torch.int32)]
    return _Shapes(sizes, scores, is_transposed, totals[: 3 if head.task == "regression" else 5])


@lru_cache(maxsize=256)
def _plan_for(head: Head, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> tuple[_Shapes, list]:
    shapes, like = _shapes_for(head, shape, dtype), torch.empty(0, device=device)
    return shapes, [allocator(like, *total) for total in shapes.totals]


class Statistics:
    """Sums deviations from the first sample in float64, so that neither a large mean nor a long run loses digits."""

    def __init__(self, head: Head, like: Tensor, differentiable: bool = False) -> None:
        """``like`` is a chunk. The kernels have no gradient, so ``differentiable`` uses PyTorch's operators."""
        self._task, self._probabilities, self._differentiable = head.task, head.probabilities, differentiable
        self._shape, self._dtype, self.count = tuple(like.shape)[1:], sum_dtype(like.dtype), 0
        if differentiable or type(like) is not Tensor:
            self._shapes = _shapes_for(head, self._shape, self._dtype, may_transpose=False)
            self._totals = [like.new_empty(size, dtype=dtype) for size, dtype in self._shapes.totals]
        else:
            self._shapes, empties = _plan_for(head, self._shape, self._dtype, like.device)
            self._totals = [empty() for empty in empties]

    def add(self, chunk: Tensor) -> None:
        """Takes samples along dimension 0."""
        count, *shape = chunk.shape
        if tuple(shape) != self._shape:
            raise RuntimeError(
                f"the output's shape differs between samples, {self._shape} and {tuple(shape)}, so it has no "
                "statistics: use sample()"
            )
        values, first = chunk if chunk.dtype == self._dtype else chunk.to(self._dtype), self.count == 0
        if self._task == "multilabel":
            values = torch.stack([1 - values if self._probabilities else torch.zeros_like(values), values], 1)
        if self._probabilities:  # the gradient of a logarithm is infinite at 0
            values = values.clamp_min(torch.finfo(self._dtype).tiny if self._differentiable else 0).log()
        values = values.reshape(count, *self._shapes.sizes)
        values = values.transpose(1, 3) if self._shapes.is_transposed else values
        if self._task == "regression":
            add_deviations(values, *self._totals, first)  # type: ignore[call-arg, arg-type]
        else:
            (SOFTMAX_MOMENTS.expansion if self._differentiable else SOFTMAX_MOMENTS)(values, *self._totals, first)  # type: ignore[call-arg, arg-type]
        self.count += count

    def is_within(self, tolerance: float) -> bool:
        """Whether the samples differ at all, and every standard error is below the tolerance."""
        squares = squared_deviations(self._totals[1], self._totals[2], self.count)
        return not squares.numel() or 0 < squares.max().item() < tolerance**2 * self.count * (self.count - 1)

    def _totals_of_all(self, ranks: Ranks, samples: int) -> list[Tensor]:
        """Each rank moves its sums to one origin, which is the mean of all samples."""
        origin, sums, squares, *scores = self._totals
        common = ranks.total(sums.add(origin, alpha=self.count) / samples).to(self._dtype)
        shift = origin.double() - common
        squares = squares + shift * (2 * sums + self.count * shift)
        return [common, *map(ranks.total, (sums + self.count * shift, squares, *scores))]

    def result(self, samples: int, ranks: Ranks = ALONE) -> Prediction:
        """The ranks have drawn ``samples`` between them."""
        totals: Any = self._totals_of_all(ranks, samples) if ranks.size > 1 else self._totals
        if self._task == "regression":
            mean, std = (x.to(self._dtype).reshape(self._shape) for x in mean_and_std(*totals, samples))  # type: ignore[call-arg]
            return Prediction(samples, mean, std)
        summary = SOFTMAX_SUMMARY.expansion if self._differentiable else SOFTMAX_SUMMARY
        _, score_shape, is_transposed, _ = self._shapes
        if self._task != "multilabel":
            return Prediction(samples, *summary(*totals, samples, is_transposed, self._shape, score_shape))
        mean, std, scores = summary(*totals, samples, False, (2, *self._shape), score_shape)
        return Prediction(samples, mean[1].clone(), std[1].clone(), scores)
