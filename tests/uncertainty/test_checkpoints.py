import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dropout_ext.uncertainty import ConfidenceHead, ConfidenceLoss, OpenWorldHead, OpenWorldLoss


class ConfidenceRun(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.criterion = ConfidenceHead(5, 3), ConfidenceLoss()

    def forward(self, x, target):
        return self.criterion(*self.head(x), target)


class OpenWorldRun(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.criterion = OpenWorldHead(5, 3, 7), OpenWorldLoss(5, steps=3, buffer_size=100)

    def forward(self, x, target):
        return self.criterion(self.head(x), target, self.head)


def train(run):
    optimizer = torch.optim.SGD(run.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        run(torch.randn(8, 5), torch.randint(3, (8,))).backward()
        optimizer.step()


@pytest.mark.parametrize("make_run", [ConfidenceRun, OpenWorldRun])
def test_a_resumed_run_continues_identically(make_run, tmp_path):
    run = make_run()
    train(run)
    torch.save((run.state_dict(), torch.get_rng_state()), tmp_path / "checkpoint.pt")
    train(run)

    resumed = make_run()
    state, rng = torch.load(tmp_path / "checkpoint.pt")
    resumed.load_state_dict(state)
    torch.set_rng_state(rng)
    train(resumed)
    assert_close(resumed.state_dict(), run.state_dict(), rtol=0, atol=0)


def built_in(dtype, make):
    torch.set_default_dtype(dtype)
    try:
        return make()
    finally:
        torch.set_default_dtype(torch.float32)


def assigned(dtype, make):
    run = make()
    run.load_state_dict({name: value.to(dtype) for name, value in run.state_dict().items()}, assign=True)
    return run


@pytest.mark.parametrize("make_run", [ConfidenceRun, OpenWorldRun])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("narrowed", [lambda dtype, make: make().to(dtype), built_in, assigned])
def test_a_half_precision_model_keeps_its_losses_state_in_float32(narrowed, dtype, make_run):
    run = narrowed(dtype, make_run)
    (before,) = (buffer.clone() for buffer in run.buffers())
    assert run(torch.randn(8, 5, dtype=dtype), torch.randint(3, (8,))).isfinite()
    (after,) = run.buffers()
    assert after.dtype == torch.float32
    assert not torch.equal(after, before.float())


def test_a_cast_keeps_values_that_half_precision_cannot_hold():
    losses = nn.ModuleList([ConfidenceLoss(penalty=1e-10), ConfidenceLoss(penalty=1e6), OpenWorldLoss(5)])
    state = {name: value.clone() for name, value in losses.state_dict().items()}
    assert_close(dict(losses.half().state_dict()), state, rtol=0, atol=0)
    assert {buffer.dtype for buffer in losses.double().buffers()} == {torch.float64}
    assert {(b.device.type, b.dtype) for b in losses.to("meta", torch.half).buffers()} == {("meta", torch.float32)}


# Users' checkpoints hold these names and shapes, so every release must load them.
RELEASED = {
    ConfidenceRun: {
        "head.classifier.weight": (3, 5),
        "head.classifier.bias": (3,),
        "head.confidence.weight": (1, 5),
        "head.confidence.bias": (1,),
        "criterion.penalty": (),
    },
    OpenWorldRun: {
        "head.hidden.weight": (7, 5),
        "head.hidden.bias": (7,),
        "head.classifier.weight": (4, 7),
        "head.classifier.bias": (4,),
        "criterion.replay": (100, 5),
    },
}


@pytest.mark.parametrize("make_run", RELEASED)
def test_released_state_dicts_load(make_run):
    run, state = make_run(), {name: torch.rand(shape) for name, shape in RELEASED[make_run].items()}
    run.load_state_dict(state)
    assert_close(dict(run.state_dict()), state, rtol=0, atol=0)
