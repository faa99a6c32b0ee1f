"""The summary of a model's samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Prediction:
    """Statistics over the samples: of probabilities, or for regression of the output itself.

    Entropies are in nats. They and the variation ratio have the output's shape without the class dimension, or
    for a multi-label task one entry a label.
    """

    samples: int
    mean: Tensor
    std: Tensor  # with divisor samples - 1
    _scores: tuple[Tensor, ...] = ()  # entropy, expected entropy, mutual information, variation ratio

    @property
    def standard_error(self) -> Tensor:
        """Of `mean`: how far it may be from its value for unlimited samples."""
        return self.std / math.sqrt(self.samples)

    @property
    def entropy(self) -> Tensor:
        """Of the mean prediction: the total uncertainty."""
        return self._score(0)

    @property
    def expected_entropy(self) -> Tensor:
        """The mean of the samples' entropies: the uncertainty that lies in the data."""
        return self._score(1)

    @property
    def mutual_information(self) -> Tensor:
        """Entropy less expected entropy (BALD): the uncertainty that lies in the model."""
        return self._score(2)

    @property
    def variation_ratio(self) -> Tensor:
        """The share of samples that do not vote for the commonest class."""
        return self._score(3)

    def predictive_std(self, noise_variance: float | Tensor) -> Tensor:
        """For regression: the deviation of a new observation, given the variance of its noise (1 / tau)."""
        if not bool((torch.as_tensor(noise_variance) >= 0).all()):
            raise ValueError(f"noise_variance cannot be negative, but got {noise_variance}")
        return (self.std.square() + noise_variance).sqrt()

    def to(self, device: torch.device | str) -> "Prediction":
        return combined([self], lambda parts: parts[0].to(device))

    def _score(self, index: int) -> Tensor:
        if not self._scores:
            raise AttributeError("a regression has no entropies or votes: it has mean, std and standard_error")
        return self._scores[index]


def combined(predictions: Sequence[Prediction], combine: Callable[[list[Tensor]], Tensor]) -> Prediction:
    """Combines each statistic over the predictions."""
    columns = zip(*((part.mean, part.std, *part._scores) for part in predictions), strict=True)
    mean, std, *scores = (combine(list(column)) for column in columns)
    return Prediction(predictions[0].samples, mean, std, tuple(scores))
