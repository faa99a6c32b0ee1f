import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from dropout_ext.uncertainty import OpenWorldHead, _sgld, open_world_scores, sample_latents


def plain_chain(head, z, steps, step_size=2.0):
    for _ in range(steps):
        z = z.detach().requires_grad_()
        (gradient,) = torch.autograd.grad((head(z).softmax(1)[:, -1] + 1e-12).log().sum(), z)
        z = z - step_size / 2 * gradient
    return z.detach()


def convolutional_head():
    return nn.Sequential(
        nn.ReLU(inplace=True),
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.Dropout(0.5),
        nn.Flatten(),
        nn.Linear(4, 3),
    )


@pytest.mark.parametrize("last_bias", [0.0, -27.0, -200.0], ids=["free", "at the floor", "past the floor"])
def test_closed_form_equals_autograd(last_bias, monkeypatch):
    monkeypatch.delattr(_sgld, "_autograd_gradient")
    head, start = OpenWorldHead(6, 3, 16).double(), torch.randn(9, 6, dtype=torch.float64)
    head.classifier.bias.data[-1] = last_bias
    assert_close(sample_latents(head, start, 20, 3.0, noise=0), plain_chain(head, start, 20, 3.0))


class Doubled(OpenWorldHead):
    def forward(self, latent):
        return 2 * super().forward(latent)


@pytest.mark.parametrize(
    "alter",
    [
        lambda head: setattr(head, "__class__", Doubled),
        lambda head: setattr(head, "hidden", nn.Sequential(head.hidden, nn.Tanh())),
        lambda head: setattr(head.hidden, "bias", None),
        lambda head: head.hidden.register_forward_hook(lambda module, args, out: 2 * out),
        lambda head: prune.l1_unstructured(head.hidden, "weight", 0.5),
        lambda head: parametrizations.weight_norm(head.classifier),
    ],
    ids=["subclass", "adapter", "no bias", "hook", "pruned", "weight norm"],
)
def test_an_altered_head_is_sampled_as_it_computes(alter):
    head, start = OpenWorldHead(6, 3, 16), torch.randn(9, 6)
    alter(head)
    assert_close(sample_latents(head, start, 5, noise=0), plain_chain(head, start, 5))


@pytest.mark.parametrize(("make_head", "shape"), [(lambda: OpenWorldHead(6, 3), (6,)), (convolutional_head, (2, 3, 3))])
def test_sampling_lowers_the_uncertainty(make_head, shape):
    head, start = make_head().eval(), torch.rand(32, *shape)
    after = open_world_scores(head(sample_latents(head, start))).uncertainty
    before = open_world_scores(head(start)).uncertainty
    assert (after < before).all()


@pytest.mark.parametrize("chains", [200, 1000, 6000], ids=["one draw", "uneven draws", "a draw a step"])
def test_each_step_adds_fresh_noise(chains):
    z = sample_latents(OpenWorldHead(50, 3), torch.zeros(chains, 50), steps=16, step_size=0, noise=0.25)
    assert abs(z.mean()) < 5 / math.sqrt(z.numel())
    assert abs(z.var() - 1) < 5 * math.sqrt(2 / z.numel())


def test_sampling_leaves_the_head_and_the_start_alone():
    head, start = convolutional_head(), torch.randn(8, 2, 3, 3)
    head[3].eval()
    head[5].weight.grad = torch.ones(3, 4)
    state, original = copy.deepcopy(head.state_dict()), start.clone()
    z = sample_latents(head, start, 3)
    assert not z.requires_grad
    assert torch.equal(start, original)
    assert_close(head.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in head] == [True, True, True, False, True, True]
    assert head[1].weight.grad is None
    assert (head[5].weight.grad == 1).all()


def test_an_error_in_the_head_restores_its_mode():
    head = convolutional_head()
    with pytest.raises(RuntimeError, match="channels"):
        sample_latents(head, torch.randn(8, 5, 3, 3))
    assert all(module.training for module in head.modules())


@pytest.mark.parametrize("wrap", [lambda head: head, nn.Sequential], ids=["closed form", "autograd"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_context_does_not_change_the_chain(wrap, context):
    head, start = wrap(OpenWorldHead(6, 3)), torch.randn(4, 6)
    with context():
        z = sample_latents(head, start, 5, noise=0)
    assert torch.equal(z, sample_latents(head, start, 5, noise=0))


@pytest.mark.parametrize("wrap", [lambda head: head, nn.Sequential], ids=["closed form", "autograd"])
def test_noise_survives_a_half_precision_head(wrap):
    head, start = wrap(OpenWorldHead(6, 3)).bfloat16(), torch.full((4, 6), 8.0, dtype=torch.bfloat16)
    assert (sample_latents(head, start, 1, step_size=0) != 8).all()
