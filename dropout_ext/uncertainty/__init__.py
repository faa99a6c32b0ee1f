"""Single-pass uncertainty for classifiers, and metrics and plots that take any method's scores."""

from ._confidence import ConfidenceHead, ConfidenceLoss, preprocess_input
from ._metrics import CalibrationMetrics, DetectionMetrics, calibration_metrics, detection_metrics
from ._open_world_head import OpenWorldHead, OpenWorldScores, open_world_scores
from ._open_world_loss import OpenWorldLoss
from ._plots import reliability_diagram, score_histogram
from ._sgld import sample_latents
from ._temperature import fit_temperature
from ._threshold import confidence_threshold

__all__ = [
    "CalibrationMetrics",
    "ConfidenceHead",
    "ConfidenceLoss",
    "DetectionMetrics",
    "OpenWorldHead",
    "OpenWorldLoss",
    "OpenWorldScores",
    "calibration_metrics",
    "confidence_threshold",
    "detection_metrics",
    "fit_temperature",
    "open_world_scores",
    "preprocess_input",
    "reliability_diagram",
    "sample_latents",
    "score_histogram",
]
