"""The random stream for Triton kernels (see docs/stream.md).

Kernels work on tensors of shape [packs, WIDTH], a pack being the WIDTH consecutive elements of one thread.
Philox runs on [packs, 1]. Its results are spread over a pack by interleaving, and as late as possible, which keeps
them in their thread: with selects, Triton 3.6 sends them through shared memory.
"""

import triton
import triton.language as tl

BERNOULLI = tl.constexpr(0)
GAUSSIAN = tl.constexpr(1)


@triton.jit
def load_key(address, seed, offset, sample, PER_SAMPLE: tl.constexpr):
    """The key of a sample: from memory if ``address`` is not 0, else from the two words."""
    seed, offset = seed.to(tl.int64), offset.to(tl.int64)
    if address != 0:
        words = address.to(tl.int64).to(tl.pointer_type(tl.int64)) + (2 * sample if PER_SAMPLE else 0)
        seed, offset = tl.load(words), tl.load(words + 1)
    return seed.to(tl.uint64), offset.to(tl.uint64) + (0 if PER_SAMPLE else sample.to(tl.uint64))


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
def _in_turn(a, b, c, d):
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def _pack(even, odd, first, WIDTH: tl.constexpr):
    return tl.interleave(even, odd) if WIDTH > 1 else tl.where((first & 1) != 0, odd, even)


@triton.jit
def draws(seed, offset, first, WIDTH: tl.constexpr):
    """The 32-bit draws of elements ``first + [0, WIDTH)``; ``first`` is a multiple of WIDTH <= 8."""
    w0, w1, w2, w3 = philox(seed, offset, first >> 3)
    if WIDTH == 8:
        word = _in_turn(w0, w1, w2, w3)
    else:
        front, back = tl.where((first & 4) != 0, w2, w0), tl.where((first & 4) != 0, w3, w1)
        word = tl.interleave(front, back) if WIDTH == 4 else tl.where((first & 2) != 0, back, front)
    return _pack(word, (word << 16) | (word >> 16), first, WIDTH)


@triton.jit
def _gaussian_pair(radial, angular):
    """Box-Muller, with the polynomials of csrc/noise_math.h and csrc/cpu/elements.h.

    Triton's own functions take several times the instructions, and its sine needs local memory.
    """
    bits = ((radial >> 8) + 1).to(tl.float32).to(tl.int32, bitcast=True) - 0x3F3504F3
    f = ((bits & 0x007FFFFF) + 0x3F3504F3).to(tl.float32, bitcast=True) - 1
    ratio = (((-0.10359786 * f + 0.162718571) * f - 0.171948036) * f + 0.198947739) * f - 0.249740107
    ratio = ((ratio * f + 0.333350141) * f - 0.500002376) * f + 1
    radius = tl.sqrt((24 - (bits >> 23)).to(tl.float32) * 1.38629436 - 2 * f * ratio)

    # Half a turn is split off, since it only flips the sign.
    flip = tl.add(angular, 0x40000000, sanitize_overflow=False) & 0x80000000
    radius = (radius.to(tl.uint32, bitcast=True) ^ flip).to(tl.float32, bitcast=True)
    t = ((angular ^ flip).to(tl.int32, bitcast=True) >> 8).to(tl.float32) * 2.0**-24
    s = t * t
    cos = (((56.2423804 * s - 85.2403305) * s + 64.9345906) * s - 19.7391714) * s + 0.999999953
    sin = t * ((((39.7109181 * s - 76.5749923) * s + 81.6022312) * s - 41.3416775) * s + 6.28318527)
    return radius * cos, radius * sin


@triton.jit
def _gaussians(seed, offset, first, WIDTH: tl.constexpr):
    w0, w1, w2, w3 = philox(seed, offset, first >> 2)
    if WIDTH <= 2:
        even, odd = _gaussian_pair(tl.where((first & 2) != 0, w2, w0), tl.where((first & 2) != 0, w3, w1))
    else:
        z0, z1 = _gaussian_pair(w0, w1)
        z2, z3 = _gaussian_pair(w2, w3)
        if WIDTH == 4:
            even, odd = tl.interleave(z0, z2), tl.interleave(z1, z3)
        else:
            w0, w1, w2, w3 = philox(seed, offset, (first >> 2) + 1)
            z4, z5 = _gaussian_pair(w0, w1)
            z6, z7 = _gaussian_pair(w2, w3)
            even, odd = _in_turn(z0, z2, z4, z6), _in_turn(z1, z3, z5, z7)
    return _pack(even, odd, first, WIDTH)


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
