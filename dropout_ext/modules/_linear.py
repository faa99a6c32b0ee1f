"""Linear layers with noise of their own. Their state dicts are those of ``nn.Linear``."""

import torch
from torch import Tensor, nn

from .. import functional as DF
from .._core.checks import check_p, check_strength
from ._held_rates import HoldsOneRate
from ._noisy_weights import NoisyWeights

Device = torch.device | str | int | None


class _NoisyLinear(NoisyWeights, HoldsOneRate, nn.Linear):
    def __init__(
        self, in_features: int, out_features: int, bias: bool, p: float, device: Device, dtype: torch.dtype | None
    ) -> None:
        if isinstance(bias, float):
            raise TypeError(f"the third argument is bias, True or False, but got {bias}; pass the rate as p={bias}")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.dropout_rate = nn.Dropout(p)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, p={self.p}"


class DropConnectLinear(_NoisyLinear):
    """A linear layer that drops connections in training (Wan et al. 2013). In eval mode it is ``nn.Linear``.

    Each weight is zeroed with probability ``p``, and the others are divided by ``1 - p``. No mask is stored.

    Args:
        in_features, out_features, bias, device, dtype: As for ``nn.Linear``, whose state dict this layer has.
        p: The probability of dropping a connection.
        per_example: If true, each row of the input has its own mask over the weight and the bias, as in the paper.
            If false, each call draws one mask over the weight, which is cheaper.

    Example:
        >>> layer = dx.DropConnectLinear(64, 32, p=0.5)
        >>> layer(torch.randn(8, 64)).shape
        torch.Size([8, 32])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        p: float = 0.5,
        *,
        per_example: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_p(p)
        super().__init__(in_features, out_features, bias, p, device, dtype)
        self.per_example = per_example

    def _compute(self, input: Tensor) -> Tensor:
        return DF.dropconnect_linear(input, self.weight, self.bias, self.p, self.training, per_example=self.per_example)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, per_example={self.per_example}"


class FastDropoutLinear(_NoisyLinear):
    """Dropout followed by a linear layer, approximated as normal noise on the output (Wang & Manning 2013).

    In training, each output is drawn from a normal distribution with the mean and variance that dropout on the input
    would give it. In eval mode the layer is ``nn.Linear``.

    Args:
        in_features, out_features, bias, device, dtype: As for ``nn.Linear``, whose state dict this layer has.
        p: The drop probability of the dropout that the noise stands for. It has to be below 1.

    Example:
        >>> layer = dx.FastDropoutLinear(64, 32, p=0.2)
        >>> layer(torch.randn(8, 64)).shape
        torch.Size([8, 32])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        p: float = 0.5,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_strength("gaussian", p)
        super().__init__(in_features, out_features, bias, p, device, dtype)

    def _compute(self, input: Tensor) -> Tensor:
        return DF.fast_dropout_linear(input, self.weight, self.bias, self.p, self.training)
