"""Means and variances through one layer, for independent inputs (Wang & Manning 2013)."""

import math
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

Moments = tuple[Tensor, Tensor]

# Keeps the root's gradient finite, even after a division by the root.
_LEAST_VARIANCE = 1e-30
# Beyond this many deviations a normal tail is below 1e-23.
_FAR = 10.0


def widened(x: Tensor) -> Tensor:
    """``x`` in a type whose range holds its square."""
    return x.float() if x.dtype == torch.float16 else x


def deviation(variance: Tensor) -> Tensor:
    return variance.clamp_min(_LEAST_VARIANCE).sqrt()


def linear_variance(variance: Tensor, weight: Tensor, bias_variance: Tensor | None = None) -> Tensor:
    """The variance of a linear layer's output, in the dtype of its input's."""
    with nullcontext() if variance.is_meta else torch.autocast(variance.device.type, enabled=False):
        weight = weight.to(variance.dtype)
        return F.linear(variance, weight * weight, None if bias_variance is None else bias_variance.to(variance.dtype))


def dropout_variance(mean: Tensor, variance: Tensor | None, p: float) -> Tensor:
    """The variance after inverted dropout, which keeps the mean. None stands for an exact input."""
    odds = p / (1 - p)
    own = mean * mean * odds
    return own if variance is None else own.add(variance, alpha=1 + odds)


def relu_moments(mean: Tensor, variance: Tensor) -> Moments:
    """Exact for a normal input, in a form that does not subtract two large moments."""
    std = deviation(variance)
    ratio = (mean / std).clamp(-_FAR, _FAR)
    cdf = torch.erfc(ratio * -math.sqrt(0.5)) * 0.5
    pdf = torch.exp(ratio * ratio * -0.5) * math.sqrt(0.5 / math.pi)
    unit_mean = torch.addcmul(pdf, ratio, cdf)
    unit_variance = torch.addcmul(cdf, unit_mean, ratio - unit_mean).clamp_min(0)
    return torch.addcmul(std * pdf, mean, cdf).clamp_min(0), variance * unit_variance


def sigmoid_moments(mean: Tensor, variance: Tensor) -> Moments:
    """The probit approximation of the mean, and the variance that follows from it.

    As sigmoid^2 = sigmoid - sigmoid', the second moment is the mean less its slope. Unlike the paper's separate
    fit, this gives an exact input no variance.
    """
    log_shrink = torch.log1p(variance * (math.pi / 8)) * -0.5
    out = torch.sigmoid(mean * log_shrink.exp())
    return out, out * (out - 1) * log_shrink.expm1()
