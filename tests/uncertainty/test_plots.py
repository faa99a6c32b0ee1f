import matplotlib.pyplot as plt
import pytest
import torch
from matplotlib.figure import Figure

from dropout_ext.uncertainty import calibration_metrics, reliability_diagram, score_histogram


def test_the_diagram_shows_the_gaps_that_the_ece_averages():
    probabilities, target = (8 * torch.randn(500, 3)).softmax(1), torch.randint(3, (500,))
    assert (probabilities == 1).any()
    ax = reliability_diagram(probabilities, target, ax=Figure().subplots())
    confidence, accuracy = ax.lines[-1].get_xydata().T
    shares = [bar.get_height() for bar in ax.patches]
    assert abs(accuracy - confidence) @ shares == pytest.approx(calibration_metrics(probabilities, target).ece)
    assert accuracy @ shares == pytest.approx(calibration_metrics(probabilities, target).accuracy)


def test_histograms_share_bins_and_each_sums_to_one():
    scores = {"test": torch.tensor([3.0, 4.0, 4.0, 1.0]), "noise": torch.tensor([0.0])}
    ax = score_histogram(scores, bins=2)
    plt.close(ax.figure)
    assert [patch.get_data().values.tolist() for patch in ax.patches] == [[0.25, 0.75], [1, 0]]
    assert [patch.get_data().edges.tolist() for patch in ax.patches] == [[0, 2, 4]] * 2
    assert [text.get_text() for text in ax.get_legend().texts] == ["test", "noise"]


@pytest.mark.parametrize(
    ("scores", "message"), [({}, "scores is empty"), ({"noise": torch.ones(2, 3)}, "'noise' must hold")]
)
def test_bad_scores_open_no_figure(scores, message):
    figures = plt.get_fignums()
    with pytest.raises(ValueError, match=message):
        score_histogram(scores)
    assert plt.get_fignums() == figures
