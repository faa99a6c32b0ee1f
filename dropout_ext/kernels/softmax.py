"""Softmax, entropy, votes and moments of logits of shape (samples, outer, classes, inner), in Triton.

The first kernel reduces over the classes and the second over the samples, so the probabilities never reach memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launcher import cdiv, next_power_of_2, start

# Only the inner sizes and strides decide how loads coalesce; specialising on the rest would only recompile.
_SIZES = ["samples", "outer", "classes", "sample_stride", "outer_stride"]
_PARTS = ["logits", "scales"]
# Eight logits for each of 128 threads.
_TILE = 1024
# Where positions are neighbours in memory, a warp reads along them.
_CLASSES_ACROSS_POSITIONS = 8
_SAMPLES = 8


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=[*_PARTS, "entropies"])
def softmax_kernel(
    logits,
    tops,
    scales,
    entropies,
    votes,
    samples,
    outer,
    classes,
    inner,
    sample_stride,
    outer_stride,
    class_stride,
    inner_stride,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
):
    """A row is one position of one sample."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    sample, group, position = row // inner // outer, row // inner % outer, row % inner
    live = sample < samples
    starts = logits + sample * sample_stride + group * outer_stride + position * inner_stride

    top, winner = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.int64)
    first = tl.zeros((), tl.int64)
    while first < classes:
        x = _tile(starts, live, first, classes, class_stride, CLASSES)
        # A NaN never wins. It reaches the results through the total.
        best, index = tl.max(tl.where(x == x, x, -float("inf")), 1, return_indices=True)
        winner = tl.where(best > top, first + index, winner)
        top = tl.where(best > top, best, top)
        first += CLASSES

    top = tl.where(live, top, 0.0)
    total, weighted = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    first = tl.zeros((), tl.int64)
    while first < classes:
        exponent = _tile(starts, live, first, classes, class_stride, CLASSES) - top[:, None]
        e = tl.exp(exponent)
        total += tl.sum(e, 1)
        weighted += tl.sum(e * tl.where(e == 0, 0.0, exponent), 1)  # or -inf would give 0 * inf
        first += CLASSES

    total = tl.where(live, total, 1.0)
    tl.store(tops + row, top, live)
    tl.store(scales + row, 1 / total, live)
    tl.store(entropies + row, tl.log(total) - weighted / total, live)
    tl.atomic_add(votes + (group * classes + winner) * inner + position, 1, live, sem="relaxed")


@triton.jit
def _tile(starts, live, first, classes, class_stride, CLASSES: tl.constexpr):
    index = first + tl.arange(0, CLASSES)[None, :]
    return tl.load(starts[:, None] + index * class_stride, live[:, None] & (index < classes), -float("inf"))


@triton.jit(do_not_specialize=[*_SIZES, "first"], do_not_specialize_on_alignment=_PARTS)
def moments_kernel(
    logits,
    tops,
    scales,
    origin,
    sums,
    squares,
    first,
    samples,
    outer,
    classes,
    inner,
    sample_stride,
    outer_stride,
    class_stride,
    inner_stride,
    SAMPLES: tl.constexpr,
    ELEMENTS: tl.constexpr,
):
    element = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    group, index, position = element // inner // classes, element // inner % classes, element % inner
    live = group < outer
    starts = logits + group * outer_stride + index * class_stride + position * inner_stride
    row = group * inner + position

    if first != 0:
        centre = _probabilities(starts, tops + row, scales + row, live)
        tl.store(origin + element, centre, live)
    else:
        centre = tl.load(origin + element, live, 0.0)

    total, square = tl.zeros((ELEMENTS,), tl.float64), tl.zeros((ELEMENTS,), tl.float64)
    done = tl.zeros((), tl.int64)
    while done < samples:
        sample = done + tl.arange(0, SAMPLES)[:, None]
        rows, wanted = sample * outer * inner + row[None, :], live[None, :] & (sample < samples)
        values = _probabilities(starts[None, :] + sample * sample_stride, tops + rows, scales + rows, wanted)
        deviation = tl.where(wanted, values - centre[None, :], 0.0)
        total += tl.sum(deviation, 0).to(tl.float64)
        square += tl.sum(deviation * deviation, 0).to(tl.float64)
        done += SAMPLES
    tl.store(sums + element, tl.load(sums + element, live, 0.0) + total, live)
    tl.store(squares + element, tl.load(squares + element, live, 0.0) + square, live)


@triton.jit
def _probabilities(logits, tops, scales, live):
    return tl.exp(tl.load(logits, live, 0.0) - tl.load(tops, live, 0.0)) * tl.load(scales, live, 0.0)


def softmax_moments(
    logits: Tensor, origin: Tensor, sums: Tensor, squares: Tensor, entropy: Tensor, votes: Tensor, first: bool
) -> None:
    samples, outer, classes, inner = logits.shape
    tops, scales, entropies = logits.new_empty(3, samples, outer, inner)
    geometry = *logits.shape, *logits.stride()

    width = min(next_power_of_2(classes), _TILE if logits.stride(2) == 1 else _CLASSES_ACROSS_POSITIONS)
    rows = _TILE // max(width, _CLASSES_ACROSS_POSITIONS)
    tensors = logits, tops, scales, entropies, votes
    start(softmax_kernel, cdiv(tops.numel(), rows), tensors, *geometry, ROWS=rows, CLASSES=width)
    entropy.add_(entropies.sum(0, dtype=torch.float64))

    elements = _TILE // _SAMPLES
    programs, totals = cdiv(sums.numel(), elements), (logits, tops, scales, origin, sums, squares)
    start(moments_kernel, programs, totals, int(first), *geometry, SAMPLES=_SAMPLES, ELEMENTS=elements)
