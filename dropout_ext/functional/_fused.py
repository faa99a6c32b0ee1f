import torch
from torch import Generator, Tensor

from .._activations import activate, check_activation
from .._noise import check_p
from .._route import apply_fused, belongs_to_torch
from ._overridable import overridable
from ._standard import dropout


def _check_part(name: str, part: Tensor, x: Tensor, shape: torch.Size) -> None:
    if not isinstance(part, Tensor):
        raise TypeError(f"{name} has to be a Tensor, but got {type(part).__name__}")
    if part.shape != shape or (name == "bias" and x.dim() == 0):
        raise ValueError(f"{name} has shape {tuple(part.shape)} but x has {tuple(x.shape)}")
    if part.device != x.device:
        raise ValueError(f"{name} is on {part.device} but x is on {x.device}")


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
    """``residual + dropout(activation(x + bias))`` in one pass each way; each part is optional.

    ``bias`` has the size of the last dimension of ``x``, and ``residual`` the shape of ``x``. ``activation``
    is ``"relu"``, ``"gelu"``, ``"gelu_tanh"`` or ``"silu"``. Mixed dtypes are promoted, as in that expression.
    """
    check_p(p)
    check_activation(activation)
    dtype, fusable = x.dtype, training and p != 0 and not belongs_to_torch(x)
    for name, part in (("bias", bias), ("residual", residual)):
        if part is not None and not x.is_nested:
            _check_part(name, part, x, x.shape[-1:] if name == "bias" else x.shape)
            dtype = torch.promote_types(dtype, part.dtype)
            fusable = fusable and not belongs_to_torch(part)

    if not fusable or x.numel() == 0 or (bias is None and residual is None and activation is None):
        out = dropout(activate(x, bias, activation), p, training, key=key, generator=generator)
        return out if residual is None else residual + out
    if x.dtype != dtype:
        x = x.to(dtype)
    if bias is not None and bias.dtype != dtype:
        bias = bias.to(dtype)
    if residual is not None and residual.dtype != dtype:
        residual = residual.to(dtype)
    return apply_fused(x, bias, residual, p, activation, key, generator)
