"""Reduces samples to a `Prediction`, chunk by chunk."""

from math import prod

import torch
from torch import Tensor

from .._ops.softmax_moments import SOFTMAX_MOMENTS, SoftmaxSums, add_deviations
from ._prediction import Prediction
from ._ranks import Ranks

TASKS = ("classification", "segmentation", "multilabel", "regression")

# With fewer classes than this, vectors are better filled with examples.
_FEW_CLASSES = 32


def class_dim_of(task: str, class_dim: int | None, shape: torch.Size) -> int:
    if class_dim is None:
        if task == "classification" and len(shape) > 2:
            raise ValueError(
                f"the output has shape {tuple(shape)}, so it is not clear where the classes are: pass class_dim "
                "(-1 for tokens), or task='segmentation' for dimension 1"
            )
        class_dim = 1 if task == "segmentation" else -1
    if not -len(shape) <= class_dim < len(shape):
        raise IndexError(f"class_dim {class_dim} is out of range for an output of shape {tuple(shape)}")
    if not 2 <= shape[class_dim] < 2**31:
        raise ValueError(
            f"the output has shape {tuple(shape)}, but dimension {class_dim} has to hold from 2 to 2**31 - 1 classes: "
            "for one logit use task='multilabel', or task='regression'"
        )
    return class_dim % len(shape)


class Moments:
    """Sums deviations from the first sample in float64, so that neither a large mean nor a long run loses digits."""

    def __init__(self, task: str, class_dim: int | None, probabilities: bool, like: Tensor) -> None:
        self._task, self._probabilities, self._count = task, probabilities, 0
        self._shape, self._dtype = like.shape, torch.promote_types(like.dtype, torch.float32)
        self._score_shape: tuple[int, ...] = like.shape
        # One sample as (outer, classes, inner).
        self._sizes = outer, classes, inner = 1, 2 if task == "multilabel" else 1, like.numel()
        if task in TASKS[:2]:
            dim = class_dim_of(task, class_dim, like.shape)
            self._score_shape = (*like.shape[:dim], *like.shape[dim + 1 :])
            self._sizes = outer, classes, inner = prod(like.shape[:dim]), like.shape[dim], prod(like.shape[dim + 1 :])
        self._transposed = inner == 1 and classes < _FEW_CLASSES
        if self._transposed:
            outer, inner = inner, outer

        def zeros(dtype: torch.dtype, classes: int = classes) -> Tensor:
            return like.new_zeros((outer, classes, inner), dtype=dtype)

        wide, scored = torch.float64, task != "regression"
        scores = zeros(wide, int(scored)).squeeze(1), zeros(torch.int32, classes * scored)
        self._totals = SoftmaxSums(zeros(self._dtype), zeros(wide), zeros(wide), *scores)

    def add(self, chunk: Tensor) -> None:
        """Takes samples along dimension 0."""
        values, count, first = chunk.to(self._dtype), chunk.shape[0], self._count == 0
        if self._task == "multilabel":
            values = torch.stack([1 - values if self._probabilities else torch.zeros_like(values), values], 1)
        if self._probabilities:
            values = values.clamp_min(0).log_()
        values = values.reshape(count, *self._sizes)
        if self._transposed:
            values = values.transpose(1, 3)
        if self._task == "regression":
            add_deviations(values, *self._totals[:3], first)
        elif values.numel():
            SOFTMAX_MOMENTS(values, *self._totals, first)
        self._count += count

    def result(self, samples: int, ranks: Ranks) -> Prediction:
        """The ranks have drawn ``samples`` between them."""
        origin, sums, squares, entropies, votes = self._totals
        mean, squares = origin.add(sums, alpha=1 / self._count), squares.addcmul_(sums, sums, value=-1 / self._count)
        if ranks.size > 1:
            own_mean, mean = mean, ranks.total(mean * (self._count / samples))
            squares = ranks.total(squares + self._count * (own_mean - mean).square())
        moments = self._as_output(mean), self._as_output(squares.clamp_min_(0).div_(samples - 1).sqrt_())
        if self._task == "regression":
            return Prediction(samples, *moments)

        entropy, expected = torch.special.entr(mean).sum(1), ranks.total(entropies).div_(samples)
        dissent = (samples - ranks.total(votes).amax(1)).double().div_(samples).masked_fill_(entropy.isnan(), torch.nan)
        scores = torch.stack([entropy, expected, (entropy - expected).clamp_min_(0), dissent]).to(self._dtype)
        return Prediction(samples, *moments, scores.view(4, *self._score_shape).unbind())

    def _as_output(self, x: Tensor) -> Tensor:
        x = x.transpose(0, 2) if self._transposed else x
        x = x[:, 1] if self._task == "multilabel" else x
        return x.to(self._dtype, memory_format=torch.contiguous_format).reshape(self._shape)
