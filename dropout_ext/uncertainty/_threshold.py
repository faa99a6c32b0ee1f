"""The threshold that best separates two sets of scores."""

import torch
from torch import Tensor

from ._checks import as_scores


def best_split(high: Tensor, low: Tensor) -> tuple[float, float]:
    """Return the d that minimises ``P(high <= d) / 2 + P(low > d) / 2``, and that minimum."""
    # The error only falls where d passes a low score, so one of those is the best.
    candidates = low.sort().values
    rejected = torch.searchsorted(high.sort().values, candidates, right=True).double() / len(high)
    accepted = 1 - torch.searchsorted(candidates, candidates, right=True).double() / len(low)
    error, index = ((rejected + accepted) / 2).min(0)
    return float(candidates[index]), float(error)


def confidence_threshold(confidence: Tensor, correct: Tensor) -> float:
    """Chooses a threshold for outliers without any outlier data. Reject an input if ``confidence <= threshold``.

    Misclassified held-out examples stand in for outliers: the threshold is the one that best separates them from
    the examples that were classified correctly. There has to be at least one of each.

    Args:
        confidence: One score for each held-out example.
        correct: ``prediction == target`` for the same examples.

    Example:
        >>> confidence_threshold(torch.tensor([0.25, 0.5, 0.75]), torch.tensor([False, False, True]))
        0.5
    """
    confidence = as_scores("confidence", confidence)
    if correct.dtype != torch.bool:
        raise TypeError(f"correct must be a boolean tensor such as prediction == target, got {correct.dtype}")
    if correct.shape != confidence.shape:
        raise ValueError(f"correct has shape {tuple(correct.shape)} but confidence has {tuple(confidence.shape)}")
    correct = correct.cpu()
    if correct.all():
        raise ValueError(
            f"none of the {len(correct)} examples is misclassified, so nothing stands in for outliers; "
            "use more or harder held-out data"
        )
    if not correct.any():
        raise ValueError(f"all {len(correct)} examples are misclassified, so there are none to accept")
    return best_split(confidence[correct], confidence[~correct])[0]
