"""Calibration and outlier detection, for any method's scores. Needs the ``metrics`` extra."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._checks import as_scores, check_positive
from ._logits import pick
from ._predictions import as_probabilities
from ._threshold import best_split


class CalibrationMetrics(NamedTuple):
    """What `calibration_metrics` returns. Each value is a mean over the labels that were scored."""

    accuracy: float
    """The share of predictions whose most probable class is the label."""
    ece: float
    """Expected calibration error of the largest probability, over bins of equal width."""
    nll: float
    """Mean negative log probability of the label, in nats."""
    brier: float
    """Squared distance from the one-hot label, summed over classes."""


class DetectionMetrics(NamedTuple):
    """What `detection_metrics` returns."""

    auroc: float
    """The probability that a random inlier scores higher than a random outlier."""
    aupr_in: float
    """Average precision with inliers as the positives."""
    aupr_out: float
    """Average precision with outliers as the positives."""
    fpr_at_95_tpr: float
    """The share of outliers accepted by the strictest threshold that accepts 95% of inliers."""
    detection_error: float
    """The mean of the two error rates, at the best threshold."""


def calibration_metrics(
    probabilities: Tensor, target: Tensor, bins: int = 15, *, ignore_index: int = -100, from_logits: bool = False
) -> CalibrationMetrics:
    """Measures how well a classifier's probabilities match how often it is right. Needs the ``metrics`` extra.

    Args:
        probabilities: Shape (N, C), or (N, C, ...) for a prediction at each pixel or token. A binary model may give
            only the probability of class 1, with C = 1 or in the shape of ``target``; it is scored as two classes.
            Probabilities that sum to less than one, as those of the open-world softmax do, are not renormalised.
        target: The class indices, of shape (N,) or (N, ...).
        bins: The number of bins of equal width for the expected calibration error.
        ignore_index: Predictions with this label are left out, as in ``cross_entropy``.
        from_logits: Whether the first argument holds logits instead. A class may be masked with -inf.

    Example:
        >>> metrics = calibration_metrics(torch.tensor([[0.9, 0.1], [0.3, 0.7]]), torch.tensor([0, 1]))
        >>> metrics.accuracy, round(metrics.ece, 3)
        (1.0, 0.2)
    """
    from torchmetrics.functional.classification import binary_calibration_error

    check_positive(bins=bins)
    probabilities, target = as_probabilities(probabilities, target, ignore_index, from_logits)
    confidence, correct = top_label(probabilities, target)
    of_label = pick(probabilities, target)
    misses = probabilities.scatter_(1, target[:, None], 1 - of_label[:, None])
    return CalibrationMetrics(
        accuracy=float(correct.double().mean()),
        ece=float(binary_calibration_error(confidence, correct.long(), n_bins=bins)),
        nll=float(-of_label.log().mean()),
        brier=float(misses.square_().sum(1).mean()),
    )


def top_label(probabilities: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return each example's largest probability, and whether that class is right."""
    confidence, prediction = probabilities.max(1)
    # torchmetrics gives a confidence of exactly 1 a bin to itself; it belongs in the last one.
    return confidence.clamp(max=1 - 1e-12), prediction == target


def detection_metrics(inlier_scores: Tensor, outlier_scores: Tensor) -> DetectionMetrics:
    """Measures how well a score separates familiar inputs from outliers. Needs the ``metrics`` extra.

    A higher score has to mean a more familiar input, so negate an uncertainty such as an entropy.

    Args:
        inlier_scores: One score for each familiar input.
        outlier_scores: One score for each outlier.

    Example:
        >>> detection_metrics(torch.tensor([0.9, 0.8]), torch.tensor([0.85, 0.1])).auroc
        0.75
    """
    from sklearn.metrics import auc, average_precision_score, roc_curve

    inliers, outliers = as_scores("inlier_scores", inlier_scores), as_scores("outlier_scores", outlier_scores)
    scores = torch.cat([inliers, outliers]).numpy()
    is_inlier = (torch.arange(len(scores)) < len(inliers)).numpy()
    fpr, tpr, _ = roc_curve(is_inlier, scores, drop_intermediate=False)
    return DetectionMetrics(
        auroc=float(auc(fpr, tpr)),
        aupr_in=float(average_precision_score(is_inlier, scores)),
        aupr_out=float(average_precision_score(~is_inlier, -scores)),
        fpr_at_95_tpr=float(fpr[tpr >= 0.95][0]),
        detection_error=best_split(inliers, outliers)[1],
    )
