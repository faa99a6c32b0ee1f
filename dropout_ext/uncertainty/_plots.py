"""Pictures of calibration and of outlier scores. Needs the ``plot`` extra."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ._checks import as_scores, check_positive
from ._metrics import top_label
from ._predictions import as_probabilities

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def reliability_diagram(
    probabilities: Tensor,
    target: Tensor,
    bins: int = 15,
    *,
    ignore_index: int = -100,
    from_logits: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plots accuracy against confidence, over bars that show each bin's share of the predictions.

    A point below the diagonal means that the model is overconfident there. Needs the ``plot`` extra.

    Args:
        probabilities, target, bins, ignore_index, from_logits: As for `calibration_metrics`.
        ax: The Matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Example:
        >>> ax = reliability_diagram(torch.randn(500, 10).softmax(1), torch.randint(10, (500,)))
    """
    check_positive(bins=bins)
    confidence, correct = top_label(*as_probabilities(probabilities, target, ignore_index, from_logits))
    index = (confidence * bins).long()
    counts = index.bincount()
    (occupied,) = counts.nonzero(as_tuple=True)
    mean_confidence = (index.bincount(confidence) / counts)[occupied]
    accuracy = (index.bincount(correct.double()) / counts)[occupied]
    left, share = (occupied / bins).tolist(), (counts[occupied] / len(index)).tolist()

    ax = ax or _new_axes()
    ax.bar(left, share, 1 / bins, align="edge", color="0.8", edgecolor="w", label="share of examples")
    ax.plot([0, 1], [0, 1], "--", color="0.4", linewidth=1, label="perfect calibration")
    ax.plot(mean_confidence, accuracy, "o-", markersize=4, clip_on=False, label="accuracy")
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="confidence", ylabel="accuracy")
    ax.legend(loc="upper left", frameon=False)
    return ax


def score_histogram(scores: Mapping[str, Tensor], bins: int = 40, *, ax: "Axes | None" = None) -> "Axes":
    """Plots a histogram for each named set of scores, on shared bins. Needs the ``plot`` extra.

    Args:
        scores: Maps each name to a tensor with one score for each input. Each histogram is scaled to sum to one.
        bins: The number of bins.
        ax: The Matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Example:
        >>> ax = score_histogram({"test set": torch.rand(500), "noise": torch.rand(500) / 2})
    """
    check_positive(bins=bins)
    if not scores:
        raise ValueError("scores is empty; expected a mapping such as {'test': inliers, 'noise': outliers}")
    checked = {name: as_scores(repr(name), values) for name, values in scores.items()}
    edges = torch.cat(list(checked.values())).histogram(bins).bin_edges

    ax = ax or _new_axes()
    for name, values in checked.items():
        ax.stairs(values.histogram(edges).hist / len(values), edges, fill=True, alpha=0.5, label=name)
    ax.set(xlabel="score", ylabel="share of examples")
    ax.legend(frameon=False)
    return ax


def _new_axes() -> "Axes":
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]
