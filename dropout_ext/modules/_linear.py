"""Linear layers with noise of their own. Their state dicts are those of ``nn.Linear``."""

import torch
from torch import Tensor, nn

from .. import functional as DF
from .._core.checks import check_p, check_strength
from ._base import LeafModule

Device = torch.device | str | int | None


class DropConnectLinear(LeafModule, nn.Linear):
    """``nn.Linear`` that drops connections in training. See `functional.dropconnect_linear`."""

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
        super().__init__(in_features, out_features, _checked_flag(bias), device, dtype)
        self.p, self.per_example = p, per_example

    def _compute(self, input: Tensor) -> Tensor:
        return DF.dropconnect_linear(input, self.weight, self.bias, self.p, self.training, per_example=self.per_example)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, p={self.p}, per_example={self.per_example}"


class FastDropoutLinear(LeafModule, nn.Linear):
    """Dropout and then ``nn.Linear``, as normal noise on the output. See `functional.fast_dropout_linear`."""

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
        super().__init__(in_features, out_features, _checked_flag(bias), device, dtype)
        self.p = p

    def _compute(self, input: Tensor) -> Tensor:
        return DF.fast_dropout_linear(input, self.weight, self.bias, self.p, self.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, p={self.p}"


def _checked_flag(bias: bool) -> bool:
    if isinstance(bias, float):
        raise TypeError(f"the third argument is bias, True or False, but got {bias}; pass the rate as p={bias}")
    return bias
