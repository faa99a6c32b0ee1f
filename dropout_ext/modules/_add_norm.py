"""The step that ends a transformer's sublayer, as one module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import functional as DF
from .._core.checks import check_count, check_p
from .._ops.add_norm import check_eps
from ..functional._add_norm import LAYER_NORM_EPS, check_norm
from ._held_rates import HoldsOneRate


class DropoutAddNorm(HoldsOneRate):
    """``norm(residual + dropout((input + x_bias) * scale))`` in one pass each way. See `functional.dropout_add_norm`.

    It loads the state dict of an ``nn.LayerNorm`` or ``nn.RMSNorm``.

    Args:
        width: The size of the last dimension, over which the norm is taken.
        p: The drop probability.
        norm: ``"layer"`` or ``"rms"``.
        eps: Added to the variance, or to the mean square. The default is that of ``nn.LayerNorm`` or ``nn.RMSNorm``.
        bias: Whether the norm has a bias. By default a layer norm has one and an RMS norm does not.
        layer_scale: If given, the module has a parameter ``scale`` that starts at this value.
        shared_dims: The mask repeats along these. All but the first give DropPath.
        return_sum: Whether to return the sum too, which is the next residual of a pre-norm model.

    Example:
        >>> end = dx.DropoutAddNorm(64, 0.1)
        >>> x = torch.randn(8, 64)
        >>> y = end(torch.nn.Linear(64, 64)(x), x)
    """

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None

    def __init__(
        self,
        width: int,
        p: float = 0.5,
        *,
        norm: str = "layer",
        eps: float | None = None,
        bias: bool | None = None,
        layer_scale: float | None = None,
        shared_dims: Sequence[int] = (),
        return_sum: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_count("width", width, 1)
        check_p(p)
        check_norm(norm)
        if eps is not None:
            check_eps(eps)
        elif norm == "layer":
            eps = LAYER_NORM_EPS
        super().__init__()
        self.dropout_rate = nn.Dropout(p)
        self.width, self.norm, self.eps, self.layer_scale = width, norm, eps, layer_scale
        self.shared_dims, self.return_sum = tuple(shared_dims), return_sum
        present = {"weight": True, "bias": norm == "layer" if bias is None else bias, "scale": layer_scale is not None}
        for name, wanted in present.items():
            values = torch.empty(width, device=device, dtype=dtype)
            setattr(self, name, nn.Parameter(values) if wanted else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1.0), (self.bias, 0.0), (self.scale, self.layer_scale)):
            if parameter is not None and value is not None:
                nn.init.constant_(parameter, value)

    # The residual has no default, since `SequenceParallel` drops every positional argument but the first.
    def forward(self, input: Tensor, residual: Tensor | None, x_bias: Tensor | None = None) -> Any:  # type: ignore[override]
        return self._call(input, residual, x_bias)

    def _compute(self, input: Tensor, residual: Tensor | None, x_bias: Tensor | None) -> Any:
        return DF.dropout_add_norm(
            input,
            residual,
            self.weight,
            self.bias,
            self.p,
            self.training,
            norm=self.norm,
            eps=self.eps,
            x_bias=x_bias,
            scale=self.scale,
            shared_dims=self.shared_dims,
            return_sum=self.return_sum,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.width}, p={self.p}, norm={self.norm!r}, eps={self.eps}, bias={self.bias is not None}, "
            f"layer_scale={self.layer_scale}, shared_dims={self.shared_dims}, return_sum={self.return_sum}"
        )
