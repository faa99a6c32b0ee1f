"""The kinds of noise, each as a distribution and an affine map."""

import math
from functools import lru_cache
from typing import NamedTuple

from .checks import check_strength

BERNOULLI, GAUSSIAN, UNIFORM = range(3)  # dx::Distribution

# Minus the value that SELU saturates at.
_SATURATION = 1.7580993408473766


class Noise(NamedTuple):
    """``out = x * (gain + gain_z * z) + (shift + shift_z * z)`` for noise values ``z``.

    ``z`` is 0 (dropped) or 1, standard normal, or uniform on [0, 1). The default shift is -0.0 because
    adding it changes nothing, not even the sign of a zero.
    """

    distribution: int
    threshold: int
    gain: float
    gain_z: float
    shift: float = -0.0
    shift_z: float = -0.0


def _bernoulli(p: float, kept_gain: float, shift: float = -0.0, shift_z: float = -0.0) -> Noise:
    return Noise(BERNOULLI, int(p * 2**32), 0.0, kept_gain, shift, shift_z)


@lru_cache(maxsize=256)
def noise_of(kind: str, p: float) -> Noise:
    """The noise for a drop probability ``p``; for ``"gaussian_noise"``, ``p`` is the standard deviation."""
    check_strength(kind, p)
    if kind == "gaussian_noise":
        return Noise(GAUSSIAN, 0, 1.0, 0.0, 0.0, p)
    q = 1.0 - p
    if q == 0:
        return _bernoulli(0.0, 0.0)  # a threshold of 2^32 would not fit in a word
    if kind == "bernoulli":
        return _bernoulli(p, 1 / q)
    if kind == "unscaled":
        return _bernoulli(p, 1.0)
    if kind == "gaussian":
        return Noise(GAUSSIAN, 0, 1.0, math.sqrt(p / q))
    if kind == "uniform":
        half_width = math.sqrt(3 * p / q)
        return Noise(UNIFORM, 0, 1 - half_width, 2 * half_width)
    gain = 1 / math.sqrt((_SATURATION**2 * p + 1) * q)
    if kind == "alpha":
        return _bernoulli(p, gain, -_SATURATION * gain * q, _SATURATION * gain)
    if kind == "alpha_gradient":
        return _bernoulli(p, gain)
    raise ValueError(f"unknown noise kind {kind!r}")


def gradient_kind(kind: str) -> str | None:
    """The kind with the same gain and no shift, which maps gradients and tangents. None is the identity."""
    return None if kind == "gaussian_noise" else "alpha_gradient" if kind == "alpha" else kind
