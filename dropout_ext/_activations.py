"""The activations that `fused_dropout` takes, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS = {None: 0, "relu": 1, "gelu": 2, "gelu_tanh": 3, "silu": 4}  # dx::Activation


def check_activation(activation: str | None) -> None:
    if not (activation is None or (isinstance(activation, str) and activation in ACTIVATIONS)):
        raise ValueError(f"activation has to be one of {list(ACTIVATIONS)}, but got {activation!r}")


def _approximation(activation: str) -> str:
    return "tanh" if activation == "gelu_tanh" else "none"


def activate(x: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    if bias is not None:
        x = x + bias
    if activation is None:
        return x
    if activation == "relu":
        return F.relu(x)
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate=_approximation(activation))


def activate_backward(grad: Tensor, x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """The gradient of `activate` for ``x``. It can be differentiated again."""
    if bias is not None:
        x = x + bias
    if activation == "relu":
        return grad * ~(x <= 0)
    if activation == "silu":
        sigmoid = x.sigmoid()
        return grad * (sigmoid * (1 + x * (1 - sigmoid)))
    return torch.ops.aten.gelu_backward(grad, x, approximate=_approximation(activation))
