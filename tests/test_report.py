"""`dx.report`."""

import copy
import random
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dropout_ext as dx
from dropout_ext._report import Report, Step, measured
from dropout_ext._report.sites import _reach
from dropout_ext._report.steps import training_step
from dropout_ext._watch.visits import Visit
from dropout_ext.bench import Timing

from .mc.models import LockedDropout, Net, gpt2


def report(model, *args, **kwargs):
    return measured(model, partial(training_step, args=args, kwargs=kwargs), (args, kwargs), 0.001)


def test_sites_and_what_reaches_them():
    def forward(self, x):
        x = self.ours(self.twice(self.twice(self.off(x))))
        x = torch.native_dropout(F.dropout2d(x[None], 0.3, self.training)[0], 0.1, self.training)[0]
        return self.locked(self.attention(x, x, x, need_weights=False)[0] + self.rnn(x)[0])

    parts = {
        "twice": dx.Dropout(0.2),
        "off": nn.Dropout(0.0),
        "ours": dx.DropConnectLinear(8, 8),
        "locked": LockedDropout(),
    }
    model = Net(forward, attention=nn.MultiheadAttention(8, 2, 0.4), rnn=nn.GRU(8, 8, 3, dropout=0.5), **parts)
    result, module = report(model.eval(), torch.randn(5, 3, 8)), "no: not a plain dropout module"
    assert result.sites == (
        ("twice", "dropout", 0.2, 240, "yes", "yes"),
        ("ours", "dropconnect_linear", 0.5, 15 * 64, "ours already", "ours already"),
        (":feature_dropout", "feature_dropout", 0.3, 120, module, "yes"),
        (":dropout", "dropout", 0.1, 120, module, "no: it calls a kernel directly"),
        ("attention:attention", "attention", 0.4, 3 * 2 * 5 * 5, module, "yes"),
        ("rnn", "gru", 0.5, 240, module, "yes"),
        ("locked:random", "mask", None, 120, *["no: a hand-written mask"] * 2),
    )
    assert list(result.steps) == ["stock", "converted", "patched", "no dropout"]
    assert "hand-written" in str(result)
    assert f"{result.reach('patch'):.0%}" == "88%"


@pytest.mark.parametrize(("kind", "reason"), [("attention", "fused into GPU attention"), ("lstm", "cuDNN")])
def test_what_a_gpu_keeps_for_itself(kind, reason):
    assert reason in _reach(Visit("", 0, ("",), kind, 0.1, device="cuda"), nn.Identity())[1]


