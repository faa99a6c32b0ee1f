"""Adds a chunk of samples to the running sums of their softmax, its entropy and its votes, in one pass.

The kernels take float32, and are called with the operator's own arguments.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.primitive import Primitive, Run
from ..backends import kernel_for


class SoftmaxSums(NamedTuple):
    """Contiguous tensors of shape (outer, classes, inner), but for the entropy, which is (outer, inner)."""

    origin: Tensor  # the first sample's probabilities
    sums: Tensor  # of deviations from the origin, in float64
    squares: Tensor  # of those deviations, in float64
    entropy: Tensor  # in float64
    votes: Tensor  # for the first of the largest logits, in int32


def add_deviations(values: Tensor, origin: Tensor, sums: Tensor, squares: Tensor, first: bool) -> None:
    if first:
        origin.copy_(values[0])
    deviations = values - origin
    sums += deviations.sum(0)
    squares += deviations.square().sum(0)


class SoftmaxMoments(Primitive):
    """The logits are (samples, outer, classes, inner), with any strides. ``first`` says that none came before."""

    schema = (
        "softmax_moments(Tensor logits, Tensor(a!) origin, Tensor(b!) sums, Tensor(c!) squares, Tensor(d!) entropy, "
        "Tensor(e!) votes, bool first) -> ()"
    )

    def plan(self, logits: Tensor, *totals_and_first: Any) -> Run:
        totals, (_, outer, classes, inner) = totals_and_first[:-1], logits.shape
        dtypes = logits.dtype, torch.float64, torch.float64, torch.float64, torch.int32
        for name, total, dtype in zip(SoftmaxSums._fields, totals, dtypes, strict=True):
            shape = (outer, inner) if name == "entropy" else (outer, classes, inner)
            if (total.shape, total.dtype, total.device) != (shape, dtype, logits.device) or not total.is_contiguous():
                raise ValueError(
                    f"{name} has to be contiguous {dtype} of shape {shape} on {logits.device}, "
                    f"but is {total.dtype} of shape {tuple(total.shape)} on {total.device}"
                )
        if not logits.numel():
            return self.fake
        if logits.dtype != torch.float32 or (kernel := kernel_for("softmax_moments", logits.device)) is None:
            return self.expansion

        def run(logits: Tensor, *totals_and_first: Any) -> None:
            kernel.run(logits, *totals_and_first)
            torch.autograd.graph.increment_version(totals_and_first[:-1])

        return run

    def fake(self, *_: Any) -> None:
        return None

    def expansion(
        self, logits: Tensor, origin: Tensor, sums: Tensor, squares: Tensor, entropy: Tensor, votes: Tensor, first: bool
    ) -> None:
        probabilities = logits.softmax(2)
        add_deviations(probabilities, origin, sums, squares, first)
        entropy.add_(torch.special.entr(probabilities).sum(2).sum(0, dtype=torch.float64))
        winners = logits.max(2).indices.transpose(0, 1)
        votes.scatter_add_(1, winners, votes.new_ones(()).expand_as(winners))


SOFTMAX_MOMENTS = SoftmaxMoments()
