"""DropConnect with a mask for each row, in Triton. It follows csrc/cuda/dropconnect.cuh."""

import triton
import triton.language as tl
from torch import Tensor

from .._core.keys import Key
from .launcher import cdiv, key_arguments, start
from .stream import BERNOULLI, load_key, noise_values

_SCALARS = ["key_address", "seed", "offset", "threshold", "slices", "rows", "outputs", "owners", "steps"]
_SCALARS += ["owner_stride", "step_stride"]
# A tile is 16 masks by 32 blocks: four runs of Philox in flight for each of 128 threads.
_MASKS, _BLOCKS = 16, 32


@triton.jit
def _kept(seed, offset, threshold, pair, block, columns):
    """Eight columns for each ``block`` of the masks of the (row, output) pairs numbered ``pair``."""
    return noise_values(seed, offset, threshold, (pair * (columns // 8 + 1) + block) * 8, BERNOULLI, 8)


@triton.jit
def _program_and_slice(slices):
    """Both share the grid's first axis, since the others end at 65,535."""
    return tl.program_id(0).to(tl.int64) // slices, tl.program_id(0).to(tl.int64) % slices


@triton.jit
def _halves(tile):
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def _columns(tile):
    """Columns i, i + 8, i + 16, ... for each i below 8."""
    even, odd = _halves(tile)
    evens, odds = _halves(even), _halves(odd)
    a, b, c, d = _halves(evens[0]), _halves(odds[0]), _halves(evens[1]), _halves(odds[1])
    return a[0], b[0], c[0], d[0], a[1], b[1], c[1], d[1]


@triton.jit(do_not_specialize=_SCALARS, do_not_specialize_on_alignment=["bias", "out"])
def dropconnect_kernel(
    x,
    weight,
    bias,
    out,
    key_address: tl.int64,
    seed: tl.int64,
    offset: tl.int64,
    threshold: tl.int64,
    gain: tl.float64,
    slices: tl.int64,
    rows: tl.int64,
    outputs: tl.int64,
    columns,  # specialised, since rows that start aligned allow wide loads
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    wide: tl.constexpr = out.dtype.element_ty
    seed, offset = load_key(key_address, seed, offset, tl.zeros((), tl.int64), False)
    program, part = _program_and_slice(slices)
    tiles = tl.cdiv(outputs, OUTPUTS)
    pair = tl.arange(0, ROWS * OUTPUTS)[:, None]
    row, output = program // tiles * ROWS + pair // OUTPUTS, program % tiles * OUTPUTS + pair % OUTPUTS
    live = (row < rows) & (output < outputs)
    pair = row * outputs + output

    sums = tl.zeros((ROWS * OUTPUTS, BLOCKS * 8), wide)
    first = part * BLOCKS
    while first * 8 < columns:
        column = tl.multiple_of(first, BLOCKS) * 8 + tl.arange(0, BLOCKS * 8)[None, :]
        values = tl.load(x + row * columns + column, live & (column < columns), 0.0).to(wide)
        weights = tl.load(weight + output * columns + column, live & (column < columns), 0.0).to(wide)
        kept = _kept(seed, offset, threshold, pair, first + tl.arange(0, BLOCKS)[None, :], columns)
        sums += weights * kept.to(wide) * values  # multiplied, so that a dropped NaN stays NaN
        first += BLOCKS * slices
    result = tl.sum(sums, 1, keep_dims=True)
    if bias is not None:
        kept_bias = noise_values(seed, offset, threshold, pair * (columns // 8 + 1) * 8 + columns, BERNOULLI, 1)
        is_first = part + 0 * output == 0  # Triton 3.9's interpreter cannot broadcast a scalar's comparison
        result += tl.load(bias + output, live & is_first, 0.0).to(wide) * kept_bias.to(wide)
    tl.store(out + part * rows * outputs + pair, result * tl.full((), gain, tl.float64).to(wide), live)


@triton.jit(do_not_specialize=_SCALARS, do_not_specialize_on_alignment=["grad_out", "last_column"])
def dropconnect_gradient_kernel(
    grad_out,
    factors,
    out,
    last_column,
    key_address: tl.int64,
    seed: tl.int64,
    offset: tl.int64,
    threshold: tl.int64,
    gain: tl.float64,
    slices: tl.int64,
    owners: tl.int64,
    steps: tl.int64,
    owner_stride: tl.int64,  # in (row, output) pairs
    step_stride: tl.int64,
    columns,
    OWNERS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """Either gradient.

    For x, owners are rows and steps are outputs, with the weight as ``factors``. For the weight it is the other
    way round, and ``last_column`` takes the bias's gradient.
    """
    wide: tl.constexpr = out.dtype.element_ty
    seed, offset = load_key(key_address, seed, offset, tl.zeros((), tl.int64), False)
    program, part = _program_and_slice(slices)
    tiles = tl.cdiv(columns // 8 + 1, BLOCKS)
    owner = program // tiles * OWNERS + tl.arange(0, OWNERS)[:, None]
    block = program % tiles * BLOCKS + tl.arange(0, BLOCKS)[None, :]

    steps_per_slice = tl.cdiv(steps, slices)
    step = part * steps_per_slice
    end = tl.minimum(steps, step + steps_per_slice)
    # Each column of a block has a sum of its own. Side by side in one tensor, they would take the loads' layout,
    # and each mask would pass through shared memory.
    zero = tl.zeros((OWNERS, BLOCKS), wide)
    sums = zero, zero, zero, zero, zero, zero, zero, zero
    while step < end:
        pair = owner * owner_stride + step * step_stride
        grad = tl.load(grad_out + pair, owner < owners, 0.0).to(wide)
        kept = _columns(_kept(seed, offset, threshold, pair, block, columns))
        updated = ()
        for i in tl.static_range(8):
            values = tl.load(factors + step * columns + block * 8 + i, block * 8 + i < columns, 1.0).to(wide)
            updated += (sums[i] + tl.where(kept[i], grad, grad * 0) * values,)  # type: ignore[assignment]
        sums = updated  # type: ignore[assignment]
        step += 1

    row = part * owners + owner
    for i in tl.static_range(8):
        result, column = sums[i] * tl.full((), gain, tl.float64).to(wide), block * 8 + i
        tl.store(out + row * columns + column, result, (owner < owners) & (column < columns))
        if last_column is not None:
            tl.store(last_column + row + 0 * column, result, (owner < owners) & (column == columns))


def dropconnect(
    x: Tensor, weight: Tensor, bias: Tensor | None, key: Key, threshold: int, gain: float, out: Tensor
) -> None:
    slices, rows, outputs = out.shape
    # A slice shorter than a tile would leave threads idle, so the result is cut to fewer of them.
    used = min(slices, cdiv(x.shape[1], 8 * _BLOCKS))
    if used < slices:
        out.resize_(used, rows, outputs)
    tile_rows = 4 if rows >= 4 else 1
    start(
        dropconnect_kernel,
        cdiv(rows, tile_rows) * cdiv(outputs, _MASKS // tile_rows) * used,
        (x, weight, bias, out),
        *(*key_arguments(key), threshold, gain, used, rows, outputs, x.shape[1]),
        ROWS=tile_rows,
        OUTPUTS=_MASKS // tile_rows,
        BLOCKS=_BLOCKS,
        num_warps=out.element_size(),  # 8 for float64
    )


def dropconnect_backward(
    grad_out: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    key: Key,
    threshold: int,
    gain: float,
    for_x: Tensor | None,
    for_weight: Tensor | None,
    for_bias: Tensor | None,
) -> None:
    rows, outputs = grad_out.shape
    for factors, out, last_column, axes in (
        (weight, for_x, None, (rows, outputs, outputs, 1)),
        (x, for_weight, for_bias, (outputs, rows, 1, outputs)),
    ):
        if out is not None:
            slices, owners, columns = out.shape
            start(
                dropconnect_gradient_kernel,
                cdiv(owners, _MASKS) * cdiv(columns // 8 + 1, _BLOCKS) * slices,
                (grad_out, factors, out, last_column),
                *(*key_arguments(key), threshold, gain, slices, *axes, columns),
                OWNERS=_MASKS,
                BLOCKS=_BLOCKS,
            )
