"""Tensor-core matmuls that mask the weight, or its gradient, in registers. They are meant for few rows.

The weight is (outputs, columns), and ``columns`` is a multiple of 8, so that each row starts a Philox block. Each
shape of weight is compiled once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from .._core.keys import Key
from .launcher import cdiv, key_arguments, next_power_of_2, start
from .stream import BERNOULLI, load_key, noise_values

_SCALARS = ["key_address", "seed", "offset", "threshold", "rows"]
# Narrow tiles spread few rows over more multiprocessors. Tensor cores take no side below 16.
_LEAST_SIDE, _STEP_BYTES, _OUTER_TILE = 16, 256, 64


@triton.jit
def _masked(tile, key, first_output, first_column, columns):
    seed, offset, threshold = key
    output = first_output + tl.arange(0, tile.shape[0])[:, None]
    first = output * columns + first_column + 8 * tl.arange(0, tile.shape[1] // 8)[None, :]
    kept = noise_values(seed, offset, threshold, first, BERNOULLI, 8)
    return (tile.to(tl.float32) * kept.to(tl.float32)).to(tile.dtype)  # multiplied, so that a dropped NaN stays NaN


@triton.jit
def dot(a, b, sums, TF32: tl.constexpr):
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


@triton.jit(do_not_specialize=_SCALARS, do_not_specialize_on_alignment=["bias"])
def masked_matmul_kernel(
    x,
    weight,
    bias,
    out,
    key_address: tl.int64,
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
    seed, offset = load_key(key_address, seed, offset, tl.zeros((), tl.int64), False)
    key = seed, offset, threshold
    own = tl.program_id(0).to(tl.int64) * TILE
    width: tl.constexpr = columns if BACKWARD else outputs
    depth: tl.constexpr = outputs if BACKWARD else columns

    sums = tl.zeros((ROWS, TILE), tl.float32)
    for step in range((depth + STEP - 1) // STEP):
        first = step * STEP + tl.zeros((), tl.int64)
        if BACKWARD:
            weights = _masked(_load(weight, outputs, columns, first, own, STEP, TILE), key, first, own, columns)
        else:
            weights = _masked(_load(weight, outputs, columns, own, first, TILE, STEP), key, own, first, columns).T
        sums = dot(_load(x, rows, depth, 0, first, ROWS, STEP), weights, sums, TF32)

    sums *= gain
    if bias is not None:
        sums += _load(bias, 1, width, 0, own, 1, TILE).to(tl.float32)
    pointers, live = _tile(out, rows, width, 0, own, ROWS, TILE)
    tl.store(pointers, sums.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=_SCALARS)
def masked_outer_kernel(
    grad_out,
    x,
    out,
    key_address: tl.int64,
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
    seed, offset = load_key(key_address, seed, offset, tl.zeros((), tl.int64), False)
    program, tiles = tl.program_id(0).to(tl.int64), (columns + TILE - 1) // TILE
    top, left = program // tiles * TILE, program % tiles * TILE
    grads, values = _load(grad_out, rows, outputs, 0, top, ROWS, TILE), _load(x, rows, columns, 0, left, ROWS, TILE)
    sums = dot(grads.T, values, tl.zeros((TILE, TILE), tl.float32), TF32) * gain
    pointers, live = _tile(out, outputs, columns, top, left, TILE, TILE)
    tl.store(pointers, _masked(sums.to(out.dtype.element_ty), (seed, offset, threshold), top, left, columns), live)


def _constants(like: Tensor, outputs: int, columns: int) -> dict[str, Any]:
    tf32 = like.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    rows = max(_LEAST_SIDE, next_power_of_2(len(like)))
    return {"outputs": outputs, "columns": columns, "TF32": tf32, "ROWS": rows}


def masked_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    key: Key,
    threshold: int,
    gain: float,
    out: Tensor,
    backward: bool = False,
) -> None:
    start(
        masked_matmul_kernel,
        cdiv(out.shape[1], _LEAST_SIDE),
        (x, weight, bias, out),
        *(*key_arguments(key), threshold, gain, len(x)),
        **_constants(x, *weight.shape),
        BACKWARD=backward,
        TILE=_LEAST_SIDE,
        STEP=_STEP_BYTES // x.element_size(),
    )


def masked_matmul_backward(
    grad_out: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    key: Key,
    threshold: int,
    gain: float,
    for_x: Tensor | None,
    for_weight: Tensor | None,
) -> None:
    if weight is not None and for_x is not None:
        masked_matmul(grad_out, weight, None, key, threshold, gain, for_x, backward=True)
    if for_weight is not None:
        outputs, columns = for_weight.shape
        start(
            masked_outer_kernel,
            cdiv(outputs, _OUTER_TILE) * cdiv(columns, _OUTER_TILE),
            (grad_out, x, for_weight),
            *(*key_arguments(key), threshold, gain, len(grad_out)),
            **_constants(grad_out, outputs, columns),
            TILE=_OUTER_TILE,
        )
