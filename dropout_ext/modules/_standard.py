"""Subclasses of PyTorch's six dropout modules, and two that stay on in eval mode.

`convert` makes one of these by changing a module's class, so they need no state of their own. TorchScript
compiles only the branch of ``forward`` that calls PyTorch's function.
"""

from collections.abc import Sequence
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn
from torch.jit import is_scripting

from .. import functional as DF
from ..functional._standard import check_mode
from ._base import LeafModule
from ._stays_on import StaysOn


class Dropout(LeafModule, nn.Dropout):
    """``nn.Dropout`` on fused kernels. ``shared_dims`` and ``mode`` are as for `functional.dropout`."""

    shared_dims = cast(tuple[int, ...], ())  # TorchScript cannot read that annotation
    mode = "upscale_in_train"
    _stays_on = False
    __constants__ = ["p", "inplace", "_stays_on"]  # noqa: RUF012 (TorchScript reads it)

    def __init__(
        self,
        p: float = 0.5,
        inplace: bool = False,
        *,
        shared_dims: Sequence[int] = (),
        mode: str = "upscale_in_train",
    ) -> None:
        super().__init__(p, inplace)
        check_mode(mode)
        self.shared_dims = tuple(shared_dims)
        self.mode = mode

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return F.dropout(input, self.p, self.training or self._stays_on, self.inplace)
        else:
            return self._compute(input) if type(input) is Tensor else self._call(input)

    def _compute(self, input: Tensor) -> Tensor:
        on = self.training or self._stays_on
        return DF.dropout(input, self.p, on, self.inplace, shared_dims=self.shared_dims, mode=self.mode)

    def _has_extras(self) -> bool:
        return self.shared_dims != () or self.mode != "upscale_in_train"

    def __prepare_scriptable__(self) -> "Dropout":
        if self._has_extras():
            raise RuntimeError(f"TorchScript has no dropout with shared_dims or mode: {self}")
        return self

    def extra_repr(self) -> str:
        extras = f", shared_dims={self.shared_dims}, mode={self.mode!r}" if self._has_extras() else ""
        return super().extra_repr() + extras


class MCDropout(StaysOn, Dropout):
    """Dropout that stays on in eval mode."""


class Dropout1d(LeafModule, nn.Dropout1d):
    """``nn.Dropout1d`` on fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return F.dropout1d(input, self.p, self.training, self.inplace)
        else:
            return self._compute(input) if type(input) is Tensor else self._call(input)

    def _compute(self, input: Tensor) -> Tensor:
        return DF.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(LeafModule, nn.Dropout2d):
    """``nn.Dropout2d`` on fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return F.dropout2d(input, self.p, self.training, self.inplace)
        else:
            return self._compute(input) if type(input) is Tensor else self._call(input)

    def _compute(self, input: Tensor) -> Tensor:
        return DF.dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(LeafModule, nn.Dropout3d):
    """``nn.Dropout3d`` on fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return F.dropout3d(input, self.p, self.training, self.inplace)
        else:
            return self._compute(input) if type(input) is Tensor else self._call(input)

    def _compute(self, input: Tensor) -> Tensor:
        return DF.dropout3d(input, self.p, self.training, self.inplace)


class AlphaDropout(LeafModule, nn.AlphaDropout):
    """``nn.AlphaDropout`` on fused kernels. Like that module, it ignores ``inplace``."""

    _stays_on = False
    __constants__ = ["p", "inplace", "_stays_on"]  # noqa: RUF012 (TorchScript reads it)

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return F.alpha_dropout(input, self.p, self.training or self._stays_on)
        else:
            return self._compute(input) if type(input) is Tensor else self._call(input)

    def _compute(self, input: Tensor) -> Tensor:
        return DF.alpha_dropout(input, self.p, self.training or self._stays_on)


class MCAlphaDropout(StaysOn, AlphaDropout):
    """Alpha dropout that stays on in eval mode."""


class FeatureAlphaDropout(LeafModule, nn.FeatureAlphaDropout):
    """``nn.FeatureAlphaDropout`` on fused kernels. Like that module, it ignores ``inplace``."""

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return F.feature_alpha_dropout(input, self.p, self.training)
        else:
            return self._compute(input) if type(input) is Tensor else self._call(input)

    def _compute(self, input: Tensor) -> Tensor:
        return DF.feature_alpha_dropout(input, self.p, self.training)
