import math
import subprocess
import sys

import pytest
import torch

from dropout_ext.uncertainty import calibration_metrics, detection_metrics


def test_calibration_worked_values():
    probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7]], requires_grad=True)
    metrics = calibration_metrics(probabilities, torch.tensor([0, 1, 1]))
    assert metrics._asdict() == pytest.approx(
        {
            "accuracy": 2 / 3,
            "ece": 2 / 3 * 0.4 + 1 / 3 * 0.3,
            "nll": -math.log(0.9 * 0.1 * 0.7) / 3,
            "brier": (0.02 + 1.62 + 0.18) / 3,
        }
    )


def test_open_world_probabilities_are_not_renormalised():
    metrics = calibration_metrics(torch.tensor([[0.5, 0.0]]), torch.tensor([0]))
    assert metrics == pytest.approx((1, 0.5, math.log(2), 0.25))


def test_the_last_bin_is_closed():
    # In one bin the two errors partly cancel; in two, the ECE would be 0.525.
    metrics = calibration_metrics(torch.tensor([[1.0, 0.0], [0.95, 0.05]]), torch.tensor([1, 0]))
    assert metrics.ece == pytest.approx(0.475)


def test_bins_set_what_cancels():
    probabilities, target = torch.tensor([[0.9, 0.1], [0.6, 0.4]]), torch.tensor([1, 0])
    assert calibration_metrics(probabilities, target).ece == pytest.approx(0.65)
    assert calibration_metrics(probabilities, target, bins=2).ece == pytest.approx(0.25)


def test_accepts_a_half_precision_softmax():
    probabilities, target = (3 * torch.randn(2000, 10)).softmax(1), torch.randint(10, (2000,))
    expected = calibration_metrics(probabilities, target)
    assert calibration_metrics(probabilities.bfloat16(), target) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("row", "label", "message"),
    [
        ([2.0, -1.5], 0, "lowest is -1.5 .* apply softmax"),
        ([0.9, 0.9], 0, "largest sum 1.8"),
        ([math.nan, 0.5], 0, "lowest is nan"),
        ([0.5, 0.5], 2, "from 2 to 2 but there are 2 classes"),
    ],
)
def test_bad_predictions(row, label, message):
    with pytest.raises(ValueError, match=message):
        calibration_metrics(torch.tensor([row]), torch.tensor([label]))


def test_detection_worked_values():
    # From the top: in, in, out, in, out.
    metrics = detection_metrics(torch.tensor([50.0, 40.0, -20.0]), torch.tensor([30.0, -100.0]))
    assert metrics._asdict() == pytest.approx(
        {
            "auroc": 5 / 6,
            "aupr_in": (1 + 1 + 3 / 4) / 3,
            "aupr_out": (1 + 2 / 3) / 2,
            "fpr_at_95_tpr": 1 / 2,
            "detection_error": 1 / 6,
        }
    )


def test_fpr_is_read_where_exactly_95_percent_are_accepted():
    scores = torch.arange(100.0)
    assert detection_metrics(scores, scores).fpr_at_95_tpr == pytest.approx(0.95)


def test_a_constant_score_detects_nothing():
    assert detection_metrics(torch.ones(3), torch.ones(1)) == pytest.approx((0.5, 0.75, 0.25, 1, 0.5))


@pytest.mark.parametrize(
    ("outliers", "message"),
    [([], r"got shape \(0,\)"), ([[0.5, 0.5]], r"got shape \(1, 2\)"), ([0.5, math.nan], "1 NaN")],
)
def test_bad_scores(outliers, message):
    with pytest.raises(ValueError, match=f"outlier_scores .*{message}"):
        detection_metrics(torch.ones(3), torch.tensor(outliers))


def test_importing_needs_no_extra():
    code = "import sys, dropout_ext.uncertainty; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "sklearn", "torchmetrics"} & set(loaded)
