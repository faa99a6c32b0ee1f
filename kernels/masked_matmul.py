"""Tensor-core matmuls that mask the weight, or its gradient, in registers. They are meant for few rows.

The weight is (outputs, columns), and ``columns`` is a multiple of 8, so that each row starts a Philox block. Each
shape of weight is compiled once.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .stream import BERNOULLI, load_key, noise_values

_SCALARS = ["seed", "offset", "threshold", "rows"]


@triton.jit
def _masked(tile, key, first_output, first_column, columns):
    seed, offset, threshold = key
    output = first_output + tl.arange(0, tile.shape[0])[:, None]
    first = output * columns + first_column + 8 * tl.arange(0, tile.shape[1] // 8)[None, :]
    kept = noise_values(seed, offset, threshold, first, BERNOULLI, 8)
    return (tile.to(tl.float32) * kept.to(tl.float32)).to(tile.dtype)  # multiplied, so that a dropped NaN stays NaN


@triton.jit
def _dot(a, b, sums, TF32: tl.constexpr):
    """Unless TF32 is allowed, NVIDIA's tensor cores reach float32's precision in three passes."""
    if is_cuda():
        sums = tl.dot(a, b, sums, input_precision="tf32" if TF32 else "tf32x3")
    else:
        sums = tl.dot(a, b, sums, input_precision="ieee")
    return sums


@triton.jit
def _tile(matrix, height, width, top, left, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to a tile of a dense matrix, and which of them lie inside it."""
    row, column = top + tl.arange(0, HEIGHT)[:, None].to(tl.int64), left + tl.arange(0, WIDTH)[None, :]
    return matrix + row * width + column, (row < height) & (column < width)


@triton.jit
def _load(matrix, height, width, top, left, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    pointers, live = _tile(matrix, height, width, top, left, HEIGHT, WIDTH)
    return tl.load(pointers, live, 0.0)


@triton.jit(do_not_specialize=_SCALARS, do_not_specialize_on_alignment=["keys", "bias"])
def masked_matmul_kernel(
    x,
    weight,
    bias,
    out,
    keys,
    seed: tl.int64,
    offset: tl.int64,
    threshold: tl.int64,
    gain: tl.float32,
    rows: tl.int32,
    outputs: tl.constexpr,
    columns: tl.constexpr,
    BACKWARD: tl.constexpr,  # x is grad_out, and the result is the gradient for x
    TF32: tl.constexpr,
    ROWS: tl.constexpr,  # all of them, so that each mask is drawn once
    TILE: tl.constexpr,  # of the result's columns
    STEP: tl.constexpr,  # of the sum
):
    seed, offset = load_key(keys, seed, offset, tl.zeros((), tl.int64), False)
    key = seed, offset, threshold
    own = tl.program_id(0).to(tl.int64) * TILE
    width: tl.constexpr = columns if BACKWARD else outputs
    depth: tl.constexpr = outputs if BACKWARD else columns

    sums = tl.zeros((ROWS, TILE), tl.float32)
    for step in range((depth + STEP - 1) // STEP):
        start = step * STEP + tl.zeros((), tl.int64)
        if BACKWARD:
            weights = _masked(_load(weight, outputs, columns, start, own, STEP, TILE), key, start, own, columns)
        else:
            weights = _masked(_load(weight, outputs, columns, own, start, TILE, STEP), key, own, start, columns).T
        sums = _dot(_load(x, rows, depth, 0, start, ROWS, STEP), weights, sums, TF32)

    sums *= gain
    if bias is not None:
        sums += _load(bias, 1, width, 0, own, 1, TILE).to(tl.float32)
    pointers, live = _tile(out, rows, width, 0, own, ROWS, TILE)
    tl.store(pointers, sums.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=_SCALARS, do_not_specialize_on_alignment=["keys"])
def masked_outer_kernel(
    grad_out,
    x,
    out,
    keys,
    seed: tl.int64,
    offset: tl.int64,
    threshold: tl.int64,
    gain: tl.float32,
    rows: tl.int32,
    outputs: tl.constexpr,
    columns: tl.constexpr,
    TF32: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
):
    """The weight's gradient, written once."""
    seed, offset = load_key(keys, seed, offset, tl.zeros((), tl.int64), False)
    program, tiles = tl.program_id(0).to(tl.int64), (columns + TILE - 1) // TILE
    top, left = program // tiles * TILE, program % tiles * TILE
    grads, values = _load(grad_out, rows, outputs, 0, top, ROWS, TILE), _load(x, rows, columns, 0, left, ROWS, TILE)
    sums = _dot(grads.T, values, tl.zeros((TILE, TILE), tl.float32), TF32) * gain
    pointers, live = _tile(out, outputs, columns, top, left, TILE, TILE)
    tl.store(pointers, _masked(sums.to(out.dtype.element_ty), (seed, offset, threshold), top, left, columns), live)
