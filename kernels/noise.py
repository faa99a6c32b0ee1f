"""The elementwise kernel in Triton. It follows csrc/cuda/noise.cuh."""

import triton
import triton.language as tl

from .activation import activate
from .stream import BERNOULLI, load_key, noise_values


@triton.jit
def _spread(current, following, left, START: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr):
    """Columns START, START + STEP, ... of packs whose first ``left`` elements are ``current``."""
    if STEP == WIDTH:
        z = tl.where(left > START, current, following)
    else:
        even = _spread(current, following, left, START, 2 * STEP, WIDTH)
        z = tl.interleave(even, _spread(current, following, left, START + STEP, 2 * STEP, WIDTH))
    return z


@triton.jit
def _mask(key, first, slab, inner, DISTRIBUTION: tl.constexpr, SHAPE: tl.constexpr, WIDTH: tl.constexpr):
    """The noise values of the packs that start at the elements ``first``."""
    seed, offset, threshold = key
    if SHAPE == "full":
        z = noise_values(seed, offset, threshold, first, DISTRIBUTION, WIDTH)
    elif SHAPE == "rows":
        z = noise_values(seed, offset, threshold, first // slab * inner + first % inner, DISTRIBUTION, WIDTH)
    else:
        run = first // slab
        z = noise_values(seed, offset, threshold, run, DISTRIBUTION, 1)
        if WIDTH > 1:  # a run is at least as long as a pack, so a pack meets two at most
            following = noise_values(seed, offset, threshold, run + 1, DISTRIBUTION, 1)
            z = _spread(z, following, slab - first % slab, 0, 1, WIDTH)
    return z


@triton.jit
def _process(
    pointers,
    bias,
    other,
    first,
    live,
    key,
    affine,
    sizes,
    DISTRIBUTION: tl.constexpr,
    SHAPE: tl.constexpr,
    BACKWARD: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
):
    x_start, out_start = pointers
    gain, gain_z, shift, shift_z = affine
    slab, inner, bias_packs = sizes
    column = tl.arange(0, WIDTH)[None, :]
    x = tl.load(x_start + first + column, live).to(gain.dtype)
    if bias is not None:
        x += tl.load(bias + first // WIDTH % bias_packs * WIDTH + column, live).to(gain.dtype)
    if other is not None:
        second = tl.load(other + first + column, live).to(gain.dtype)

    z = _mask(key, first, slab, inner, DISTRIBUTION, SHAPE, WIDTH)
    if DISTRIBUTION == BERNOULLI:
        scale, addend = tl.where(z, gain + gain_z, gain), tl.where(z, shift + shift_z, shift)
    else:
        scale, addend = gain + gain_z * z, shift + shift_z * z
    value, slope = activate(x, ACTIVATION)
    if BACKWARD:
        result = second * scale * slope
    elif other is not None:
        result = value * scale + second
    else:
        result = value * scale + addend
    tl.store(out_start + first + column, result.to(out_start.dtype.element_ty), live)


# Scalars have fixed types and are not specialised, so no key, rate or size compiles the kernel again.
@triton.jit(
    do_not_specialize=[
        "seed",
        "offset",
        "threshold",
        "samples",
        "size",
        "x_stride",
        "slab",
        "inner",
        "bias_size",
    ],
    do_not_specialize_on_alignment=["keys"],
)
def noise_kernel(
    x,
    out,
    bias,
    other,
    keys,
    seed: tl.int64,
    offset: tl.int64,
    threshold: tl.int64,
    gain: tl.float64,
    gain_z: tl.float64,
    shift: tl.float64,
    shift_z: tl.float64,
    samples: tl.int32,
    size: tl.int64,
    x_stride: tl.int64,
    slab: tl.int64,  # repeat * inner
    inner: tl.int64,
    bias_size: tl.int64,
    SEVERAL: tl.constexpr,  # samples > 1
    PER_SAMPLE: tl.constexpr,
    DISTRIBUTION: tl.constexpr,
    SHAPE: tl.constexpr,
    BACKWARD: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INDEX: tl.constexpr,  # the integer type that counts within a sample
    WIDTH: tl.constexpr,  # elements in a pack; with several samples it divides size and x_stride
    PACKS: tl.constexpr,  # packs in a tile
    RAGGED: tl.constexpr,  # WIDTH does not divide size
):
    # Neighbouring programs take the same tile of different samples, so a fanned-out x leaves DRAM once.
    program, count = tl.program_id(0).to(tl.uint32), samples.to(tl.uint32) if SEVERAL else tl.full((), 1, tl.uint32)
    tile, sample = (program // count).to(INDEX), (program % count).to(tl.int64)
    seed, offset = load_key(keys, seed, offset, sample, PER_SAMPLE)
    key = seed, offset, threshold
    wide: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    affine = _scalar(gain, wide), _scalar(gain_z, wide), _scalar(shift, wide), _scalar(shift_z, wide)
    # Whole packs are counted and multiplied back, which tells the compiler that each starts aligned.
    pointers = x + sample * (x_stride // WIDTH) * WIDTH, out + sample * (size // WIDTH) * WIDTH
    packs = (size // WIDTH).to(INDEX)

    pack = tile * PACKS + tl.arange(0, PACKS)[:, None]
    sizes = slab.to(INDEX), inner.to(INDEX), (bias_size // WIDTH).to(INDEX)
    _process(
        pointers,
        bias,
        other,
        pack * WIDTH,
        pack < packs,
        key,
        affine,
        sizes,
        DISTRIBUTION,
        SHAPE,
        BACKWARD,
        ACTIVATION,
        WIDTH,
    )
    if RAGGED:  # noqa: SIM102 (the outer test is made when compiling)
        if tile == 0:
            rest = packs * WIDTH + tl.arange(0, WIDTH)[:, None]
            _process(
                pointers,
                bias,
                other,
                rest,
                rest < size,
                key,
                affine,
                sizes,
                DISTRIBUTION,
                SHAPE,
                BACKWARD,
                ACTIVATION,
                1,
            )


@triton.jit
def _scalar(value, dtype: tl.constexpr):
    return tl.full((), value, tl.float64).to(dtype)
