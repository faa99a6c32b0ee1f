"""DropConnect on real matrices of any strides. No autograd here."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._keys import Key
from .._launch import key_for, launch
from .._layout import Walk, layout_of
from .._noise import noise_of
from ..backends import Backend, Connections, Gradients, backend_for, load, masked_matmul_for

_ROW_MAJOR = Walk((0, 1), (), False)


def _connections(
    x: Tensor | None, weight: Tensor | None, bias: Tensor | None, key: Key, p: float, sizes: tuple[int, int, int]
) -> Connections:
    x, weight, bias = (None if part is None else part.contiguous() for part in (x, weight, bias))
    noise = noise_of("bernoulli", p)
    return Connections(x, weight, bias, key, noise.threshold, noise.gain_z, *sizes)


def _backend(device: torch.device, sizes: tuple[int, int, int]) -> Backend:
    return backend_for(device) if all(sizes) else load("reference", device)


def _masked(weight: Tensor, key: Key, p: float, out: Tensor | None = None) -> Tensor:
    if not weight.numel():
        return torch.empty_like(weight)
    return launch(weight, key, noise_of("bernoulli", p), layout_of(weight.shape, _ROW_MAJOR), out)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, key: Key, p: float, per_example: bool) -> Tensor:
    key = key if isinstance(key, list) else key_for(x, key)
    sizes = x.shape[0], x.shape[1], weight.shape[0]
    if per_example:
        return _backend(x.device, sizes).dropconnect(_connections(x, weight, bias, key, p, sizes))
    if fused := masked_matmul_for(x, sizes):
        return fused.masked_matmul(_connections(x, weight, bias, key, p, sizes))
    return F.linear(x, _masked(weight, key, p), bias)


def backward(
    grad_out: Tensor, x: Tensor | None, weight: Tensor | None, key: Key, p: float, per_example: bool
) -> Gradients:
    """The gradient for x if there is a weight, and those for the weight and the bias if there is an x."""
    factor = weight if x is None else x
    assert factor is not None
    key = key if isinstance(key, list) else key_for(grad_out, key)
    grad_out = grad_out.contiguous()
    sizes = grad_out.shape[0], factor.shape[1], grad_out.shape[1]
    if per_example:
        call = _connections(x, weight, None, key, p, sizes)
        return _backend(grad_out.device, sizes).dropconnect_backward(call, grad_out)

    grad_bias = None if x is None else grad_out.sum(0)
    if fused := masked_matmul_for(grad_out, sizes):
        return *fused.masked_matmul_backward(_connections(x, weight, None, key, p, sizes), grad_out), grad_bias
    masked = None if weight is None else _masked(weight, key, p)
    grad_x = None if masked is None else grad_out.mm(masked)
    if x is None:
        return grad_x, None, None
    grad_weight = torch.mm(grad_out.t(), x, out=masked)  # one buffer serves both
    return grad_x, _masked(grad_weight, key, p, grad_weight), grad_bias
