"""The summary of a model's samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.torch_private import register_container


def _each(function: Callable[..., Tensor], value: Any, *others: Any) -> Any:
    """Applies the function to a tensor, or to each of a list of them."""
    return function(value, *others) if isinstance(value, Tensor) else [function(x, *others) for x in value]


@dataclass(frozen=True, eq=False)
class Prediction:
    """Statistics over the samples: of probabilities, or for regression of the output itself.

    Entropies are in nats. They and the variation ratio have the output's shape without the class dimension, or
    for a multi-label task one entry a label. If a loader's outputs differ in shape, each statistic is a list with one
    tensor for each example.
    """

    samples: Any  # how many were drawn; with keep_samples=True, the samples themselves along dimension 0
    mean: Tensor
    std: Tensor  # with divisor samples - 1
    # Entropy, expected entropy, mutual information and variation ratio, in a tuple or along dimension 0.
    _scores: Any = ()
    quantiles: Tensor | None = None  # along dimension 0, if they were asked for
    _standard_error: Tensor | None = None  # where a tolerance has stopped batches at different counts

    @property
    def samples_used(self) -> int:
        """How many samples were drawn. For a loader with a tolerance, it is the most that any batch took."""
        kept = self.samples
        return kept if isinstance(kept, int) else len(kept if isinstance(kept, Tensor) else kept[0])

    @property
    def standard_error(self) -> Tensor:
        """Of `mean`: how far it may be from its value for unlimited samples."""
        return (
            _each(torch.div, self.std, self.samples_used**0.5) if self._standard_error is None else self._standard_error
        )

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
        return _each(lambda std: (std.square() + noise_variance).sqrt(), self.std)

    def to(self, device: torch.device | str) -> "Prediction":
        return combined([self], lambda parts, _: _each(lambda x: x.to(device), parts[0]))

    def _score(self, index: int) -> Tensor:
        if not len(self._scores):
            raise AttributeError("a regression has no entropies or votes: it has mean, std and standard_error")
        return self._scores[index]


def combined(predictions: Sequence[Prediction], combine: Callable[[list, str], Any]) -> Prediction:
    """Combines each statistic over the predictions.

    ``combine`` is also told what the parts are shaped like: ``"output"``, ``"score"``, or a ``"stack"`` of outputs.
    """
    first, counts = predictions[0], {part.samples_used for part in predictions}

    def over(get: Callable[[Prediction], Any], shape: str) -> Any:
        return None if get(first) is None else combine([get(part) for part in predictions], shape)

    is_uneven = len(counts) > 1 or first._standard_error is not None
    return Prediction(
        max(counts) if isinstance(first.samples, int) else over(lambda part: part.samples, "stack"),
        over(lambda part: part.mean, "output"),
        over(lambda part: part.std, "output"),
        tuple(over(lambda part, i=i: part._scores[i], "score") for i in range(len(first._scores))),  # type: ignore[misc]
        over(lambda part: part.quantiles, "stack"),
        over(lambda part: part.standard_error, "output") if is_uneven else None,
    )


def _flatten(x: Prediction) -> tuple[list[Tensor], Any]:
    optional = [x.quantiles, x._standard_error, None if isinstance(x.samples, int) else x.samples]
    tensors = [x.mean, x.std, *x._scores, *(part for part in optional if part is not None)]
    return tensors, [x.samples_used, len(x._scores), *(part is not None for part in optional)]


def _unflatten(tensors: Any, context: Any) -> Prediction:
    (samples, scores, *has), (mean, std, *rest) = context, tensors
    others = iter(rest[scores:])
    quantiles, standard_error, kept = (next(others) if is_there else None for is_there in has)
    return Prediction(samples if kept is None else kept, mean, std, tuple(rest[:scores]), quantiles, standard_error)


# So that `torch.load` takes a saved one, and an exported module can return one.
torch.serialization.add_safe_globals([Prediction])
register_container(Prediction, _flatten, _unflatten, "dropout_ext.Prediction")
