"""The kinds of noise, each as a distribution and an affine map."""

import math
from functools import lru_cache
from typing import NamedTuple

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


def check_p(p: float) -> None:
    """Raises the exception types that PyTorch's dropout does."""
    if not 0.0 <= p <= 1.0:
        error = RuntimeError if math.isnan(p) else ValueError
        raise error(f"dropout probability has to be between 0 and 1, but got {p}")


def check_count(name: str, value: int, least: int) -> None:
    """For a number of samples, which the kernels count in 32 bits."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} has to be an integer, but got {value!r}")
    if not least <= value < 2**31:
        raise ValueError(f"{name} has to be in [{least}, 2**31), but got {value}")


def check_strength(kind: str, p: float) -> None:
    """Checks ``p`` as `noise_of` reads it for this kind."""
    if kind == "gaussian_noise":
        if not 0.0 <= p < math.inf:
            raise ValueError(f"std has to be finite and not negative, but got {p}")
        return
    check_p(p)
    if p == 1 and kind in ("gaussian", "uniform"):
        raise ValueError(f"{kind} dropout has variance p / (1 - p), so p has to be below 1, but got {p}")
