"""Modules for the noise that PyTorch has none for."""

from collections.abc import Sequence

from torch import Tensor, nn

from .. import functional as DF
from .._core.checks import check_p, check_strength
from .._ops.fused import check_activation
from ._base import LeafModule
from ._held_rates import HoldsOneRate


class _ScalingNoise(LeafModule, nn.Dropout):
    _kind: str

    def __init__(self, p: float, inplace: bool, shared_dims: Sequence[int]) -> None:
        check_strength(self._kind, p)
        super().__init__(p, inplace)
        self.shared_dims = tuple(shared_dims)

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}, shared_dims={self.shared_dims}"


class GaussianDropout(_ScalingNoise):
    """In training, multiplies by normal noise with mean 1 and variance ``p / (1 - p)``."""

    _kind = "gaussian"

    def __init__(self, p: float = 0.5, inplace: bool = False, *, shared_dims: Sequence[int] = ()) -> None:
        super().__init__(p, inplace, shared_dims)

    def _compute(self, input: Tensor) -> Tensor:
        return DF.gaussian_dropout(input, self.p, self.training, self.inplace, shared_dims=self.shared_dims)


class UniformDropout(_ScalingNoise):
    """In training, multiplies by uniform noise with mean 1 and variance ``p / (1 - p)``."""

    _kind = "uniform"

    def __init__(self, p: float = 0.25, inplace: bool = False, *, shared_dims: Sequence[int] = ()) -> None:
        super().__init__(p, inplace, shared_dims)

    def _compute(self, input: Tensor) -> Tensor:
        return DF.uniform_dropout(input, self.p, self.training, self.inplace, shared_dims=self.shared_dims)


class GaussianNoise(LeafModule):
    """In training, adds normal noise with standard deviation ``std``."""

    def __init__(self, std: float = 0.1, inplace: bool = False, *, shared_dims: Sequence[int] = ()) -> None:
        super().__init__()
        check_strength("gaussian_noise", std)
        self.std, self.inplace, self.shared_dims = std, inplace, tuple(shared_dims)

    def _compute(self, input: Tensor) -> Tensor:
        return DF.gaussian_noise(input, self.std, self.training, self.inplace, shared_dims=self.shared_dims)

    def extra_repr(self) -> str:
        return f"std={self.std}, inplace={self.inplace}, shared_dims={self.shared_dims}"


class DropPath(LeafModule, nn.Dropout):
    """Stochastic depth: in training, zeroes whole examples. See `functional.drop_path`."""

    scale_by_keep = True

    def __init__(self, p: float = 0.5, *, scale_by_keep: bool = True, inplace: bool = False) -> None:
        check_p(p)
        super().__init__(p, inplace)
        self.scale_by_keep = scale_by_keep

    def _compute(self, input: Tensor) -> Tensor:
        return DF.drop_path(input, self.p, self.training, scale_by_keep=self.scale_by_keep, inplace=self.inplace)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.scale_by_keep else ", scale_by_keep=False")


class FusedDropout(HoldsOneRate):
    """``residual + dropout(activation(input + bias))`` in one pass each way. See `functional.fused_dropout`."""

    def __init__(self, p: float = 0.5, activation: str | None = None) -> None:
        super().__init__()
        check_p(p)
        check_activation(activation)
        self.dropout_rate, self.activation = nn.Dropout(p), activation

    def forward(self, input: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
        return self._call(input, bias, residual)

    def _compute(self, input: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        return DF.fused_dropout(input, self.p, self.training, bias=bias, activation=self.activation, residual=residual)

    def extra_repr(self) -> str:
        return f"p={self.p}, activation={self.activation!r}"
