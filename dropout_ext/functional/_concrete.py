"""Concrete dropout (Gal et al. 2017): a smooth mask, through which the rate gets a gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.autograd import Function

from .._core.checks import check_number, check_p, sum_dtype
from .._core.layout import checked_dims
from .._core.torch_private import inside_transform
from .._core.tracing import opaque_to_dynamo, prepare_dynamo
from ._extra import uniform_dropout
from ._overridable import overridable
from ._redrawn import check_readable, own_key


def check_temperature(temperature: float) -> None:
    check_number("temperature", temperature)
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature has to be positive and finite, but got {temperature}")


def _soft_mask(like: Tensor, logit: Tensor, key: Tensor, temperature: float, shared: tuple[int, ...]) -> Tensor:
    """``1 - z``, which is near 0 where an element is dropped and near 1 where it is kept."""
    shape = [1 if dim in shared else size for dim, size in enumerate(like.shape)]
    u = uniform_dropout(like.new_full(shape, 0.5, dtype=logit.dtype), 0.25, key=key)  # half of U(0, 2)
    # The bound keeps a draw of exactly 0 finite. The smallest other draw is 2^-24.
    return torch.add(logit / -temperature, u.logit_(2**-25), alpha=-1 / temperature).sigmoid_()


def _drop(x: Tensor, p: Tensor, *key_and_settings: Any) -> Tensor:
    return (x * _soft_mask(x, p.logit(), *key_and_settings)).div_(1 - p).to(x.dtype)


class _Concrete(Function):
    """Saves the input, which the rate's gradient needs, and draws the mask again from the key."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, p: Tensor, key: Tensor, *settings: Any) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(x if p.requires_grad else None, p, key)
        return _drop(x, p, key, *settings)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, p, key = ctx.saved_tensors
        check_readable(grad_out, x, p)
        mask = _soft_mask(grad_out, p.logit(), key, *ctx.settings)
        grad_x, grad_p = grad_out * (mask / (1 - p)), None
        if x is not None:
            # The derivative of mask / (1 - p) with respect to p, divided by the mask and times (1 - p)^2.
            slope = (mask - 1).div(ctx.settings[0] * p.clamp_min(1e-30)).add_(1)
            grad_p = (grad_x * x * slope).sum() / (1 - p)
        return grad_x.to(grad_out.dtype), grad_p, None, None, None


@opaque_to_dynamo  # Dynamo cannot trace that backward
def _apply(x: Tensor, p: Tensor, *key_and_settings: Any) -> Tensor:
    if not inside_transform():
        return _Concrete.apply(x, p, *key_and_settings)
    logit = torch.where(p == 0, -math.inf, torch.where(p == 0, 0.5, p).logit())  # with a finite derivative at 0
    return (x * _soft_mask(x, logit, *key_and_settings) / (1 - p)).to(x.dtype)


@overridable
def concrete_dropout(
    input: Tensor,
    p: Tensor | float = 0.1,
    training: bool = True,
    *,
    temperature: float = 0.1,
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Dropout with a smooth mask, so that the result can be differentiated with respect to ``p`` (Gal et al. 2017).

    With ``u`` uniform on [0, 1) and ``z = sigmoid((logit(p) + logit(u)) / temperature)``, the result is
    ``input * (1 - z) / (1 - p)``. Backward draws ``u`` again, so no mask is stored.

    Args:
        input: A floating-point tensor of any shape.
        p: The drop probability, below 1, as a number or a tensor with one element. A tensor's value is not checked,
            because reading it would make a GPU wait; one outside [0, 1) gives NaN.
        training: If false, ``input`` itself is returned.
        temperature: How smooth the mask is. As it nears 0, the mask becomes ordinary dropout's.
        shared_dims: Dimensions along which the mask repeats, such as ``(2, 3)`` to drop whole channels of images.
        key: Fixes the mask; see `make_key`.
        generator: Takes the place of PyTorch's default generator.

    Example:
        >>> p = torch.tensor(0.1, requires_grad=True)
        >>> DF.concrete_dropout(torch.randn(8, 64), p).square().sum().backward()
        >>> p.grad.shape
        torch.Size([])
    """
    check_temperature(temperature)
    if isinstance(p, Tensor):
        if p.numel() != 1 or not p.is_floating_point():
            raise ValueError(f"p has to be one floating-point value, but got {p.dtype} of shape {tuple(p.shape)}")
    else:
        check_p(p)
        if p == 1:
            raise ValueError(f"concrete dropout divides by 1 - p, so p has to be below 1, but got {p}")
    if not training or (not isinstance(p, Tensor) and p == 0) or input.numel() == 0:
        return input
    shared = checked_dims(shared_dims, input.dim())
    check_readable(p)
    key = own_key("concrete_dropout", input, key, generator)
    wide = sum_dtype(input.dtype)
    rate = p.reshape(()).to(input.device, wide) if isinstance(p, Tensor) else input.new_full((), p, dtype=wide)
    if ((input.requires_grad or rate.requires_grad) and torch.is_grad_enabled()) or inside_transform():
        prepare_dynamo()
        return _apply(input, rate, key, temperature, shared)
    return _drop(input, rate, key, temperature, shared)
