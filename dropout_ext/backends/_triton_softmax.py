"""Launches the Triton kernels for the softmax and its moments."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..kernels.softmax_moments import moments_kernel, softmax_kernel
from ._softmax import SoftmaxSums
from ._triton_launch import start

# Eight logits for each of 128 threads.
_TILE = 1024
# Where positions are neighbours in memory, a warp reads along them.
_CLASSES_ACROSS_POSITIONS = 8
_SAMPLES = 8


class TritonSoftmax:
    def softmax_moments(self, logits: Tensor, totals: SoftmaxSums, first: bool) -> None:
        samples, outer, classes, inner = logits.shape
        tops, scales, entropies = logits.new_empty(3, samples, outer, inner)
        geometry = *logits.shape, *logits.stride()

        width = min(next_power_of_2(classes), _TILE if logits.stride(2) == 1 else _CLASSES_ACROSS_POSITIONS)
        rows = _TILE // max(width, _CLASSES_ACROSS_POSITIONS)
        arguments = logits, tops, scales, entropies, totals.votes, *geometry
        start(softmax_kernel, (cdiv(tops.numel(), rows),), *arguments, ROWS=rows, CLASSES=width)
        totals.entropy.add_(entropies.sum(0, dtype=torch.float64))

        elements = _TILE // _SAMPLES
        grid = (cdiv(totals.sums.numel(), elements),)
        start(
            moments_kernel,
            grid,
            logits,
            tops,
            scales,
            *totals[:3],
            int(first),
            *geometry,
            SAMPLES=_SAMPLES,
            ELEMENTS=elements,
        )
