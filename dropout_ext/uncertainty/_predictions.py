"""Reads a classifier's predictions and labels, in any of their usual shapes, as one row of classes for each label."""

import torch
from torch import Tensor


def _labels(target: Tensor) -> Tensor:
    """Labels for a binary loss are often floats or booleans, and those of a segmentation mask bytes."""
    labels = target.detach().cpu().long()
    if target.is_floating_point() and (wrong := target.detach().cpu()[labels != target.cpu()]).numel():
        raise ValueError(f"target must hold class indices, but it holds {float(wrong[0]):.4g}")
    return labels


def _check_not_one_hot(name: str, labels: Tensor) -> None:
    for dim in (1, -1) if labels.dim() > 1 else ():
        if labels.shape[dim] > 1 and (labels.sum(dim) == 1).all():
            raise ValueError(
                f"target has the shape of {name}, {tuple(labels.shape)}, and looks one-hot. Pass the class indices, "
                f"target.argmax({dim}), or flatten both tensors if each entry is a binary prediction of its own"
            )


def _rows(name: str, scores: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Scores in float64 on the CPU, with a column for each class or one for a binary model, and their labels."""
    for each, value in ((name, scores), ("target", target)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{each} must be a Tensor, got {type(value).__name__}")
    if scores.dim() == 0 or scores.numel() == 0:
        raise ValueError(f"{name} must be a non-empty batch, got shape {tuple(scores.shape)}")
    scores, labels = scores.detach().cpu(), _labels(target)
    batch, rest = scores.shape[:1], scores.shape[2:]
    if scores.dim() > 1 and labels.shape in ((*batch, *rest), (*batch, 1, *rest)):
        scores, labels = scores.movedim(1, -1), labels.reshape(*batch, *rest)
    elif labels.shape in (scores.shape, (*batch, 1, *scores.shape[1:])):
        labels = labels.reshape(scores.shape)
        _check_not_one_hot(name, labels)
        scores = scores[..., None]
    else:
        raise ValueError(
            f"target has shape {tuple(target.shape)} but {name} has {tuple(scores.shape)}; the classes belong in "
            "dimension 1, as for cross_entropy"
        )

    counted = labels != ignore_index
    if not counted.any():
        raise ValueError(f"all {labels.numel()} labels equal ignore_index={ignore_index}")
    scores, labels = scores[counted].double(), labels[counted]
    first, last, classes = int(labels.min()), int(labels.max()), max(2, scores.shape[1])
    if first < 0 or last >= classes:
        raise ValueError(
            f"target runs from {first} to {last} but there are {classes} classes; "
            "a label that means 'do not score' goes in ignore_index"
        )
    return scores, labels


def as_logits(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Logits of shape (labels, classes), in which a class may be masked with -inf, and the labels."""
    logits, labels = _rows("logits", logits, target, ignore_index)
    if logits.shape[1] == 1:  # these two differ by the logit, and neither is +inf if the logit is infinite
        logits = torch.cat([-logits, logits], 1).clamp_max(0)
    if bad := int((logits.isnan() | logits.isposinf()).sum()):
        raise ValueError(f"logits has {bad} NaN or +inf values")
    if bad := int(logits.isneginf().all(1).sum()):
        raise ValueError(f"every class is masked with -inf in {bad} predictions; label those with ignore_index")
    return logits, labels


def as_probabilities(scores: Tensor, target: Tensor, ignore_index: int, from_logits: bool) -> tuple[Tensor, Tensor]:
    """Probabilities of shape (labels, classes), and the labels."""
    if from_logits:
        logits, labels = as_logits(scores, target, ignore_index)
        return logits.softmax(1), labels
    probabilities, labels = _rows("probabilities", scores, target, ignore_index)
    lowest, largest_sum = float(probabilities.min()), float(probabilities.sum(1).max())
    # The slack covers a softmax rounded to bfloat16.
    if not (lowest >= 0 and largest_sum <= 1.01):
        raise ValueError(
            f"probabilities must not be negative and must sum to at most 1 over dimension 1, but the lowest is "
            f"{lowest:.4g} and the largest sum {largest_sum:.4g}; apply softmax to logits, or pass from_logits=True"
        )
    probabilities = probabilities.clamp(max=1)
    return (torch.cat([1 - probabilities, probabilities], 1) if probabilities.shape[1] == 1 else probabilities), labels
