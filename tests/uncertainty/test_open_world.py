import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from dropout_ext.uncertainty import OpenWorldHead, OpenWorldLoss, open_world_scores, sample_latents


def call(criterion, head):
    latent = torch.randn(8, *criterion.replay.shape[1:])
    return criterion(head(latent), torch.arange(8) % 3, head)


def test_confidence_is_not_renormalised():
    scores = open_world_scores(torch.tensor([[0.1, 0.3, 0.6]]).log())
    assert_close(tuple(scores), (torch.tensor([[0.1, 0.3]]), torch.tensor([0.3]), torch.tensor([0.6])))


def test_scores_need_the_extra_class():
    with pytest.raises(ValueError, match=r"got \(4, 1\)"):
        open_world_scores(torch.zeros(4, 1))


def test_worked_value():
    head = nn.Linear(2, 4)
    head.weight.data.zero_()
    head.bias.data = torch.tensor([0.2, 0.2, 0.2, 0.4]).log()
    assert call(OpenWorldLoss(2), head).item() == pytest.approx(-math.log(0.2) - 0.1 * math.log(0.4))


def test_loss_and_gradient_come_from_detached_samples():
    head = OpenWorldHead(5, 3, 8)
    criterion = OpenWorldLoss(5, 0.7, samples=6, buffer_size=6, steps=4, noise=0, restart_probability=0)
    samples = sample_latents(head, criterion.replay, 4, noise=0)
    latent, target = torch.randn(8, 5), torch.arange(8) % 3
    expected = F.cross_entropy(head(latent), target) + 0.7 * F.cross_entropy(head(samples), torch.full((6,), 3))
    loss = criterion(head(latent), target, head)
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(value, list(head.parameters())) for value in (loss, expected)))
    assert_close(criterion.replay, samples)


def test_a_call_advances_only_its_own_chains():
    criterion = OpenWorldLoss(5, steps=2)
    before = criterion.replay.clone()
    call(criterion, OpenWorldHead(5, 3))
    assert before.shape == (10_000, 5)
    assert 0.099 < before.abs().max() <= 0.1
    assert (criterion.replay != before).any(1).sum() == 64


def test_one_chain_in_twenty_restarts():
    criterion = OpenWorldLoss(5, samples=10_000, steps=0)
    criterion.replay.fill_(7)
    call(criterion, OpenWorldHead(5, 3))
    restarted = (criterion.replay.abs() <= 0.1).all(1)
    assert abs(restarted.sum() - 500) < 5 * math.sqrt(10_000 * 0.05 * 0.95)
    assert (criterion.replay[~restarted] == 7).all()


def test_samples_stay_out_of_batch_statistics():
    head = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4, 4))
    logits = head(torch.randn(8, 2, 3, 3))
    state = copy.deepcopy(head.state_dict())
    loss = OpenWorldLoss((2, 3, 3), steps=3)(logits, torch.arange(8) % 3, head)
    assert all(parameter.grad is None for parameter in head.parameters())
    loss.backward()
    assert_close(head.state_dict(), state, rtol=0, atol=0)
    assert all(module.training for module in head.modules())


def test_eval_mode_is_cross_entropy_and_changes_nothing():
    criterion, head = OpenWorldLoss(5).eval(), OpenWorldHead(5, 3)
    logits, target, before = torch.randn(8, 4), torch.arange(8) % 3, criterion.replay.clone()
    assert_close(criterion(logits, target, head), F.cross_entropy(logits, target))
    assert torch.equal(criterion.replay, before)


def test_a_diverged_head_does_not_poison_the_buffer():
    criterion, head = OpenWorldLoss(5, steps=2), OpenWorldHead(5, 3)
    head.classifier.weight.data[0] = math.nan
    assert call(criterion, head).isnan()
    assert criterion.replay.isfinite().all()


@pytest.mark.parametrize("wrap", [lambda head: head, nn.Sequential], ids=["closed form", "autograd"])
def test_autocast_at_extreme_logits_gives_finite_gradients(wrap):
    head = OpenWorldHead(5, 3)
    head.classifier.weight.data *= 1e4
    with torch.autocast("cpu"):
        loss = call(OpenWorldLoss(5, steps=3), wrap(head))
    loss.backward()
    assert loss.isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


def test_no_value_is_read_on_the_host():
    with FakeTensorMode():  # Reading a fake tensor's value raises.
        assert call(OpenWorldLoss(5, steps=1), OpenWorldHead(5, 3)).shape == ()


@pytest.mark.parametrize(
    ("head", "logits", "error", "message"),
    [
        (nn.Linear(6, 4), torch.zeros(3, 4), ValueError, r"latent_shape \(5,\)"),
        (nn.Linear(5, 7), torch.zeros(3, 4), ValueError, r"shape \(7,\) a latent but logits has \(3, 4\)"),
        (nn.Linear(5, 3), torch.zeros(3, 3), RuntimeError, "index 2 is out of bounds"),
    ],
    ids=["wrong latent", "wrong head", "no extra class"],
)
def test_a_bad_call_leaves_the_buffer_alone(head, logits, error, message):
    criterion = OpenWorldLoss(5)
    before = criterion.replay.clone()
    with pytest.raises(error, match=message):
        criterion(logits, torch.arange(3), head)
    assert torch.equal(criterion.replay, before)


def test_a_buffer_on_another_device_is_named():
    with pytest.raises(ValueError, match="on meta but logits is on cpu"):
        call(OpenWorldLoss(5).to("meta"), OpenWorldHead(5, 3))


@pytest.mark.parametrize(
    "options",
    [{"latent_shape": 0}, {"weight": -1}, {"samples": 0}, {"buffer_size": 8}, {"restart_probability": 2}],
)
def test_bad_options(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name} .* {value}"):
        OpenWorldLoss(**{"latent_shape": 5, **options})
