import pytest
import torch

from dropout_ext.uncertainty import confidence_threshold


def test_worked_value():
    confidence = torch.tensor([0.125, 0.25, 0.5, 0.625, 0.75, 0.875])
    assert confidence_threshold(confidence, torch.tensor([False, True, False, True, True, True])) == 0.5


def test_no_threshold_does_better_among_ties():
    confidence = torch.randint(20, (500,)) / 20
    correct = torch.rand(500) < confidence.sqrt()

    def error(threshold):
        rejected = (confidence <= threshold).double()
        return float(rejected[correct].mean() + 1 - rejected[~correct].mean())

    assert error(confidence_threshold(confidence, correct)) == min(map(error, torch.linspace(-0.1, 1, 200)))


@pytest.mark.parametrize(
    ("correct", "error", "message"),
    [
        ([True] * 3, ValueError, "none of the 3 examples is misclassified"),
        ([False] * 3, ValueError, "all 3 examples are misclassified"),
        ([True, False], ValueError, r"correct has shape \(2,\) but confidence has \(3,\)"),
        ([1, 0, 1], TypeError, "got torch.int64"),
    ],
)
def test_bad_input(correct, error, message):
    with pytest.raises(error, match=message):
        confidence_threshold(torch.rand(3), torch.tensor(correct))
