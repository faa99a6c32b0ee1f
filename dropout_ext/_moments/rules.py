"""The mean and variance of single units after a layer, and how an activation changes the covariance between units."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import without_autocast
from ..functional._fast_dropout import deviation

Moments = tuple[Tensor, Tensor]
# For each unit, the first three coefficients of an activation's output in the orthonormal Hermite polynomials of its
# standardised normal input. Units whose inputs have correlation rho have covariance sum(rho^k c_k c_k') afterwards.
Series = tuple[Tensor, Tensor, Tensor]

# Beyond this many deviations a normal tail is below 1e-23.
_FAR = 10.0
# The sigmoid's integrals are sums over this many points, on a grid that depends on which side of _NARROW the input's
# standard deviation lies.
SIGMOID_POINTS, _NARROW = 33, 2.0


def _normal(ratio: Tensor) -> tuple[Tensor, Tensor]:
    """The standard normal distribution function and density."""
    return torch.erfc(ratio * -math.sqrt(0.5)) * 0.5, torch.exp(ratio * ratio * -0.5) * math.sqrt(0.5 / math.pi)


def relu_moments(mean: Tensor, variance: Tensor) -> Moments:
    """Exact for a normal input, in a form that does not subtract two large moments."""
    std = deviation(variance)
    ratio = (mean / std).clamp(-_FAR, _FAR)
    cdf, pdf = _normal(ratio)
    unit_mean = torch.addcmul(pdf, ratio, cdf)
    unit_variance = torch.addcmul(cdf, unit_mean, ratio - unit_mean).clamp_min(0)
    return torch.addcmul(std * pdf, mean, cdf).clamp_min(0), variance * unit_variance


def relu_series(mean: Tensor, variance: Tensor) -> Series:
    std = deviation(variance)
    ratio = (mean / std).clamp(-_FAR, _FAR)
    cdf, pdf = _normal(ratio)
    return std * cdf, std * pdf * math.sqrt(1 / 2), std * pdf * ratio * -math.sqrt(1 / 6)


def probit_sigmoid_moments(mean: Tensor, variance: Tensor) -> Moments:
    """Wang & Manning's approximation of the mean, and the variance that follows from it. Both are within 0.017.

    As sigmoid^2 = sigmoid - sigmoid', the second moment is the mean less its slope. Unlike the paper's separate
    fit, this gives an exact input no variance.
    """
    log_shrink = torch.log1p(variance * (math.pi / 8)) * -0.5
    out = torch.sigmoid(mean * log_shrink.exp())
    return out, out * (out - 1) * log_shrink.expm1()


def _grid(like: Tensor, reach: float) -> Tensor:
    return torch.linspace(-reach, reach, SIGMOID_POINTS, dtype=like.dtype, device=like.device)


def _narrow_sigmoid(mean: Tensor, variance: Tensor) -> list[Tensor]:
    """Sums over values of the normal input, on which the sigmoid varies slowly."""
    z = _grid(mean, 8.0)
    weights, std = (z * z * -0.5).softmax(0), deviation(variance).clamp_max(_NARROW)
    centre, step = mean[..., None], std[..., None] * z
    # This equals (sigmoid(centre + step) - sigmoid(centre)) / std, and keeps its digits however small the step is.
    change = (-step).expm1() * (centre + step).sigmoid() * ((-mean).sigmoid() / -std)[..., None]
    polynomials = torch.stack([torch.ones_like(z), z, (z * z - 1) / math.sqrt(2), z * (z * z - 3) / math.sqrt(6)], 1)
    shift, *series = (change @ (weights[:, None] * polynomials)).unbind(-1)
    spread = (change * change) @ weights - shift * shift
    return [mean.sigmoid() + std * shift, variance * spread.clamp_min(0), *(std * term for term in series)]


def _wide_sigmoid(mean: Tensor, variance: Tensor) -> list[Tensor]:
    """The sigmoid is a step at a logistic threshold, so this sums a step's exact moments over thresholds."""
    threshold = _grid(mean, 16.0)
    below = threshold.sigmoid()
    weights = F.normalize(below * (-threshold).sigmoid(), 1, 0)
    # A positive mean is mirrored, so that the variance is never the difference of two numbers near 1.
    sign = torch.where(mean > 0, -1, 1).to(mean.dtype)
    ratio = ((sign * mean)[..., None] - threshold) / deviation(variance).clamp_min(_NARROW)[..., None]
    ratio = ratio.clamp(-_FAR, _FAR)
    cdf, pdf = _normal(ratio)
    first, second = cdf @ weights, cdf @ (2 * below * weights)  # sigmoid^2 is a step at the larger of two thresholds
    return [
        (1 - sign) / 2 + sign * first,
        (second - first * first).clamp_min(0),
        pdf @ weights,
        (ratio * pdf) @ weights * sign * -math.sqrt(1 / 2),
        ((ratio * ratio - 1) * pdf) @ weights * math.sqrt(1 / 6),
    ]


def sigmoid_moments_and_series(mean: Tensor, variance: Tensor) -> tuple[Moments, Series]:
    """By numerical integration, which keeps small variances accurate too."""
    with without_autocast(mean):
        is_narrow = variance <= _NARROW**2
        both = zip(_narrow_sigmoid(mean, variance), _wide_sigmoid(mean, variance), strict=True)
        out, out_variance, first, second, third = (torch.where(is_narrow, *pair) for pair in both)
    return (out, out_variance), (first, second, third)


def activated_covariance(covariance: Tensor, variance: Tensor, out_variance: Tensor, series: Series) -> Tensor:
    """The covariance of activations of jointly normal inputs. Its last two dimensions are the others' last."""
    scale = deviation(variance).reciprocal()
    rho = (covariance * scale[..., None] * scale[..., None, :]).clamp(-1, 1)
    # The variance that three terms leave over makes a fourth, so that units that are copies of each other stay so.
    rest = deviation(out_variance - sum(term * term for term in series))
    out = rest[..., None] * rest[..., None, :] * rho
    for term in reversed(series):
        out = torch.addcmul(out, term[..., None], term[..., None, :]) * rho
    return out
