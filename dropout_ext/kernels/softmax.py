"""Softmax, entropy, votes and moments of logits of shape (samples, outer, classes, inner), in Triton.

The first kernel reduces over the classes and the second over the samples, so the probabilities never reach memory.
The third turns the sums into the results.
"""

from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from .launcher import cdiv, next_power_of_2, start

# Only the inner sizes and strides decide how loads coalesce; specialising on the rest would only recompile.
_SIZES = ["samples", "outer", "classes", "sample_stride", "outer_stride"]
_PARTS = ["logits"]
# Eight logits for each of 128 threads.
_TILE = 1024
# Where positions are neighbours in memory, a warp reads along them.
_CLASSES_ACROSS_POSITIONS = 8
_SAMPLES = 8


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_PARTS)
def softmax_kernel(
    logits,
    parts,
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
    tops, scales, entropies, winners = _rows_of(parts, samples.to(tl.int64) * outer * inner)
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
    tl.store(winners + row, winner.to(tl.int32), live)


@triton.jit
def _rows_of(parts, rows):
    """For each row: its highest logit, the factor of its softmax, its entropy, and the class that it votes for."""
    return parts, parts + rows, parts + 2 * rows, (parts + 3 * rows).to(tl.pointer_type(tl.int32))


@triton.jit
def _tile(starts, live, first, classes, class_stride, CLASSES: tl.constexpr):
    index = first + tl.arange(0, CLASSES)[None, :]
    return tl.load(starts[:, None] + index * class_stride, live[:, None] & (index < classes), -float("inf"))


@triton.jit(do_not_specialize=[*_SIZES, "first"], do_not_specialize_on_alignment=_PARTS)
def moments_kernel(
    logits,
    parts,
    origin,
    sums,
    squares,
    entropy,
    votes,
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
    tops, scales, entropies, winners = _rows_of(parts, samples.to(tl.int64) * outer * inner)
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
    doubt, wins = tl.zeros((ELEMENTS,), tl.float64), tl.zeros((ELEMENTS,), tl.int32)
    done = tl.zeros((), tl.int64)
    while done < samples:
        sample = done + tl.arange(0, SAMPLES)[:, None]
        rows, wanted = sample * outer * inner + row[None, :], live[None, :] & (sample < samples)
        values = _probabilities(starts[None, :] + sample * sample_stride, tops + rows, scales + rows, wanted)
        deviation = tl.where(wanted, values - centre[None, :], 0.0)
        total += tl.sum(deviation, 0).to(tl.float64)
        square += tl.sum(deviation * deviation, 0).to(tl.float64)
        doubt += tl.sum(tl.load(entropies + rows, wanted & (index == 0)[None, :], 0.0).to(tl.float64), 0)
        wins += tl.sum((tl.load(winners + rows, wanted, -1) == index[None, :]).to(tl.int32), 0)
        done += SAMPLES
    _add(sums + element, total, live, first)
    _add(squares + element, square, live, first)
    _add(entropy + row, doubt, live & (index == 0), first)
    _add(votes + element, wins, live, first)


@triton.jit
def _add(totals, more, live, first):
    if first == 0:
        more += tl.load(totals, live, 0)
    tl.store(totals, more, live)


@triton.jit
def _probabilities(logits, tops, scales, live):
    return tl.exp(tl.load(logits, live, 0.0) - tl.load(tops, live, 0.0)) * tl.load(scales, live, 0.0)


@triton.jit(do_not_specialize=["samples", "positions", "classes", "classes_last"])
def summary_kernel(
    means,
    stds,
    scores,
    origin,
    sums,
    squares,
    entropies,
    votes,
    samples,
    positions,
    classes,
    inner,
    classes_last,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, starts, count = row < positions, row // inner * classes * inner + row % inner, samples.to(tl.float64)
    entropy, most = tl.zeros((ROWS,), tl.float64), tl.zeros((ROWS,), tl.int32)
    first = tl.zeros((), tl.int64)
    while first < classes:
        index = first + tl.arange(0, CLASSES)[None, :]
        wanted, at = live[:, None] & (index < classes), starts[:, None] + index * inner
        to = tl.where(classes_last != 0, row[:, None] * classes + index, at)
        total = tl.load(sums + at, wanted, 0.0)
        mean = tl.load(origin + at, wanted, 0.0) + total / count
        variance = (tl.load(squares + at, wanted, 0.0) - total * total / count) / (count - 1)
        tl.store(means + to, mean.to(tl.float32), wanted)
        tl.store(stds + to, tl.sqrt(tl.where(variance < 0, 0.0, variance)).to(tl.float32), wanted)
        entropy -= tl.sum(mean * tl.log(tl.where(mean <= 0, 1.0, mean)), 1)
        most = tl.maximum(most, tl.max(tl.load(votes + at, wanted, 0), 1))
        first += CLASSES
    expected, step = tl.load(entropies + row, live, 0.0) / count, positions.to(tl.int64)
    tl.store(scores + row, entropy.to(tl.float32), live)
    tl.store(scores + step + row, expected.to(tl.float32), live)
    tl.store(scores + 2 * step + row, tl.where(entropy < expected, 0.0, entropy - expected).to(tl.float32), live)
    tl.store(
        scores + 3 * step + row, tl.where(entropy == entropy, (count - most) / count, entropy).to(tl.float32), live
    )


@lru_cache(maxsize=256)
def _tile_for(classes: int, class_stride: int) -> dict[str, int]:
    width = min(next_power_of_2(classes), _TILE if class_stride == 1 else _CLASSES_ACROSS_POSITIONS)
    return {"ROWS": _TILE // max(width, _CLASSES_ACROSS_POSITIONS), "CLASSES": width}


def softmax_moments(logits: Tensor, totals: tuple[Tensor, ...], first: bool) -> None:
    samples, outer, classes, inner = logits.shape
    rows, tile = samples * outer * inner, _tile_for(classes, logits.stride(2))
    tensors = logits, logits.new_empty(4 * rows)
    geometry, elements = (*logits.shape, *logits.stride()), _TILE // _SAMPLES
    start(softmax_kernel, cdiv(rows, tile["ROWS"]), tensors, *geometry, **tile)
    programs = cdiv(outer * classes * inner, elements)
    start(moments_kernel, programs, (*tensors, *totals), int(first), *geometry, SAMPLES=_SAMPLES, ELEMENTS=elements)


def softmax_summary(
    mean: Tensor, std: Tensor, scores: Tensor, totals: tuple[Tensor, ...], samples: int, classes_last: bool
) -> None:
    outer, classes, inner = totals[0].shape
    tile, sizes = _tile_for(classes, inner), (samples, outer * inner, classes, inner, int(classes_last))
    start(summary_kernel, cdiv(outer * inner, tile["ROWS"]), (mean, std, scores, *totals), *sizes, **tile)
