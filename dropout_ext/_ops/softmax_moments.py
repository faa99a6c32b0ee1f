"""The statistics of softmax outputs: one operator adds a chunk of samples to running sums, and one summarises those.

The kernels take float32. They are called as ``softmax_moments(logits, sums, first)`` and as
``softmax_summary(mean, std, scores, sums, samples, classes_last)``, where ``sums`` is a tuple like `SoftmaxSums`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.layout import allocator
from .._core.primitive import Primitive, Run
from ..backends import kernel_for


class SoftmaxSums(NamedTuple):
    """Contiguous tensors of shape (outer, classes, inner), but for the entropy, which is (outer, inner)."""

    origin: Tensor  # the first sample's probabilities
    sums: Tensor  # of deviations from the origin, in float64
    squares: Tensor  # of those deviations, in float64
    entropy: Tensor  # in float64
    votes: Tensor  # for the first of the largest logits, in int32


def _check_sums(totals: Sequence[Tensor], shape: Sequence[int], like: Tensor) -> None:
    dtypes = like.dtype, torch.float64, torch.float64, torch.float64, torch.int32
    for name, total, dtype in zip(SoftmaxSums._fields, totals, dtypes, strict=True):
        wanted = tuple(shape[::2] if name == "entropy" else shape)
        if (total.shape, total.dtype, total.device) != (wanted, dtype, like.device) or not total.is_contiguous():
            raise ValueError(
                f"{name} has to be contiguous {dtype} of shape {wanted} on {like.device}, "
                f"but is {total.dtype} of shape {tuple(total.shape)} on {total.device}"
            )


def _add(total: Tensor, more: Tensor, first: bool) -> None:
    (total.copy_ if first else total.add_)(more)


def add_deviations(values: Tensor, origin: Tensor, sums: Tensor, squares: Tensor, first: bool) -> None:
    if first:
        origin.copy_(values[0])
    deviations = values - origin
    _add(sums, deviations.sum(0), first)
    _add(squares, deviations.square().sum(0), first)


def squared_deviations(sums: Tensor, squares: Tensor, samples: int) -> Tensor:
    """From the mean, summed over the samples."""
    return squares.addcmul(sums, sums, value=-1 / samples)


def mean_and_std(origin: Tensor, sums: Tensor, squares: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    variance = squared_deviations(sums, squares, samples) / (samples - 1)
    # The gradient of a root is infinite at 0.
    std = variance.clamp_min(torch.finfo(origin.dtype).tiny).sqrt().masked_fill(variance <= 0, 0)
    return origin.add(sums, alpha=1 / samples), std


def _entropy(probabilities: Tensor, dim: int) -> Tensor:
    """Unlike ``torch.special.entr``, it has a finite gradient at 0."""
    return -(probabilities * probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()).sum(dim)


class SoftmaxMoments(Primitive):
    """The logits are (samples, outer, classes, inner), with any strides. If ``first``, the sums hold nothing yet."""

    schema = (
        "softmax_moments(Tensor logits, Tensor(a!) origin, Tensor(b!) sums, Tensor(c!) squares, Tensor(d!) entropy, "
        "Tensor(e!) votes, bool first) -> ()"
    )

    def plan(self, logits: Tensor, *totals_and_first: Any) -> Run:
        _, *shape = logits.shape
        _check_sums(totals_and_first[:-1], shape, logits)
        if not logits.numel():
            return self.fake
        if logits.dtype != torch.float32 or (kernel := kernel_for("softmax_moments", logits.device)) is None:
            return self.expansion

        def run(logits: Tensor, *totals_and_first: Any) -> None:
            kernel.run(logits, totals := totals_and_first[:-1], totals_and_first[-1])
            torch.autograd.graph.increment_version(totals)

        return run

    def fake(self, *_: Any) -> None:
        return None

    def expansion(
        self, logits: Tensor, origin: Tensor, sums: Tensor, squares: Tensor, entropy: Tensor, votes: Tensor, first: bool
    ) -> None:
        probabilities = logits.softmax(2)
        add_deviations(probabilities, origin, sums, squares, first)
        _add(entropy, _entropy(probabilities, 2).sum(0, dtype=torch.float64), first)
        winners = logits.argmax(2).transpose(0, 1)
        _add(votes, torch.zeros_like(votes).scatter_add(1, winners, torch.ones_like(winners, dtype=votes.dtype)), first)


class SoftmaxSummary(Primitive):
    """The mean and the deviation, of this shape, and the four scores of a `Prediction` as (4, *score_shape).

    With ``classes_last``, the first two have their elements in the order (outer, inner, classes).
    """

    schema = (
        "softmax_summary(Tensor origin, Tensor sums, Tensor squares, Tensor entropy, Tensor votes, int samples, "
        "bool classes_last, SymInt[] shape, SymInt[] score_shape) -> (Tensor, Tensor, Tensor)"
    )

    def plan(self, origin: Tensor, *rest: Any) -> Run:
        _check_sums((origin, *rest[:4]), origin.shape, origin)
        kernel = kernel_for("softmax_summary", origin.device)
        if kernel is None or origin.dtype != torch.float32 or not origin.numel():
            return self.reference
        empty, _, empty_scores = (allocator(origin, x.shape, x.dtype) for x in self.fake(origin, *rest))

        def run(*totals_and_options: Any) -> tuple[Tensor, ...]:
            results = empty(), empty(), empty_scores()
            kernel.run(*results, totals_and_options[:5], *totals_and_options[5:7])
            return results

        return run

    def fake(self, origin: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        *_, shape, score_shape = rest
        return origin.new_empty(shape), origin.new_empty(shape), origin.new_empty((4, *score_shape))

    def expansion(
        self, origin: Tensor, sums: Tensor, squares: Tensor, entropies: Tensor, votes: Tensor, *options: Any
    ) -> tuple[Tensor, ...]:
        samples, classes_last, shape, score_shape = options
        mean, std = mean_and_std(origin, sums, squares, samples)
        entropy, expected = _entropy(mean, 1), entropies / samples
        dissent = ((samples - votes.amax(1)).double() / samples).masked_fill(entropy.isnan(), torch.nan)
        scores = torch.stack([entropy, expected, (entropy - expected).clamp_min(0), dissent])
        mean, std = ((x.mT if classes_last else x).to(origin.dtype).reshape(shape) for x in (mean, std))
        return mean, std, scores.to(origin.dtype).reshape(4, *score_shape)


SOFTMAX_MOMENTS, SOFTMAX_SUMMARY = SoftmaxMoments(), SoftmaxSummary()
