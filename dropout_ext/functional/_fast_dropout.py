"""Fast dropout (Wang & Manning 2013), and the variances that moment propagation shares with it."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from .._core.checks import check_strength, without_autocast
from ._extra import gaussian_noise
from ._overridable import overridable
from ._redrawn import check_readable

# Keeps the root's gradient finite, even after a division by the root.
_LEAST_VARIANCE = 1e-30


def with_room_to_square(x: Tensor) -> Tensor:
    """``x`` in a type whose range holds its square."""
    return x.float() if x.dtype == torch.float16 else x


def deviation(variance: Tensor) -> Tensor:
    return variance.clamp_min(_LEAST_VARIANCE).sqrt()


def linear_variance(variance: Tensor, weight: Tensor, bias_variance: Tensor | None = None) -> Tensor:
    """The variance of a linear layer's output for independent inputs, in the dtype of theirs."""
    with without_autocast(variance):
        weight = weight.to(variance.dtype)
        return F.linear(variance, weight * weight, None if bias_variance is None else bias_variance.to(variance.dtype))


def added_by_dropout(mean: Tensor, variance: Tensor | None, p: float) -> Tensor:
    """What inverted dropout adds to a unit's variance. None stands for an exact input."""
    return (mean * mean if variance is None else torch.addcmul(variance, mean, mean)) * (p / (1 - p))


@overridable
def fast_dropout_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    p: float = 0.5,
    training: bool = True,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Normal samples with the mean and variance that each output of ``F.linear(dropout(x, p), weight, bias)`` has.

    The mean is ``W x + b`` and the variance ``W^2 x^2 p / (1 - p)``, with the squares taken elementwise.

    Args:
        x, weight, bias: As for ``F.linear``.
        p: The drop probability of the dropout that the noise stands for. It has to be below 1.
        training: If false, the result is ``F.linear(x, weight, bias)``.
        key: Fixes the noise; see `make_key`.
        generator: Takes the place of PyTorch's default generator.

    Example:
        >>> DF.fast_dropout_linear(torch.randn(8, 64), torch.randn(32, 64), p=0.2).shape
        torch.Size([8, 32])
    """
    check_strength("gaussian", p)
    check_readable(x, weight, bias)
    mean = F.linear(x, weight, bias)
    if not training or p == 0:
        return mean
    std = deviation(linear_variance(added_by_dropout(with_room_to_square(x.to(mean.dtype)), None, p), weight))
    z = gaussian_noise(std.new_zeros(std.shape), 1.0, key=key, generator=generator)
    return torch.addcmul(mean, std, z).to(mean.dtype)
