"""Reduces samples to a `Prediction`, chunk by chunk."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._prediction import Prediction

TASKS = ("classification", "segmentation", "multilabel", "regression")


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
    if shape[class_dim] < 2:
        raise ValueError(
            f"the output has shape {tuple(shape)}, with {shape[class_dim]} class in dimension {class_dim}: "
            "use task='multilabel' for one logit, or task='regression'"
        )
    return class_dim % len(shape)


class Moments:
    """Sums deviations from the first sample in float64, so that neither a large mean nor a long run loses digits."""

    def __init__(self, task: str, class_dim: int | None, probabilities: bool, like: Tensor) -> None:
        self._task, self._probabilities = task, probabilities
        self._dim = class_dim_of(task, class_dim, like.shape) if task in TASKS[:2] else 0
        self._dtype = torch.promote_types(like.dtype, torch.float32)
        self._count = 0

    def add(self, chunk: Tensor) -> None:
        """Takes samples along dimension 0."""
        values = chunk.to(self._dtype)
        if self._task == "multilabel":
            values = torch.stack([1 - values if self._probabilities else torch.zeros_like(values), values], 1)
        elif self._task != "regression":
            values = values.movedim(self._dim + 1, 1).contiguous()
        if self._task != "regression" and not self._probabilities:
            values = values.softmax(1)
        if not self._count:
            self._origin = values[0].clone()
            self._sum, self._squares, self._votes = values.new_zeros((3, *values.shape[1:]), dtype=torch.float64)
            self._entropy = self._sum.new_zeros(values.shape[2:])
        if self._task != "regression":
            self._entropy += torch.special.entr(values).sum((0, 1))
            winners = values.max(1).indices
            self._votes.scatter_add_(0, winners, self._votes.new_ones(()).expand_as(winners))
        deviations = values - self._origin
        self._sum += deviations.sum(0)
        self._squares += deviations.square_().sum(0)
        self._count += len(chunk)

    def result(self, samples: int, total: Callable[[Tensor], Tensor]) -> Prediction:
        """``total`` sums a tensor over the processes, which together have drawn ``samples``."""
        offset = self._sum / self._count
        own_mean, squares = self._origin + offset, self._squares - self._sum * offset
        mean = total(own_mean * self._count) / samples
        squares = total(squares + self._count * (own_mean - mean).square())
        std = (squares.clamp_min(0) / (samples - 1)).sqrt()
        if self._task == "regression":
            return Prediction(samples, mean.to(self._dtype), std.to(self._dtype))

        entropy, expected = torch.special.entr(mean).sum(0), total(self._entropy) / samples
        ratio = (1 - total(self._votes).amax(0) / samples).where(~entropy.isnan(), torch.nan)
        scores = entropy, expected, (entropy - expected).clamp_min(0), ratio
        mean, std = (x[1] if self._task == "multilabel" else x.movedim(0, self._dim).contiguous() for x in (mean, std))
        return Prediction(samples, mean.to(self._dtype), std.to(self._dtype), tuple(x.to(self._dtype) for x in scores))
