"""The random stream for Triton kernels (see docs/stream.md).

Kernels work on tensors of shape [packs, WIDTH], a pack being the WIDTH consecutive elements of one thread.
Philox runs on [packs, 1], and the selects that spread its words over a pack fold away when compiled.
"""

import triton
import triton.language as tl

BERNOULLI = tl.constexpr(0)
GAUSSIAN = tl.constexpr(1)


@triton.jit
def load_key(keys, seed, offset, sample, PER_SAMPLE: tl.constexpr):
    """The key of a sample: from memory if ``keys`` is a pointer, else from the two words."""
    if PER_SAMPLE:
        seed = tl.load(keys + 2 * sample)
        offset = tl.load(keys + 2 * sample + 1)
    else:
        if keys is not None:
            seed = tl.load(keys)
            offset = tl.load(keys + 1)
        offset = offset.to(tl.int64) + sample
    return seed.to(tl.int64), offset


@triton.jit
def philox(seed, offset, block):
    """The four words of each block."""
    zero = tl.zeros(block.shape, tl.uint32)
    k0, k1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    c0, c1 = zero + offset.to(tl.uint32), zero + (offset >> 32).to(tl.uint32)
    c2, c3 = block.to(tl.uint32), (block.to(tl.uint64) >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        # One wide multiplication, where tl.philox has a high one and a low one.
        first, second = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
        c0, c2 = (second >> 32).to(tl.uint32) ^ c1 ^ k0, (first >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = second.to(tl.uint32), first.to(tl.uint32)
        k0 = tl.add(k0, 0x9E3779B9, sanitize_overflow=False)
        k1 = tl.add(k1, 0xBB67AE85, sanitize_overflow=False)
    return c0, c1, c2, c3


@triton.jit
def _place(first, PER_BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    """Where each element of a pack lies in its block."""
    column = tl.arange(0, WIDTH)[None, :]
    return column if WIDTH >= PER_BLOCK else (first & (PER_BLOCK - WIDTH)).to(tl.int32) | column


@triton.jit
def draws(seed, offset, first, WIDTH: tl.constexpr):
    """The 32-bit draws of elements ``first + [0, WIDTH)``; ``first`` is a multiple of WIDTH <= 8."""
    w0, w1, w2, w3 = philox(seed, offset, first >> 3)
    place = _place(first, 8, WIDTH)
    word = tl.where((place & 4) != 0, tl.where((place & 2) != 0, w3, w2), tl.where((place & 2) != 0, w1, w0))
    return tl.where((place & 1) != 0, (word << 16) | (word >> 16), word)


@triton.jit
def _gaussians(seed, offset, first, WIDTH: tl.constexpr):
    w0, w1, w2, w3 = philox(seed, offset, first >> 2)
    if WIDTH == 8:
        v0, v1, v2, v3 = philox(seed, offset, (first >> 2) + 1)
        later = tl.arange(0, WIDTH)[None, :] >= 4
        w0, w1 = tl.where(later, v0, w0), tl.where(later, v1, w1)
        w2, w3 = tl.where(later, v2, w2), tl.where(later, v3, w3)
    place = _place(first, 4, WIDTH)
    radial, angular = tl.where((place & 2) != 0, w2, w0), tl.where((place & 2) != 0, w3, w1)
    radius = tl.sqrt(-2.0 * tl.log(((radial >> 8) + 1).to(tl.float32) * 2.0**-24))
    # Half a turn is split off, since it only flips the sign. These are the fits of csrc/cpu/elements.h;
    # tl.sin would add a range reduction that needs local memory.
    flip = tl.add(angular, 0x40000000, sanitize_overflow=False) & 0x80000000
    t = ((angular ^ flip).to(tl.int32, bitcast=True) >> 8).to(tl.float32) * 2.0**-24
    s = t * t
    cos = (((56.2423804 * s - 85.2403305) * s + 64.9345906) * s - 19.7391714) * s + 0.999999953
    sin = t * ((((39.7109181 * s - 76.5749923) * s + 81.6022312) * s - 41.3416775) * s + 6.28318527)
    return tl.where(flip != 0, -radius, radius) * tl.where((place & 1) != 0, sin, cos)


@triton.jit
def noise_values(seed, offset, threshold, first, DISTRIBUTION: tl.constexpr, WIDTH: tl.constexpr):
    """Noise values ``first + [0, WIDTH)``: float32, or for Bernoulli whether each element is kept."""
    if DISTRIBUTION == GAUSSIAN:
        z = _gaussians(seed, offset, first, WIDTH)
    elif DISTRIBUTION == BERNOULLI:
        z = draws(seed, offset, first, WIDTH) >= threshold.to(tl.uint32)
    else:
        z = (draws(seed, offset, first, WIDTH) >> 8).to(tl.float32) * 2.0**-24
    return z