def test_saved_bytes():
    x = torch.randn(100, 10)
    steps = report(nn.Sequential(nn.Linear(10, 10), nn.Dropout(), nn.Linear(10, 10)), x).steps
    assert [step.saved_bytes // x.nbytes for step in steps.values()] == [3, 2, 2, 2]
    assert list(report(nn.Dropout(), x).steps) == list(steps)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_nothing_is_changed():
    noise = Net(lambda self, x: x.mul_(2) + random.random() + np.random.rand())
    model = nn.Sequential(noise, nn.utils.weight_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Dropout()).eval()
    x = torch.randn(8, 4)
    model(x.clone()).sum().backward()

    def state():
        tensors = model.state_dict(), [p.grad for p in model.parameters()], x, torch.get_rng_state()
        return copy.deepcopy(tensors), random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    before = state()
    with torch.no_grad():
        assert [site.name for site in report(model, x).sites] == ["3"]
    torch.testing.assert_close(state()[0], before[0], rtol=0, atol=0)
    assert state()[1:] == before[1:]
    assert type(model[3]) is nn.Dropout
    assert not model.training


def test_a_hugging_face_model_with_a_loss():
    tokens = torch.randint(20, (2, 8))
    result = report(gpt2(), input_ids=tokens, labels=tokens)
    assert (result.reach("convert"), result.reach("patch")) == (3 / 5, 1)
    assert result.steps["no dropout"].saved_bytes < result.steps["stock"].saved_bytes


def test_a_step_without_dropout_is_left_out_if_it_would_skip_checkpointing_too():
    def forward(self, x):
        x = F.dropout(x, 0.5, self.training)
        return checkpoint(self.layers, x, use_reentrant=False) if self.training else self.layers(x)

    model = Net(forward, layers=nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
    assert list(report(model, torch.randn(2, 4)).steps) == ["stock", "converted", "patched"]


def test_no_dropout_and_an_open_patch():
    assert "No dropout runs" in str(dx.report(nn.Linear(2, 2), torch.ones(2)))
    with dx.patch(), pytest.raises(RuntimeError, match=r"before dx\.patch"):
        dx.report(nn.Dropout(), torch.ones(2))


@dataclass(slots=True)
class Heads:
    policy: object
    value: torch.Tensor


@pytest.mark.parametrize(
    "output",
    [
        lambda y: torch.distributions.Categorical(logits=y),
        lambda y: torch.distributions.Independent(torch.distributions.Normal(y, 1), 1),
        lambda y: [Heads(torch.distributions.Bernoulli(logits=y), y.detach()), "text", None],
    ],
)
def test_outputs_that_are_objects(output):
    model = Net(lambda self, x: output(self.layers(x)), layers=nn.Sequential(nn.Linear(4, 4), nn.Dropout()))
    training_step(model, (torch.ones(8, 4),), {})
    assert model.layers[0].weight.grad.any()
    assert len(report(model, torch.ones(8, 4)).steps) == 4


def test_a_model_with_nothing_to_convert_gains_nothing_from_it():
    result = report(Net(lambda self, x: F.dropout(x, 0.5, self.training)), torch.ones(4))
    assert result.speedup("converted") == (1, 1, 1)
    assert "no clear difference (nothing changes)" in str(result)
    assert result.advice != "convert"


@pytest.mark.parametrize(
    ("converted", "patched", "advice"),
    [
        (1, 1, "neither"),
        (1, 0.5, "patch"),
        (0.5, 0.48, "convert"),
        (0.5, 0.25, "patch"),
        (0.5, 2, "convert"),
        (0.95, 3, "neither"),
    ],
)
def test_the_advice_follows_only_clear_differences(converted, patched, advice):
    noise = 0.9, 1.1, 1, 0.95, 1.05, 1, 1
    times = {"stock": 1, "converted": converted, "patched": patched}
    timings = {
        way: Timing(time, 0.05, None, tuple(time * x for x in noise[turn:] + noise[:turn]))
        for turn, (way, time) in enumerate(times.items())
    }
    result = Report((), {way: Step(time, 0) for way, time in times.items()}, timings)
    assert result.advice == advice
    assert advice in str(result).splitlines()[-1]
    assert ("no clear difference" in str(result)) == (converted > 0.9)


def test_a_step_of_ones_own():
    model = nn.ModuleDict({"encoder": nn.Sequential(nn.Linear(4, 6), nn.Dropout()), "end": nn.Dropout(0.1)})
    before, optimisers = copy.deepcopy(model.state_dict()), {}

    def step(model):
        optimiser = optimisers.setdefault(model, torch.optim.SGD(model.parameters(), 0.01))
        optimiser.zero_grad()
        for _ in range(2):
            model["end"](checkpoint(model["encoder"], torch.ones(5, 4), use_reentrant=False)).sum().backward()
        optimiser.step()

    result = measured(model, step, seconds=0.001)
    assert [(site.name, site.elements) for site in result.sites] == [("encoder.1", 60), ("end", 60)]
    assert list(result.steps) == ["stock", "converted", "patched", "no dropout"]
    assert len(optimisers) == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="never calls the model"):
        dx.report_step(model, lambda _: None)
    with pytest.raises(TypeError, match="step has to be a function"):
        dx.report_step(model, torch.ones(1))


def test_a_pending_replay_survives_a_report():
    x = torch.ones(256, requires_grad=True)
    with dx.patch():
        y = checkpoint(lambda x: F.dropout(x) ** 2 / 2, x, use_reentrant=False)
    torch.manual_seed(0)
    report(nn.Dropout(), x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)


@pytest.mark.slow
def test_the_process_is_left_as_it_was_and_each_way_runs_its_own_kernels():
    program = """
import torch, dropout_ext as dx
from torch.profiler import profile
from dropout_ext._report import measured
x, model = torch.ones(300, 300), torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Dropout())
compiled = torch.compile(lambda x: torch.dropout(x, 0.5, True), backend="eager")
compiled(x)
kernels = lambda: (torch._C._dispatch_dump("aten::dropout"), dict(torch.ops.aten.dropout.default.py_kernels))
before, seen = kernels(), set()
def step(copy):
    with profile() as calls:
        copy(x).sum().backward()
    ours = any("dropout_ext" in call.name or "DropoutExt" in call.name for call in calls.events())
    seen.add((kernels() != before, dx.Dropout in map(type, copy.modules()), ours))
for compile in (False, True):
    seen.clear()
    measured(model, step, seconds=0.001, compile=compile)
    assert seen == {(False, False, False), (False, True, True), (True, False, True)}, seen
    assert kernels() == before
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
