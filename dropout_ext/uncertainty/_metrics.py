"""Calibration and outlier detection, for any method's scores. Needs the ``metrics`` extra."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._checks import as_predictions, as_scores, check_positive
from ._logits import pick
from ._threshold import best_split


class CalibrationMetrics(NamedTuple):
    accuracy: float
    ece: float
    """Expected calibration error of the largest probability, over bins of equal width."""
    nll: float
    """Mean negative log probability of the label, in nats."""
    brier: float
    """Squared distance from the one-hot label, summed over classes."""


class DetectionMetrics(NamedTuple):
    auroc: float
    aupr_in: float
    """Average precision with inliers as the positives."""
    aupr_out: float
    """Average precision with outliers as the positives."""
    fpr_at_95_tpr: float
    """The share of outliers accepted by the strictest threshold that accepts 95% of inliers."""
    detection_error: float
    """The mean of the two error rates, at the best threshold."""


def calibration_metrics(probabilities: Tensor, target: Tensor, bins: int = 15) -> CalibrationMetrics:
    """Score class probabilities of shape (examples, classes).

    Rows may sum to less than one, as those of the open-world softmax do; they are not renormalised.
    """
    from sklearn.metrics import mean_squared_error
    from torchmetrics.functional.classification import binary_calibration_error

    check_positive(bins=bins)
    probabilities, target = as_predictions(probabilities, target)
    confidence, correct = top_label(probabilities, target)
    one_hot = torch.nn.functional.one_hot(target, probabilities.shape[1])
    return CalibrationMetrics(
        accuracy=float(correct.double().mean()),
        ece=float(binary_calibration_error(confidence, correct.long(), n_bins=bins)),
        nll=float(-pick(probabilities, target).log().mean()),
        brier=float(mean_squared_error(one_hot, probabilities, multioutput="raw_values").sum()),
    )


def top_label(probabilities: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return each example's largest probability, and whether that class is right."""
    confidence, prediction = probabilities.max(1)
    # torchmetrics gives a confidence of exactly 1 a bin to itself; it belongs in the last one.
    return confidence.clamp(max=1 - 1e-12), prediction == target


def detection_metrics(inlier_scores: Tensor, outlier_scores: Tensor) -> DetectionMetrics:
    """Score how well a confidence separates inliers from outliers.

    Higher must mean more familiar, so negate an uncertainty such as entropy.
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
