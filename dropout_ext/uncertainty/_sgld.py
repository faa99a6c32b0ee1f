"""Stochastic gradient Langevin dynamics (SGLD) on the energy log(u + 1e-12) of a K + 1 head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from .._core.torch_private import has_forward_hooks
from ..functional import gaussian_noise
from ._checks import check_non_negative
from ._logits import widen
from ._open_world_head import OpenWorldHead

# The energy flattens once u is below this, and nothing else stops a chain.
_FLOOR = 1e-12
# One megabyte of float32: enough to hide the launch, and little enough to stay in the cache.
_ELEMENTS_A_DRAW = 2**18


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in eval mode, then give each submodule its own mode back."""
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    try:
        module.eval()
        yield
    finally:
        for submodule, training in modes:
            submodule.training = training


def head_logits(head: nn.Module, latent: Tensor) -> Tensor:
    """Call a head of any precision on a chain's latent, which stays wide enough to register the noise."""
    return widen(head(latent.to(next(head.parameters(), latent).dtype)))


def sample_latents(
    head: nn.Module, start: Tensor, steps: int = 100, step_size: float = 2.0, noise: float = 0.001
) -> Tensor:
    """Searches for latents to which an open-world head gives a low uncertainty u, by Langevin dynamics.

    A step is ``z - step_size / 2 * grad(log(u + 1e-12)) + noise * N(0, 1)``, in float32 or wider, with the head in
    eval mode. The head's gradients, modes and statistics are left alone.

    Args:
        head: Maps a batch of latents to K + 1 logits.
        start: One latent for each chain to start from.
        steps: The number of steps.
        step_size: How far a step follows the gradient.
        noise: The standard deviation of the noise that each step adds.

    Example:
        >>> sample_latents(OpenWorldHead(32, classes=10), torch.zeros(64, 32), steps=20).shape
        torch.Size([64, 32])
    """
    check_non_negative(steps=steps, step_size=step_size, noise=noise)
    closed_form = _has_closed_form(head) and start.dim() == 2
    with torch.inference_mode(False):
        z = widen(start).detach().clone()
    # The steps are small, so the bookkeeping that inference mode skips is a good part of their time.
    with torch.inference_mode(closed_form), torch.autocast(z.device.type, enabled=False), evaluating(head):
        gradient = _closed_form_gradient(head, z) if closed_form else partial(_autograd_gradient, head)
        for draw in _draws(z, steps, noise):
            z.sub_(gradient(z), alpha=step_size / 2).add_(draw)
    return z


def _draws(like: Tensor, steps: int, std: float) -> Iterator[Tensor]:
    """Yield each step's noise, drawing for many steps in one launch."""
    chunk = max(1, _ELEMENTS_A_DRAW // max(1, like.numel()))
    for done in range(0, steps, chunk):
        yield from gaussian_noise(like.new_zeros(min(chunk, steps - done), *like.shape), std, inplace=True)


def _autograd_gradient(head: nn.Module, z: Tensor) -> Tensor:
    with torch.enable_grad():
        leaf = z.detach().requires_grad_()
        # The head gets a copy because it may begin with an in-place ReLU.
        uncertainty = head_logits(head, leaf.clone()).softmax(1)[:, -1]
        return torch.autograd.grad((uncertainty + _FLOOR).log().sum(), leaf)[0]


def _has_closed_form(head: nn.Module) -> bool:
    """Say whether this is an OpenWorldHead as it was built, with no subclass, adapter or hook."""
    modules = list(head.modules())
    return (
        [type(module) for module in modules] == [OpenWorldHead, nn.Linear, nn.Linear]
        and all(module.bias is not None for module in modules[1:])
        and not any(has_forward_hooks(module) for module in modules)
    )


def _closed_form_gradient(head: nn.Module, like: Tensor) -> Callable[[Tensor], Tensor]:
    w1, b1, w2, b2 = (
        head.get_parameter(name).to(like.dtype)
        for name in ("hidden.weight", "hidden.bias", "classifier.weight", "classifier.bias")
    )
    # The gradient of log(u) at the hidden layer is w2[-1] - p @ w2, and p sums to one.
    contrast = w2[-1] - w2
    hidden = like.new_empty(len(like), len(w1))
    # With classes down the rows, softmax vectorises over the chains.
    p = like.new_empty(len(w2), len(like))
    # A view or a Python scalar costs as much as a small kernel, so each is made once.
    w1_t, b2_column, hidden_t, p_t, u = w1.T.contiguous(), b2[:, None], hidden.T, p.T, p[-1]
    floor = like.new_full((), _FLOOR)
    relu_backward = torch.ops.aten.threshold_backward.default

    def gradient(z: Tensor) -> Tensor:
        torch.addmm(b1, z.relu(), w1_t, out=hidden).relu_()
        torch.softmax(torch.addmm(b2_column, w2, hidden_t), 0, out=p)
        p.mul_(u / (u + floor))
        return relu_backward(relu_backward(p_t.mm(contrast), hidden, 0).mm(w1), z, 0)

    return gradient
