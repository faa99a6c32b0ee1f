import math

import pytest
import torch

from dropout_ext.uncertainty import fit_temperature


@pytest.mark.parametrize("scale", [0.05, 1.0, 30.0])
def test_recovers_the_scale_of_calibrated_logits(scale):
    logits = scale * torch.tensor([[0.75, 0.25]] * 4).log()
    assert fit_temperature(logits, torch.tensor([0, 0, 0, 1])) == pytest.approx(scale, rel=1e-5)


@pytest.mark.parametrize(("label", "limit"), [(0, 0.01), (1, 100)])
def test_all_right_or_all_wrong_stops_at_a_limit(label, limit):
    assert fit_temperature(torch.tensor([[1.0, 0.0]]), torch.tensor([label])) == pytest.approx(limit, rel=1e-5)


def test_refuses_nan():
    with pytest.raises(ValueError, match="logits has 1 NaN"):
        fit_temperature(torch.tensor([[math.nan, 0.0]]), torch.tensor([0]))
