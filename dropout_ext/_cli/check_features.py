"""For ``check``: the features that lean most on PyTorch's insides, each tried on what it has to get right."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from .. import functional as DF
from .._patch import patch
from ..mc import MCPredictor


def _assert_gradient_has_its_mask(x: Tensor, y: Tensor) -> None:
    """For ``y``, half the square of ``x`` after dropout at 0.5, where ``x`` is all ones."""
    y.sum().backward()
    assert_close(y.unique().tolist(), [0.0, 2.0])
    assert_close(x.grad, 2 * y.detach())


def _ones(device: torch.device) -> Tensor:
    return torch.ones(16, 16, device=device, requires_grad=True)


def _autograd(device: torch.device) -> None:
    x = _ones(device)
    _assert_gradient_has_its_mask(x, DF.dropout(x).square() / 2)
    assert_close(*torch.func.jvp(DF.dropout, (x.detach(),), (x.detach(),))[:2])
    total = torch.func.grad_and_value(lambda row: DF.dropout(row).sum())
    gradients, totals = torch.vmap(total, randomness="different")(x.detach())
    assert_close(gradients.sum(1), totals)


def _checkpoint(device: torch.device) -> None:
    for reentrant in (False, True):
        x = _ones(device)
        _assert_gradient_has_its_mask(x, checkpoint(lambda x: DF.dropout(x).square() / 2, x, use_reentrant=reentrant))


def _patch(device: torch.device) -> None:
    for reentrant in (False, True):
        x = _ones(device)
        torch.manual_seed(0)
        with patch():
            y = checkpoint(lambda x: F.dropout(x).square() / 2, x, use_reentrant=reentrant)
        _assert_gradient_has_its_mask(x, y)
        torch.manual_seed(0)
        assert_close(y, DF.dropout(x).square() / 2)


def _monte_carlo(device: torch.device) -> None:
    layers = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(8, 2)
    model, x = nn.Sequential(*layers).to(device), torch.randn(2, 3, 8, device=device)
    batched = MCPredictor(model, 6, seed=0)
    # Reading the output in Python makes the whole model run once a sample.
    looped = MCPredictor(model, 6, seed=0, output=lambda y: y.new_tensor(y.tolist()))
    samples = batched.sample(x)
    assert_close(samples, looped.sample(x), rtol=1e-3, atol=1e-3)
    assert_close(len(samples.unique(dim=0)), 6)
    assert_close([site.on for site in batched.explain(x).sites], [True] * 5)


FEATURES: dict[str, Callable[[torch.device], None]] = {
    "autograd": _autograd,
    "checkpoint": _checkpoint,
    "patch": _patch,
    "MCPredictor": _monte_carlo,
}
