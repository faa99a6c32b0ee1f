"""The elementwise kernel in Triton. It follows csrc/cuda/noise.cuh."""

from functools import lru_cache, reduce
from operator import or_

import triton
import triton.language as tl
from torch import Tensor

from .._core.keys import Key
from .._core.layout import Geometry
from .._core.noise_kinds import Noise
from .activation import activate
from .launcher import Launcher, cdiv, key_arguments, launcher_for
from .stream import BERNOULLI, load_key, noise_values

_WARPS = 4
# Each thread has four 16-byte loads in flight.
_PACKS = _WARPS * 32 * 4
# Leaves room for the last tile to count past the end.
LARGEST_INT32_SIZE = 2**31 - 2**16
NO_WINDOW = (0, 1, 0, 1, 0, 1, 0)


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
def window_values(key, index, CUTS: tl.constexpr, DISTRIBUTION: tl.constexpr, WIDTH: tl.constexpr):
    """Values ``index + [0, WIDTH)`` of the call's mask, which may be a window of a larger one (dx::Window)."""
    seed, offset, threshold, window = key
    if CUTS >= 0:
        whole = index.to(tl.int64) + window[0]
        for cut in tl.static_range(CUTS):
            whole += (index // window[1 + 2 * cut].to(index.dtype)).to(tl.int64) * window[2 + 2 * cut]
        z = noise_values(seed, offset, threshold, whole, DISTRIBUTION, WIDTH)
    else:
        z = noise_values(seed, offset, threshold, index, DISTRIBUTION, WIDTH)
    return z


@triton.jit
def _mask(
    key, first, slab, inner, CUTS: tl.constexpr, DISTRIBUTION: tl.constexpr, SHAPE: tl.constexpr, WIDTH: tl.constexpr
):
    """The noise values of the packs that start at the elements ``first``."""
    if SHAPE == "full":
        z = window_values(key, first, CUTS, DISTRIBUTION, WIDTH)
    elif SHAPE == "rows":
        z = window_values(key, first // slab * inner + first % inner, CUTS, DISTRIBUTION, WIDTH)
    else:
        run = first // slab
        z = window_values(key, run, CUTS, DISTRIBUTION, 1)
        if WIDTH > 1:  # a run is at least as long as a pack, so a pack meets two at most
            z = _spread(z, window_values(key, run + 1, CUTS, DISTRIBUTION, 1), slab - first % slab, 0, 1, WIDTH)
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
    CUTS: tl.constexpr,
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

    z = _mask(key, first, slab, inner, CUTS, DISTRIBUTION, SHAPE, WIDTH)
    if DISTRIBUTION == BERNOULLI:
        scale, addend = tl.where(z, gain + gain_z, gain), tl.where(z, shift + shift_z, shift)
    else:
        z = z.to(gain.dtype)
        scale, addend = tl.fma(z, gain_z, gain), tl.fma(z, shift_z, shift)
    value, slope = activate(x, ACTIVATION)
    if BACKWARD:
        result = second * scale * slope
    elif other is not None:
        result = tl.fma(value, scale, second)
    else:
        result = tl.fma(value, scale, addend)
    tl.store(out_start + first + column, result.to(out_start.dtype.element_ty), live)


WINDOW = ["window_first", "span0", "skip0", "span1", "skip1", "span2", "skip2"]
_SIZES = ["samples", "size", "x_stride", "slab", "inner", "bias_size"]


# Scalars have fixed types and are not specialised, so no key, rate or size compiles the kernel again.
@triton.jit(do_not_specialize=["key_address", "seed", "offset", "threshold", *_SIZES, *WINDOW])
def noise_kernel(
    x,
    out,
    bias,
    other,
    key_address: tl.int64,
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
    window_first: tl.int64,
    span0: tl.int64,
    skip0: tl.int64,
    span1: tl.int64,
    skip1: tl.int64,
    span2: tl.int64,
    skip2: tl.int64,
    CUTS: tl.constexpr,  # of the window, or -1 without one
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
    seed, offset = load_key(key_address, seed, offset, sample, PER_SAMPLE)
    key = seed, offset, threshold, (window_first, span0, skip0, span1, skip1, span2, skip2)
    wide: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    affine = scalar(gain, wide), scalar(gain_z, wide), scalar(shift, wide), scalar(shift_z, wide)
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
        CUTS,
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
                CUTS,
                DISTRIBUTION,
                SHAPE,
                BACKWARD,
                ACTIVATION,
                1,
            )


@triton.jit
def scalar(value, dtype: tl.constexpr):
    return tl.full((), value, tl.float64).to(dtype)


@lru_cache(maxsize=1024)
def _planned(
    geometry: Geometry,
    distribution: int,
    per_sample: bool,
    itemsize: int,
    x_stride: int,
    bias_size: int,
    activation: str | None,
    backward: bool,
) -> tuple[Launcher, int, tuple[int, ...]]:
    """The launcher, the number of programs, and the numbers that follow the noise's terms."""
    samples, size, repeat, inner, window = geometry
    shape, width = "full" if repeat == 1 else "runs" if inner == 1 else "rows", 16 // itemsize
    # A pack may not straddle samples, rows of the mask or of the bias, a window's cuts, or more than two runs.
    lengths = bias_size | (size | x_stride if samples > 1 else 0) | (inner if shape == "rows" else 0)
    cuts = sum(map(bool, window[2::2])) if window else -1
    if window and shape != "runs":
        lengths = reduce(or_, window[: 1 + 2 * cuts], lengths)
    if lengths % width or (shape == "runs" and repeat < width):
        width = 1
    launcher = launcher_for(
        noise_kernel,
        CUTS=cuts,
        SEVERAL=samples > 1,
        PER_SAMPLE=per_sample,
        DISTRIBUTION=distribution,
        SHAPE=shape,
        BACKWARD=backward,
        ACTIVATION=activation,
        INDEX=tl.int32 if size <= LARGEST_INT32_SIZE else tl.int64,
        WIDTH=width,
        PACKS=_PACKS,
        RAGGED=size % width != 0,
        num_warps=_WARPS,
    )
    sizes = samples, size, x_stride, repeat * inner, inner, bias_size, *(window or NO_WINDOW)
    return launcher, cdiv(size, _PACKS * width) * samples, sizes


def noise(x: Tensor, out: Tensor, key: Key, terms: Noise, geometry: Geometry, fusion: tuple | None) -> None:
    bias, other, activation, backward = fusion or (None, None, None, False)
    launch, programs, sizes = _planned(
        geometry,
        terms.distribution,
        not isinstance(key, list) and key.dim() == 2,
        x.itemsize if other is None else max(x.itemsize, other.itemsize),
        x.stride(0) if geometry.samples > 1 else 0,
        0 if bias is None else bias.numel(),
        activation,
        backward,
    )
    launch(programs, (x, out, bias, other), key_arguments(key) + terms[1:] + sizes)
