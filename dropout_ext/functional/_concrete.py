"""Concrete dropout (Gal et al. 2017): a smooth mask, through which the rate gets a gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.autograd import Function

from .._core.checks import check_p, sum_dtype
from .._core.keys import checked_source, key_tensor
from .._core.layout import checked_dims
from ._extra import uniform_dropout
from ._overridable import overridable
from ._redrawn import applier


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature has to be positive and finite, but got {temperature}")


def _soft_mask(like: Tensor, p: Tensor, key: Tensor, temperature: float, shared: tuple[int, ...]) -> Tensor:
    """``1 - z``, which is near 0 where an element is dropped and near 1 where it is kept."""
    shape = [1 if dim in shared else size for dim, size in enumerate(like.shape)]
    u = uniform_dropout(like.new_full(shape, 0.5, dtype=p.dtype), 0.25, key=key)  # half of U(0, 2)
    # The bound keeps a draw of exactly 0 finite. The smallest other draw is 2^-24.
    return torch.add(p.logit() / -temperature, u.logit_(2**-25), alpha=-1 / temperature).sigmoid_()


def _drop(x: Tensor, p: Tensor, key: Tensor, temperature: float, shared: tuple[int, ...]) -> Tensor:
    return (x * _soft_mask(x, p, key, temperature, shared)).div_(1 - p).to(x.dtype)


def _slope(mask: Tensor, p: Tensor, temperature: float) -> Tensor:
    """The derivative of ``mask / (1 - p)`` with respect to ``p``, divided by the mask and times ``(1 - p)^2``."""
    return (mask - 1).div(temperature * p.clamp_min(1e-30)).add_(1)


class _Concrete(Function):
    """Saves the input, which the rate's gradient needs, and draws the mask again from the key."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, p: Tensor, key: Tensor, temperature: float, shared: tuple[int, ...]) -> Tensor:
        return _drop(x, p, key, temperature, shared)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        x, p, key = inputs[:3]
        ctx.settings = inputs[3:]
        ctx.save_for_backward(x if p.requires_grad else None, p, key)
        ctx.save_for_forward(x, p, key)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, p, key = ctx.saved_tensors
        mask = _soft_mask(grad_out, p, key, *ctx.settings)
        grad_x = grad_out * (mask / (1 - p))
        grad_p = None if x is None else (grad_x * x * _slope(mask, p, ctx.settings[0])).sum() / (1 - p)
        return grad_x.to(grad_out.dtype), grad_p, None, None, None

    @staticmethod
    def jvp(ctx: Any, x_tangent: Tensor, p_tangent: Tensor, *_: Any) -> Tensor:
        x, p, key = ctx.saved_tensors
        mask = _soft_mask(x, p, key, *ctx.settings)
        through_p = x * _slope(mask, p, ctx.settings[0]) * (p_tangent / (1 - p))
        return ((x_tangent + through_p) * mask / (1 - p)).to(x.dtype)


_apply = applier(_Concrete)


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
    if not input.is_floating_point():
        raise TypeError(f"concrete_dropout takes a floating-point tensor, but got {input.dtype}")
    shared = checked_dims(shared_dims, input.dim())
    key = key_tensor(input, checked_source(key, generator))
    wide = sum_dtype(input.dtype)
    rate = p.reshape(()).to(input.device, wide) if isinstance(p, Tensor) else input.new_full((), p, dtype=wide)
    if not ((input.requires_grad or rate.requires_grad) and torch.is_grad_enabled()):
        return _drop(input, rate, key, temperature, shared)
    return _apply(input, rate, key, temperature, shared)
