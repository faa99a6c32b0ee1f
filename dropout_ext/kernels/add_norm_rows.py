"""Dropout, a residual sum and its norm in Triton. It follows csrc/cpu/add_norm.h.

A program holds a tile of whole rows in its registers, so each tensor crosses memory once. A row that is too wide for
that is read again for its statistics.
"""

from functools import lru_cache, reduce
from operator import or_
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .._core.checks import sum_dtype
from .._core.layout import Geometry
from .elementwise import LARGEST_INT32_SIZE, NO_WINDOW, WINDOW, scalar, window_values
from .launcher import Launcher, cdiv, key_arguments, launcher_for, next_power_of_2
from .stream import BERNOULLI, load_key

# A thread takes four packs of a tile, and at most 16 elements. Backward has no registers for more.
_LEAST_WARPS, _MOST_WARPS = 4, 16
# Backward has programs for this many elements at a time, which fills a large card. More would mean more partial sums.
_ELEMENTS_IN_FLIGHT = 2**20
# A tile of partial sums. Narrow ones spread the work over more multiprocessors, and 16 float32 fill two sectors.
_SUMMED_SLICES, _SUMMED_COLUMNS = 128, 16

_SCALARS = ["key_address", "seed", "offset", "threshold", "rows", "packs", "slab", "inner", "slices", *WINDOW]


