import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from .._core.checks import check_strength
from .._moments import deviation, dropout_variance, linear_variance, widened
from ._extra import gaussian_noise
from ._overridable import overridable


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
    """Normal samples with the mean and variance that each output of ``F.linear(dropout(x, p), weight, bias)`` has."""
    check_strength("gaussian", p)
    mean = F.linear(x, weight, bias)
    if not training or p == 0:
        return mean
    std = deviation(linear_variance(dropout_variance(widened(x.to(mean.dtype)), None, p), weight))
    z = gaussian_noise(std.new_zeros(std.shape), 1.0, key=key, generator=generator)
    return torch.addcmul(mean, std, z).to(mean.dtype)
