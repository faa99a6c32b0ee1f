"""Reduces samples to a `Prediction`, chunk by chunk."""

from collections.abc import Sequence
from dataclasses import replace
from math import log, prod
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import sum_dtype
from .._ops.softmax_moments import SOFTMAX_MOMENTS, SoftmaxSums, add_deviations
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

    def class_dim_in(self, shape: torch.Size) -> int | None:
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


class Statistics:
    """Sums deviations from the first sample in float64, so that neither a large mean nor a long run loses digits."""

    def __init__(self, head: Head, like: Tensor, differentiable: bool = False) -> None:
        """``like`` is one sample. The kernel has no gradient, so ``differentiable`` uses PyTorch's operators."""
        self._differentiable, self._tiny = differentiable, torch.finfo(sum_dtype(like.dtype)).tiny
        self._task, self._probabilities, self.count = head.task, head.probabilities, 0
        self._shape, self._dtype = like.shape, sum_dtype(like.dtype)
        self._score_shape: tuple[int, ...] = like.shape
        # One sample as (outer, classes, inner).
        self._sizes = outer, classes, inner = 1, 2 if head.task == "multilabel" else 1, like.numel()
        if (dim := head.class_dim_in(like.shape)) is not None:
            self._score_shape = (*like.shape[:dim], *like.shape[dim + 1 :])
            self._sizes = outer, classes, inner = prod(like.shape[:dim]), like.shape[dim], prod(like.shape[dim + 1 :])
        self._transposed = inner == 1 and classes < _FEW_CLASSES
        if self._transposed:
            outer, inner = inner, outer

        def zeros(dtype: torch.dtype, classes: int = classes) -> Tensor:
            return like.new_zeros((outer, classes, inner), dtype=dtype)

        wide, scored = torch.float64, head.task != "regression"
        scores = zeros(wide, int(scored)).squeeze(1), zeros(torch.int32, classes * scored)
        self._totals = SoftmaxSums(zeros(self._dtype), zeros(wide), zeros(wide), *scores)

    def add(self, chunk: Tensor) -> None:
        """Takes samples along dimension 0."""
        if chunk.shape[1:] != self._shape:
            raise RuntimeError(
                f"the output's shape differs between samples, {tuple(self._shape)} and {tuple(chunk.shape[1:])}, so it "
                "has no statistics: use sample()"
            )
        values, count, first = chunk.to(self._dtype), chunk.shape[0], self.count == 0
        if self._task == "multilabel":
            values = torch.stack([1 - values if self._probabilities else torch.zeros_like(values), values], 1)
        if self._probabilities:
            values = values.clamp_min(self._tiny if self._differentiable else 0).log()
        values = values.reshape(count, *self._sizes)
        if self._transposed:
            values = values.transpose(1, 3)
        if self._task == "regression":
            add_deviations(values, *self._totals[:3], first)
        elif self._differentiable:  # the gradient of an entropy is infinite at a probability of 0
            SOFTMAX_MOMENTS.expansion(values.log_softmax(2).clamp_min(log(self._tiny)), *self._totals, first)
        else:
            SOFTMAX_MOMENTS(values, *self._totals, first)
        self.count += count

    def _squared_deviations(self) -> Tensor:
        return self._totals.squares.addcmul(self._totals.sums, self._totals.sums, value=-1 / self.count)

    def is_within(self, tolerance: float) -> bool:
        """Whether the samples differ at all, and every standard error is below the tolerance."""
        squares = self._squared_deviations()
        return not squares.numel() or 0 < squares.max().item() < tolerance**2 * self.count * (self.count - 1)

    def result(self, samples: int, ranks: Ranks = ALONE) -> Prediction:
        """The ranks have drawn ``samples`` between them."""
        origin, sums, _, entropies, votes = self._totals
        mean, squares = origin.add(sums, alpha=1 / self.count), self._squared_deviations()
        if ranks.size > 1:
            own_mean, mean = mean, ranks.total(mean * (self.count / samples))
            squares = ranks.total(squares + self.count * (own_mean - mean).square())
        if self._differentiable:  # the gradient of a root is infinite at 0
            std = torch.where(squares <= 0, 0, (squares / (samples - 1)).clamp_min(self._tiny).sqrt())
        else:
            std = squares.clamp_min_(0).div_(samples - 1).sqrt_()
        moments = self._as_output(mean), self._as_output(std)
        if self._task == "regression":
            return Prediction(samples, *moments)

        entropy, expected = torch.special.entr(mean).sum(1), ranks.total(entropies) / samples
        dissent = ((samples - ranks.total(votes).amax(1)).double() / samples).masked_fill(entropy.isnan(), torch.nan)
        scores = torch.stack([entropy, expected, (entropy - expected).clamp_min(0), dissent]).to(self._dtype)
        return Prediction(samples, *moments, scores.view(4, *self._score_shape).unbind())

    def _as_output(self, x: Tensor) -> Tensor:
        x = x.transpose(0, 2) if self._transposed else x
        x = x[:, 1] if self._task == "multilabel" else x
        return x.to(self._dtype, memory_format=torch.contiguous_format).reshape(self._shape)