@triton.jit
def _gains(key, gain, first, column, sizes, CUTS: tl.constexpr, SHAPE: tl.constexpr, WIDTH: tl.constexpr):
    """Dropout's factors for the rows that start at the elements ``first``, and the packs that start at ``column``."""
    slab, inner = sizes
    if SHAPE == "none":
        factors = gain
    else:
        if SHAPE == "runs":
            kept = window_values(key, first // slab, CUTS, BERNOULLI, 1)
        else:
            mask_row = first if SHAPE == "full" else first // slab * inner + first % inner
            kept = window_values(key, mask_row + column, CUTS, BERNOULLI, WIDTH)
        factors = tl.where(kept, gain, 0.0)
    return factors


@triton.jit
def _lanes(COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    """The columns of a tile. The hints give tensors of every dtype the same packs, so no value changes threads."""
    return tl.max_contiguous(tl.multiple_of(tl.arange(0, COLUMNS), WIDTH), WIDTH)[None, :]


@triton.jit
def _read(pointer, index, live, otherwise: tl.constexpr, dtype: tl.constexpr):
    return otherwise if pointer is None else tl.load(pointer + index, live, 0.0).to(dtype)


@triton.jit
def _write(pointer, index, values, live):
    if pointer is not None:
        tl.store(pointer + index, values.to(pointer.dtype.element_ty), live)


@triton.jit
def _moments(total, grad, pivot, live):
    deviation = tl.where(live, total - pivot, 0.0)
    return (
        tl.sum(deviation, 1, keep_dims=True),
        tl.sum(deviation * deviation, 1, keep_dims=True),
        tl.sum(grad, 1, keep_dims=True),
        tl.sum(grad * deviation, 1, keep_dims=True),
    )


@triton.jit
def _from_moments(pivot, moments, per_column, eps, RMS: tl.constexpr):
    """dx::Statistics. The pivot is the mean as it was rounded, and the shift makes up for that rounding."""
    deviations, squares, grads, products = moments
    mean = tl.zeros_like(pivot) if RMS else deviations * per_column
    variance = squares * per_column - mean * mean
    factor = 1 / tl.sqrt(tl.where(variance < 0, 0.0, variance) + eps)
    shift = -mean * factor
    if RMS:
        along_ones, along_row = mean, products * factor * per_column
    else:
        along_ones, along_row = grads * per_column, (products * factor + grads * shift) * per_column
    return pivot, factor, shift, along_ones, along_row


@triton.jit
def _statistics(total, grad, live, per_column, eps, RMS: tl.constexpr):
    """Of rows that are in registers. Forward uses only the first three, and the compiler drops the rest."""
    pivot = tl.zeros((total.shape[0], 1), total.dtype) if RMS else tl.sum(total, 1, keep_dims=True) * per_column
    return _from_moments(pivot, _moments(total, grad, pivot, live), per_column, eps, RMS)


@triton.jit
def _wide_statistics(sums, grad_out, weight, first, width, eps, lane, RMS: tl.constexpr):
    """The same for one row in memory."""
    COLUMNS: tl.constexpr = lane.shape[1]
    zero = tl.zeros((1, 1), eps.dtype)
    pivot, per_column, done = zero, 1 / width.to(eps.dtype), width * 0
    if not RMS:
        while done < width:
            column = tl.multiple_of(done, COLUMNS) + lane
            pivot += tl.sum(_read(sums, first + column, column < width, 0.0, eps.dtype), 1, keep_dims=True)
            done += COLUMNS
        pivot, done = pivot * per_column, width * 0
    moments = zero, zero, zero, zero
    while done < width:
        column = tl.multiple_of(done, COLUMNS) + lane
        live = column < width
        total = _read(sums, first + column, live, 0.0, eps.dtype)
        grad = total if grad_out is None else _read(grad_out, first + column, live, 0.0, eps.dtype)
        more = _moments(total, grad * _read(weight, column, live, 1.0, eps.dtype), pivot, live)
        moments = moments[0] + more[0], moments[1] + more[1], moments[2] + more[2], moments[3] + more[3]
        done += COLUMNS
    return _from_moments(pivot, moments, per_column, eps, RMS)


@triton.jit
def _add(tensors, first, column, width, live, gains, wide: tl.constexpr):
    """Writes a tile of the sum, and returns it as it is stored, which is what backward will read."""
    x, residual, x_bias, scale, sums = tensors
    total = _read(x, first + column, live, 0.0, wide)
    if x_bias is not None:
        total += _read(x_bias, column, column < width, 0.0, wide)
    total *= _read(scale, column, column < width, 1.0, wide)
    total *= gains
    if residual is not None:
        total += _read(residual, first + column, live, 0.0, wide)
    total = total.to((x if residual is None else residual).dtype.element_ty)
    _write(sums, first + column, total, live)
    return total.to(wide)


@triton.jit
def _normalise(out, weight, bias, total, statistics, first, column, width, live):
    values = (total - statistics[0]) * statistics[1] + statistics[2]
    values *= _read(weight, column, column < width, 1.0, total.dtype)
    _write(out, first + column, values + _read(bias, column, column < width, 0.0, total.dtype), live)


@triton.jit(do_not_specialize=_SCALARS)
def add_norm_kernel(
    x,
    residual,
    weight,
    bias,
    x_bias,
    scale,
    out,
    sums,
    key_address: tl.int64,
    seed: tl.int64,
    offset: tl.int64,
    threshold: tl.int64,
    gain: tl.float64,
    eps: tl.float64,
    rows: tl.int64,
    packs: tl.int64,  # in a row; multiplying them back tells the compiler that each row starts aligned
    slab: tl.int64,  # repeat * inner
    inner: tl.int64,
    window_first: tl.int64,
    span0: tl.int64,
    skip0: tl.int64,
    span1: tl.int64,
    skip1: tl.int64,
    span2: tl.int64,
    skip2: tl.int64,
    CUTS: tl.constexpr,  # of the window, or -1 without one
    SHAPE: tl.constexpr,  # of the mask
    RMS: tl.constexpr,
    INDEX: tl.constexpr,  # the integer type that counts elements
    WIDTH: tl.constexpr,  # elements in a pack
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,  # a row fits in a tile
):
    wide: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    seed, offset = load_key(key_address, seed, offset, tl.zeros((), tl.int64), False)
    key = seed, offset, threshold, (window_first, span0, skip0, span1, skip1, span2, skip2)
    gain, eps, sizes = scalar(gain, wide), scalar(eps, wide), (slab.to(INDEX), inner.to(INDEX))
    width, row = packs.to(INDEX) * WIDTH, tl.program_id(0).to(INDEX) * ROWS + tl.arange(0, ROWS)[:, None]
    first, lane, pack = row * width, _lanes(COLUMNS, WIDTH), tl.arange(0, COLUMNS // WIDTH)[None, :] * WIDTH
    tensors = x, residual, x_bias, scale, sums
    if WHOLE:
        live = (row < rows.to(INDEX)) & (lane < width)
        total = _add(tensors, first, lane, width, live, _gains(key, gain, first, pack, sizes, CUTS, SHAPE, WIDTH), wide)
        statistics = _statistics(total, total, live, 1 / width.to(wide), eps, RMS)
        _normalise(out, weight, bias, total, statistics, first, lane, width, live)
    else:
        done = width * 0
        while done < width:
            column = tl.multiple_of(done, COLUMNS) + lane
            gains = _gains(key, gain, first, done + pack, sizes, CUTS, SHAPE, WIDTH)
            _add(tensors, first, column, width, column < width, gains, wide)
            done += COLUMNS
        tl.debug_barrier()  # a thread may read what another has written
        statistics, done = _wide_statistics(sums, None, None, first, width, eps, lane, RMS), width * 0
        while done < width:
            column = tl.multiple_of(done, COLUMNS) + lane
            total = _read(sums, first + column, column < width, 0.0, wide)
            _normalise(out, weight, bias, total, statistics, first, column, width, column < width)
            done += COLUMNS


@triton.jit(do_not_specialize=["packs"])
def wide_statistics_kernel(
    sums,
    grad_out,
    weight,
    out,
    eps: tl.float64,
    packs: tl.int64,
    RMS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, width = tl.program_id(0).to(tl.int64) + tl.zeros((1, 1), tl.int64), packs.to(tl.int64) * WIDTH
    eps = scalar(eps, out.dtype.element_ty)
    statistics = _wide_statistics(sums, grad_out, weight, row * width, width, eps, _lanes(COLUMNS, WIDTH), RMS)
    for i in tl.static_range(5):
        tl.store(out + 5 * row + i, statistics[i])


@triton.jit(do_not_specialize=_SCALARS)
def add_norm_backward_kernel(
    grad_out,
    grad_sum,
    sums,
    x,
    weight,
    x_bias,
    scale,
    wide_statistics,  # if a row does not fit in a tile
    for_x,
    for_residual,
    partials,  # of shape (slices, PARAMETERS, width)
    key_address: tl.int64,
    seed: tl.int64,
    offset: tl.int64,
    threshold: tl.int64,
    gain: tl.float64,
    eps: tl.float64,
    rows: tl.int64,
    packs: tl.int64,
    slab: tl.int64,
    inner: tl.int64,
    window_first: tl.int64,
    span0: tl.int64,
    skip0: tl.int64,
    span1: tl.int64,
    skip1: tl.int64,
    span2: tl.int64,
    skip2: tl.int64,
    slices: tl.int64,
    CUTS: tl.constexpr,
    SHAPE: tl.constexpr,
    RMS: tl.constexpr,
    INDEX: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARAMETERS: tl.constexpr,
):
    """A program takes one in every ``slices`` tiles down some columns, and keeps their sums for the parameters."""
    wide: tl.constexpr = tl.float64 if sums.dtype.element_ty == tl.float64 else tl.float32
    seed, offset = load_key(key_address, seed, offset, tl.zeros((), tl.int64), False)
    key = seed, offset, threshold, (window_first, span0, skip0, span1, skip1, span2, skip2)
    gain, eps, sizes = scalar(gain, wide), scalar(eps, wide), (slab.to(INDEX), inner.to(INDEX))
    width, rows, slices = packs.to(INDEX) * WIDTH, rows.to(INDEX), slices.to(INDEX)
    part, left = tl.program_id(0).to(INDEX), 0
    if wide_statistics is not None:
        part, left = part % slices, part // slices * COLUMNS
    column, pack = left + _lanes(COLUMNS, WIDTH), left + tl.arange(0, COLUMNS // WIDTH)[None, :] * WIDTH
    inside, per_column = column < width, 1 / width.to(wide)

    zero = tl.zeros((ROWS, COLUMNS), wide)
    for_weight, for_bias, for_x_bias, for_scale, top = zero, zero, zero, zero, part * ROWS
    while top < rows:
        row = top + tl.arange(0, ROWS)[:, None]
        first, live = row * width, (row < rows) & inside
        total, grad = _read(sums, first + column, live, 0.0, wide), _read(grad_out, first + column, live, 0.0, wide)
        weighted = grad * _read(weight, column, inside, 1.0, wide)
        if wide_statistics is None:
            pivot, factor, shift, along_ones, along_row = _statistics(total, weighted, live, per_column, eps, RMS)
        else:
            at = wide_statistics + 5 * row
            pivot, factor, shift = tl.load(at), tl.load(at + 1), tl.load(at + 2)
            along_ones, along_row = tl.load(at + 3), tl.load(at + 4)
        if ROWS > 1:  # with eps = 0, a row past the end would spoil the sums with NaN
            exists = row < rows
            factor, shift = tl.where(exists, factor, 0.0), tl.where(exists, shift, 0.0)
            along_row = tl.where(exists, along_row, 0.0)
        normalised = (total - pivot) * factor + shift
        for_weight, for_bias = for_weight + grad * normalised, for_bias + grad
        grad = (weighted - along_ones - normalised * along_row) * factor
        if grad_sum is not None:
            grad += _read(grad_sum, first + column, live, 0.0, wide)
        _write(for_residual, first + column, grad, live)
        grad *= _gains(key, gain, first, pack, sizes, CUTS, SHAPE, WIDTH)
        if x is not None:
            for_scale += grad * (_read(x, first + column, live, 0.0, wide) + _read(x_bias, column, inside, 0.0, wide))
        grad *= _read(scale, column, inside, 1.0, wide)
        for_x_bias += grad
        _write(for_x, first + column, grad, live)
        top += slices * ROWS

    terms = for_weight, for_bias, for_x_bias, for_scale
    for i in tl.static_range(PARAMETERS):
        at = partials + (part.to(tl.int64) * PARAMETERS + i) * width
        tl.store(at + column, tl.sum(terms[i], 0, keep_dims=True), inside)


@triton.jit(do_not_specialize=["slices"])
def add_slices_kernel(partials, out, slices: tl.int32, size, SLICES: tl.constexpr, COLUMNS: tl.constexpr):
    """Adds up rows of ``size`` partial sums in a fixed order, and rounds each total to the dtype of ``out``."""
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    sums, done = tl.zeros((SLICES, COLUMNS), partials.dtype.element_ty), slices * 0
    while done < slices:
        row = done + tl.arange(0, SLICES)[:, None].to(tl.int64)
        sums += tl.load(partials + row * size + column[None, :], (row < slices) & (column[None, :] < size), 0.0)
        done += SLICES
    _write(out, column, tl.sum(sums, 0), column < size)


def _tiling(
    geometry: Geometry, width: int, itemsize: int, drops: bool, rms: bool, most_warps: int
) -> tuple[tuple, dict[str, Any]]:
    """The sizes and the constants that both kernels take, for a sum with rows of this width."""
    _, size, repeat, inner, window = geometry
    shape = "none" if not drops else "full" if repeat == 1 else "runs" if inner == 1 else "rows"
    cuts = sum(map(bool, window[2::2])) if window else -1
    # A pack may not straddle rows or a window's cuts.
    lengths = reduce(or_, window[: 1 + 2 * cuts], width) if window and shape != "runs" else width
    pack = min(16 // itemsize, lengths & -lengths)
    in_warp = 32 * min(16, 4 * pack)
    columns = min(next_power_of_2(width), most_warps * in_warp)
    warps = max(_LEAST_WARPS, columns // in_warp)
    return (size // width, width // pack, repeat * inner, inner, *(window or NO_WINDOW)), {
        "CUTS": cuts,
        "SHAPE": shape,
        "RMS": rms,
        # Backward's loop ends up to a round of tiles past the last row.
        "INDEX": tl.int32 if size <= LARGEST_INT32_SIZE - _ELEMENTS_IN_FLIGHT else tl.int64,
        "WIDTH": pack,
        "ROWS": warps * in_warp // columns,
        "COLUMNS": columns,
        "num_warps": warps,
    }


@lru_cache(maxsize=1024)
def _planned_forward(geometry: Geometry, width: int, *facts: Any) -> tuple[Launcher, int, tuple, bool]:
    sizes, constants = _tiling(geometry, width, *facts, most_warps=_MOST_WARPS)  # type: ignore[misc]
    whole, programs = width <= constants["COLUMNS"], cdiv(geometry.size // width, constants["ROWS"])
    return launcher_for(add_norm_kernel, **constants, WHOLE=whole), programs, sizes, whole


def add_norm(
    x: Tensor, residual: Tensor | None, parameters: tuple, options: tuple, out: Tensor, total: Tensor | None
) -> None:
    (key, noise, geometry, rms, eps), like = options, x if residual is None else residual
    launch, programs, sizes, whole = _planned_forward(geometry, x.shape[-1], like.itemsize, noise.threshold != 0, rms)
    if total is None and not whole:
        total = like.new_empty(like.shape)
    numbers = *key_arguments(key), noise.threshold, noise.gain_z, eps, *sizes
    launch(programs, (x, residual, *parameters, out, total), numbers)


@lru_cache(maxsize=1024)
def _planned_backward(geometry: Geometry, width: int, count: int, *facts: Any) -> tuple:
    sizes, constants = _tiling(geometry, width, *facts)
    rows, across, wide_rows = geometry.size // width, cdiv(width, constants["COLUMNS"]), None
    if across > 1:
        shared = {name: constants[name] for name in ("RMS", "WIDTH", "COLUMNS", "num_warps")}
        wide_rows = launcher_for(wide_statistics_kernel, **shared), rows, width // constants["WIDTH"]
    # The slices depend on the shape alone, and are added up in a fixed order, so the gradients are deterministic.
    in_flight = cdiv(_ELEMENTS_IN_FLIGHT, constants["ROWS"] * constants["COLUMNS"] * across)
    slices = min(cdiv(rows, constants["ROWS"]), in_flight)
    launch = launcher_for(add_norm_backward_kernel, **constants, PARAMETERS=count)
    return launch, slices * across, (*sizes, slices), slices, wide_rows


_add_slices = launcher_for(add_slices_kernel, SLICES=_SUMMED_SLICES, COLUMNS=_SUMMED_COLUMNS)


def add_norm_backward(
    grad_out: Tensor,
    grad_sum: Tensor | None,
    total: Tensor,
    x: Tensor | None,
    parameters: tuple,
    options: tuple,
    results: tuple,
) -> None:
    (weight, _, x_bias, scale), (for_x, for_residual, for_parameters) = parameters, results
    (key, noise, geometry, rms, eps), dtype, width = options, total.dtype, total.shape[-1]
    count = 0 if for_parameters is None else for_parameters.shape[0]
    # With half the warps, each thread has registers for further parameters and their sums, or for a second dtype.
    is_mixed = grad_out.dtype != dtype or (for_x is not None and for_x.dtype != dtype)
    most_warps = _MOST_WARPS // (2 if count > 2 or scale is not None or is_mixed else 1)
    facts = dtype.itemsize, noise.threshold != 0, rms, most_warps
    launch, programs, sizes, slices, wide_rows = _planned_backward(geometry, width, count, *facts)
    statistics = None
    if wide_rows:
        launch_statistics, rows, packs = wide_rows
        statistics = total.new_empty((rows, 5), dtype=sum_dtype(dtype))
        launch_statistics(rows, (total, grad_out, weight, statistics), (eps, packs))
    partials = total.new_empty(slices * count * width, dtype=sum_dtype(dtype)) if count else None
    tensors = grad_out, grad_sum, total, x, weight, x_bias, scale, statistics, for_x, for_residual, partials
    launch(programs, tensors, (*key_arguments(key), noise.threshold, noise.gain_z, eps, *sizes))
    if count:
        _add_slices(cdiv(count * width, _SUMMED_COLUMNS), (partials, for_parameters), (slices, count * width))
