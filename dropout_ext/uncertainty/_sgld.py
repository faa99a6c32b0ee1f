"""Stochastic gradient Langevin dynamics (SGLD) on the energy log(u + 1e-12) of a K + 1 head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ._checks import check_non_negative
from ._logits import widen
from ._open_world_head import OpenWorldHead

# The energy flattens once u is below this, and nothing else stops a chain.
_FLOOR = 1e-12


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
    """Run one chain from each row of ``start`` towards latents to which ``head`` gives a low uncertainty u.

    A step is ``z - step_size / 2 * grad(log(u + 1e-12)) + noise * N(0, 1)``, in float32 or wider, with the
    head in eval mode. The head's gradients, modes and statistics are left alone.
    """
    check_non_negative(steps=steps, step_size=step_size, noise=noise)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(start.device.type, enabled=False),
        evaluating(head),
    ):
        z = widen(start).detach().clone()
        if isinstance(head, OpenWorldHead) and _is_unaltered(head) and z.dim() == 2:
            gradient = _closed_form_gradient(head, z)
        else:
            gradient = partial(_autograd_gradient, head)
        draw = torch.empty_like(z)
        for _ in range(steps):
            z.sub_(gradient(z), alpha=step_size / 2).add_(draw.normal_(), alpha=noise)
    return z


def _autograd_gradient(head: nn.Module, z: Tensor) -> Tensor:
    with torch.enable_grad():
        leaf = z.detach().requires_grad_()
        # The head gets a copy because it may begin with an in-place ReLU.
        uncertainty = head_logits(head, leaf.clone()).softmax(1)[:, -1]
        return torch.autograd.grad((uncertainty + _FLOOR).log().sum(), leaf)[0]


def _is_unaltered(head: OpenWorldHead) -> bool:
    """Say whether the head still computes what the closed form assumes: no subclass, adapter or hook."""
    modules = list(head.modules())
    return (
        [type(module) for module in modules] == [OpenWorldHead, nn.Linear, nn.Linear]
        and all(module.bias is not None for module in modules[1:])
        and not any(module._forward_hooks or module._forward_pre_hooks for module in modules)
    )


def _closed_form_gradient(head: OpenWorldHead, like: Tensor) -> Callable[[Tensor], Tensor]:
    w1, b1 = head.hidden.weight.to(like.dtype), head.hidden.bias.to(like.dtype)
    w2, b2 = head.classifier.weight.to(like.dtype), head.classifier.bias.to(like.dtype)[:, None]
    w1_transposed = w1.T.contiguous()
    # The gradient of log(u) at the hidden layer is w2[-1] - p @ w2, and p sums to one.
    contrast = w2[-1] - w2
    relu_backward = torch.ops.aten.threshold_backward.default

    def gradient(z: Tensor) -> Tensor:
        hidden = torch.addmm(b1, z.relu(), w1_transposed).relu_()
        # With classes down the rows, softmax vectorises over the chains.
        p = torch.addmm(b2, w2, hidden.T).softmax(0)
        u = p[-1]
        p.mul_(u / (u + _FLOOR))
        return relu_backward(relu_backward(p.T.mm(contrast), hidden, 0).mm(w1), z, 0)

    return gradient
