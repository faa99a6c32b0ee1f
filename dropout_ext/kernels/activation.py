"""The activations that fuse with dropout, for Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """The value and the slope. A caller uses one, and the compiler drops the other."""
    if ACTIVATION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(x * 0.70710678118654752)
        value, slope = x * cdf, cdf + x * tl.exp(-0.5 * x * x) * 0.39894228040143268
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh u) / 2 is sigmoid(2 u).
        s = tl.sigmoid(x * 1.5957691216057308 * (1 + 0.044715 * x * x))
        value, slope = x * s, s + x * s * (1 - s) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    elif ACTIVATION == "silu":
        s = tl.sigmoid(x)
        value, slope = x * s, s + x * s * (1 - s)
    else:
        value, slope = x, 1.0
    return value, slope
