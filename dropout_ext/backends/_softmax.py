"""Running sums over samples of a softmax, and the plain PyTorch that the fused kernels equal."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class SoftmaxSums(NamedTuple):
    """Dense tensors of shape (outer, classes, inner), but for the entropy, which is (outer, inner)."""

    origin: Tensor  # the first sample's probabilities
    sums: Tensor  # of deviations from the origin, in float64
    squares: Tensor  # of those deviations, in float64
    entropy: Tensor  # in float64
    votes: Tensor  # for the first of the largest logits, in int32


# Adds logits of shape (samples, outer, classes, inner) and any strides. The flag says that they are the first.
SoftmaxMoments = Callable[[Tensor, SoftmaxSums, bool], None]


def add_deviations(values: Tensor, origin: Tensor, sums: Tensor, squares: Tensor, first: bool) -> None:
    if first:
        origin.copy_(values[0])
    deviations = values - origin
    sums += deviations.sum(0)
    squares += deviations.square_().sum(0)


def softmax_moments(logits: Tensor, totals: SoftmaxSums, first: bool) -> None:
    probabilities = logits.softmax(2)
    add_deviations(probabilities, *totals[:3], first)
    totals.entropy.add_(torch.special.entr(probabilities).sum(2).sum(0, dtype=torch.float64))
    winners = logits.max(2).indices.transpose(0, 1)
    totals.votes.scatter_add_(1, winners, totals.votes.new_ones(()).expand_as(winners))
