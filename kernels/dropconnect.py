"""DropConnect with a mask for each row, in Triton. It follows csrc/cuda/dropconnect.cuh."""

import triton
import triton.language as tl

from .stream import BERNOULLI, load_key, noise_values

_SCALARS = ["seed", "offset", "threshold", "rows", "outputs", "owners", "steps", "owner_stride", "step_stride"]


@triton.jit
def _kept(seed, offset, threshold, pair, block, columns):
    """Eight columns for each ``block`` of the masks of the (row, output) pairs numbered ``pair``."""
    return noise_values(seed, offset, threshold, (pair * (columns // 8 + 1) + block) * 8, BERNOULLI, 8)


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


@triton.jit(do_not_specialize=_SCALARS, do_not_specialize_on_alignment=["keys", "bias", "out"])
def dropconnect_kernel(
    x,
    weight,
    bias,
    out,
    keys,
    seed: tl.int64,
    offset: tl.int64,
    threshold: tl.int64,
    gain: tl.float64,
    rows: tl.int64,
    outputs: tl.int64,
    columns,  # specialised, since rows that start aligned allow wide loads
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    wide: tl.constexpr = out.dtype.element_ty
    seed, offset = load_key(keys, seed, offset, tl.zeros((), tl.int64), False)
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(outputs, OUTPUTS)
    pair = tl.arange(0, ROWS * OUTPUTS)[:, None]
    row, output = program // tiles * ROWS + pair // OUTPUTS, program % tiles * OUTPUTS + pair % OUTPUTS
    live = (row < rows) & (output < outputs)
    pair = row * outputs + output

    sums = tl.zeros((ROWS * OUTPUTS, BLOCKS * 8), wide)
    start = tl.zeros((), tl.int64)
    while start * 8 < columns:
        column = tl.multiple_of(start, BLOCKS) * 8 + tl.arange(0, BLOCKS * 8)[None, :]
        values = tl.load(x + row * columns + column, live & (column < columns), 0.0).to(wide)
        weights = tl.load(weight + output * columns + column, live & (column < columns), 0.0).to(wide)
        kept = _kept(seed, offset, threshold, pair, start + tl.arange(0, BLOCKS)[None, :], columns)
        sums += weights * kept.to(wide) * values  # multiplied, so that a dropped NaN stays NaN
        start += BLOCKS
    result = tl.sum(sums, 1, keep_dims=True)
    if bias is not None:
        kept_bias = noise_values(seed, offset, threshold, pair * (columns // 8 + 1) * 8 + columns, BERNOULLI, 1)
        result += tl.load(bias + output, live, 0.0).to(wide) * kept_bias.to(wide)
    tl.store(out + pair, result * tl.full((), gain, tl.float64).to(wide), live)


@triton.jit(do_not_specialize=_SCALARS, do_not_specialize_on_alignment=["keys", "grad_out", "last_column"])
def dropconnect_gradient_kernel(
    grad_out,
    factors,
    out,
    last_column,
    keys,
    seed: tl.int64,
    offset: tl.int64,
    threshold: tl.int64,
    gain: tl.float64,
    owners: tl.int64,
    steps: tl.int64,
    owner_stride: tl.int64,  # in (row, output) pairs
    step_stride: tl.int64,
    columns,
    OWNERS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """Either gradient; the grid's second axis counts the slices of each sum.

    For x, owners are rows and steps are outputs, with the weight as ``factors``. For the weight it is the other
    way round, and ``last_column`` takes the bias's gradient.
    """
    wide: tl.constexpr = out.dtype.element_ty
    seed, offset = load_key(keys, seed, offset, tl.zeros((), tl.int64), False)
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(columns // 8 + 1, BLOCKS)
    owner = program // tiles * OWNERS + tl.arange(0, OWNERS)[:, None]
    block = program % tiles * BLOCKS + tl.arange(0, BLOCKS)[None, :]

    steps_per_slice = tl.cdiv(steps, tl.num_programs(1))
    step = tl.program_id(1) * steps_per_slice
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

    row = tl.program_id(1) * owners + owner
    for i in tl.static_range(8):
        result, column = sums[i] * tl.full((), gain, tl.float64).to(wide), block * 8 + i
        tl.store(out + row * columns + column, result, (owner < owners) & (column < columns))
        if last_column is not None:
            tl.store(last_column + row + 0 * column, result, (owner < owners) & (column == columns))
