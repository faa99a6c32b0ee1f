import torch
from torch import Generator, Tensor

from .._core.checks import check_beside, check_p, sum_dtype
from .._ops.fused import activate, check_activation, fuse
from .._ops.noise_call import can_fuse
from ._overridable import overridable
from ._standard import dropout


def _in_one_dtype(x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Under autocast the bias follows ``x``, as it would have inside the linear layer that made ``x``."""
    if x.is_floating_point() and bias.is_floating_point():
        follows = bias.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type)
        if not follows:
            x = x.to(torch.float64 if torch.float64 in (x.dtype, bias.dtype) else sum_dtype(x.dtype))
        bias = bias.to(x.dtype)
    return x, bias


@overridable
def fused_dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """``residual + dropout(activation(x + bias))`` in one pass each way. Each part is optional.

    Mixed dtypes are promoted as in that expression. Under autocast the bias takes the dtype of ``x``, as it would have
    inside the linear layer.

    Args:
        x: Usually the output of a linear layer without its bias.
        p, training, key, generator: As for `dropout`.
        bias: Has the size of the last dimension of ``x``.
        activation: ``"relu"``, ``"gelu"``, ``"gelu_tanh"`` or ``"silu"``.
        residual: Has the shape of ``x``.

    Example:
        >>> x, linear = torch.randn(8, 64), nn.Linear(64, 64)
        >>> y = DF.fused_dropout(x @ linear.weight.T, 0.1, bias=linear.bias, activation="gelu", residual=x)
    """
    check_p(p)
    check_activation(activation)
    for name, part in (("bias", bias), ("residual", residual)):
        if part is not None and not x.is_nested:
            check_beside(name, part, x, x.shape if name == "residual" else x.shape[-1:] or (1,))
    if bias is not None and bias.dtype != x.dtype:
        x, bias = _in_one_dtype(x, bias)

    fusable = training and p != 0 and can_fuse(x, bias, residual)
    if not fusable or x.dim() == 0 or x.numel() == 0 or (bias is None and residual is None and activation is None):
        out = dropout(activate(x, bias, activation), p, training, key=key, generator=generator)
        return out if residual is None else residual + out
    return fuse(x, bias, residual, p, activation, key, generator)
