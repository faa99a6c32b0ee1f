"""`dx.report`."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dropout_ext as dx
from dropout_ext._report import _reach, measured
from dropout_ext._watch.visits import Visit

from .mc.models import LockedDropout, Net, gpt2


def report(model, *args, **kwargs):
    return measured(model, args, kwargs, 0.001)[0]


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
