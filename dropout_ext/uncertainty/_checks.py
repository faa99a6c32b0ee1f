"""Argument checks that the methods and the metrics share."""

import math

import torch
from torch import Tensor


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {value}")


def check_non_negative(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and not negative, got {value}")


def check_probability(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_batch(name: str, scores: Tensor, target: Tensor) -> None:
    """Check one row of class scores for each label, without reading any value."""
    if scores.dim() != 2 or scores.numel() == 0:
        raise ValueError(f"{name} must be a non-empty (batch, classes) tensor, got shape {tuple(scores.shape)}")
    if target.shape != scores.shape[:1]:
        raise ValueError(f"target has shape {tuple(target.shape)} but {name} has {tuple(scores.shape)}")
    if target.dtype != torch.int64:
        raise TypeError(f"target must hold class indices as torch.int64, got {target.dtype}")


def as_scores(name: str, scores: Tensor) -> Tensor:
    """Check one finite score an example, and return them on the CPU in float64."""
    if scores.dim() != 1 or scores.numel() == 0:
        raise ValueError(f"{name} must hold one score an example, got shape {tuple(scores.shape)}")
    scores = scores.detach().cpu().double()
    if bad := int((~scores.isfinite()).sum()):
        raise ValueError(f"{name} has {bad} NaN or infinite scores among {len(scores)}")
    return scores
