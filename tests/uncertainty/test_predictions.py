"""The shapes and masks of predictions that the metrics, the temperature and the diagram all take."""

import math

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from dropout_ext.uncertainty import calibration_metrics, fit_temperature, reliability_diagram


def everything(logits, probabilities, target, **options):
    ax = reliability_diagram(probabilities, target, ax=Figure().subplots(), **options)
    return [
        *calibration_metrics(probabilities, target, **options),
        *calibration_metrics(logits, target, from_logits=True, **options),
        fit_temperature(logits, target, **options),
        *ax.lines[-1].get_xydata().flatten(),
    ]


def classified(count, classes):
    logits = 4 * torch.randn(count, classes, dtype=torch.float64)
    return logits, (logits / 2).softmax(1).multinomial(1)[:, 0]


def test_one_column_is_the_probability_of_class_one():
    metrics = calibration_metrics(torch.full((4, 1), 0.1), torch.zeros(4, dtype=torch.long))
    assert metrics == pytest.approx((1, 0.1, -math.log(0.9), 0.02))


@pytest.mark.parametrize(
    ("shape", "target_shape", "dtype"),
    [
        ((120,), (120,), torch.int64),
        ((120,), (120, 1), torch.bool),
        ((120, 1), (120,), torch.int32),
        ((120, 1), (120, 1), torch.float32),
        ((4, 1, 5, 6), (4, 5, 6), torch.uint8),
        ((4, 1, 5, 6), (4, 1, 5, 6), torch.float32),
        ((4, 5, 6), (4, 5, 6), torch.bool),
        ((4, 5, 6), (4, 1, 5, 6), torch.int64),
    ],
    ids=str,
)
def test_binary_predictions_are_two_classes(shape, target_shape, dtype):
    logits, target = classified(120, 2)
    one = (logits[:, 1] - logits[:, 0]).view(shape)
    wanted = everything(logits, logits.softmax(1), target)
    assert everything(one, one.sigmoid(), target.view(target_shape).to(dtype)) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("target_shape", [(4, 5, 6), (4, 1, 5, 6)], ids=str)
@pytest.mark.parametrize("options", [{}, {"ignore_index": 255}, {"ignore_index": 0}], ids=str)
def test_pixels_with_an_ignored_label(target_shape, options):
    (logits, target), ignored = classified(120, 5), options.get("ignore_index", -100)
    target[::3], logits[::3] = ignored, math.nan
    counted, maps = target != ignored, logits.view(4, 5, 6, 5).movedim(-1, 1)
    wanted = everything(logits[counted], logits[counted].softmax(1), target[counted])
    got = everything(maps, maps.softmax(1), target.view(target_shape), **options)
    assert got == pytest.approx(wanted)
    assert got[2] == pytest.approx(F.cross_entropy(maps, target.view(4, 5, 6), **options).item())


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float64).min, -1e9])
def test_a_masked_class_is_as_if_it_were_not_there(mask):
    logits, target = classified(120, 3)
    masked = F.pad(logits, (0, 2), value=mask)
    assert everything(masked, masked.softmax(1), target) == pytest.approx(everything(logits, logits.softmax(1), target))


def test_a_certain_binary_prediction_does_not_move_the_temperature():
    logits, target = torch.tensor([2, 2, 2, 2, math.inf, -math.inf]), torch.tensor([1, 1, 1, 0, 1, 0])
    assert fit_temperature(logits, target) == pytest.approx(2 / math.log(3), rel=1e-5)


@pytest.mark.parametrize(
    ("logits", "target", "message"),
    [
        ([[0.0, -math.inf]], [1], "label's own logit is masked with -inf in 1 "),
        ([[-math.inf, -math.inf]], [1], "every class is masked"),
        ([[0.0, math.inf]], [1], r"1 NaN or \+inf"),
        ([[0.0, 1.0]], [-100], "all 1 labels equal ignore_index=-100"),
        ([[0.0, 1.0]], [255], "goes in ignore_index"),
        ([0.0, 1.0], [0, 2], "there are 2 classes"),
        ([0.0, 1.0], [0.9, 1.0], r"it holds 0\.9"),
        ([0.0, 1.0], [math.nan, 1.0], "it holds nan"),
        ([[0.0, 1.0], [2.0, 1.0]], [[0, 1], [1, 0]], "looks one-hot"),
        ([[[0.0, 1.0, 2.0]] * 2], [[0, 1]], r"target has shape \(1, 2\) but logits has \(1, 2, 3\)"),
        ([], [], "non-empty"),
    ],
)
def test_predictions_that_cannot_be_read(logits, target, message):
    with pytest.raises(ValueError, match=message):
        fit_temperature(torch.tensor(logits), torch.tensor(target))


def test_the_arguments_are_left_alone():
    probabilities = torch.tensor([[0.25, 0.75]], dtype=torch.float64)
    calibration_metrics(probabilities, torch.tensor([1]))
    assert probabilities.tolist() == [[0.25, 0.75]]
