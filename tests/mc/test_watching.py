"""Watching a model: what other threads see, which generators it follows, and which way then runs."""

import os
import re
import threading
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dropout_ext as dx
from dropout_ext._watch.memory import Origins
from dropout_ext.mc._replay import batching

from .models import Net, mlp
from .test_prepared import counted, runs_in


def after_dropout(tail, **parts):
    return Net(lambda self, x: tail(self, self.drop(x)), drop=nn.Dropout(), **parts)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_what_happens_beside_a_prediction_is_kept():
    inside, done = threading.Event(), threading.Event()

    def slow(self, x):
        if threading.current_thread() is worker:
            inside.set()
            done.wait(20)
        return x

    model, x = mlp()
    model.append(Net(slow))
    worker = threading.Thread(target=dx.MCPredictor(model, 4), args=(x,))
    worker.start()
    inside.wait(20)
    try:
        assert all(module.training for module in model.modules())
        assert model(x).requires_grad
        model.load_state_dict({name: torch.ones_like(y) for name, y in model.state_dict().items()}, assign=True)
        model.eval()
        model[2].p = 0.4
        if not (child := os.fork()):
            os._exit(int(dx.MCPredictor(nn.Dropout(), 4).sample(torch.ones(9)).unique().tolist() != [0, 2]))
        assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        worker.join()
    assert all(parameter.eq(1).all() for parameter in model.parameters())
    assert (model.training, model[2].p) == (False, 0.4)


def test_writes_at_any_depth_are_thrown_away():
    def tail(self, y):
        self.cache["past"][0].seen.append(y)
        self.cache["past"][0].total.add_(1)
        self.calls["forward"] += 1
        self.array[0] += 1
        self.weight.data.mul_(2)
        return y * len(self.cache["past"][0].seen) * self.cache["past"][0].total * self.array[0] * self.weight

    entry = SimpleNamespace(seen=deque(), total=torch.zeros(()))
    parts = {"cache": {"past": [entry]}, "calls": defaultdict(int), "array": np.zeros(1, np.float32)}
    model = after_dropout(tail, weight=nn.Parameter(torch.ones(())), **parts)
    for options in ({}, {"output": lambda y: (y, y.tolist())[0]}):
        assert dx.MCPredictor(model, 5, **options).sample(torch.ones(30)).unique().tolist() == [0, 4]
    assert (len(entry.seen), entry.total, model.calls, model.array[0], model.weight) == (0, 0, {}, 0, 1)


def test_a_generator_that_forward_seeds_gives_every_sample_the_same_numbers():
    def projection():
        return torch.randn(8, 3, generator=torch.Generator().manual_seed(1))

    x = torch.randn(4, 8)
    masked = dx.MCPredictor(after_dropout(lambda _, y: y), 5, seed=0).sample(x)
    projected = dx.MCPredictor(after_dropout(lambda _, y: y @ projection()), 5, seed=0).sample(x)
    torch.testing.assert_close(projected, masked @ projection())


def test_a_generator_that_forward_takes_from_the_system_gives_each_sample_new_numbers():
    model = after_dropout(lambda _, y: y * 0 + torch.from_numpy(np.random.default_rng().normal(size=3)))
    assert len(dx.MCPredictor(model, 9).prepare().sample(torch.ones(3)).unique()) == 27


def forked():
    with torch.random.fork_rng([]):
        return torch.rand(())


@pytest.mark.parametrize(
    "call", [lambda: torch.manual_seed(0), forked, lambda: torch.set_rng_state(torch.get_rng_state())]
)
def test_seeding_the_default_generator_is_refused(call):
    state = torch.get_rng_state()
    with pytest.raises(RuntimeError, match=r"seeds or rewinds .*test_watching.py:\d+"):
        dx.MCPredictor(after_dropout(lambda _, y: (call(), y)[1]), seed=0)(torch.ones(2, 3))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("owner", "name"), [(Origins, "note"), (batching, "_aligned")])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_our_own_errors_are_no_reason_to_loop(monkeypatch, owner, name, is_prepared):
    monkeypatch.setattr(owner, name, None)
    model, x = mlp()
    predictor = dx.MCPredictor(model)
    with pytest.raises(TypeError, match="not callable"):
        (predictor.prepare() if is_prepared else predictor)(x)


def torchvision_blocks():
    return pytest.importorskip("torchvision.ops").DropBlock2d(0.3, 3)


def timm_blocks():
    return pytest.importorskip("timm.layers").DropBlock2d(0.3, 3)


@pytest.mark.parametrize(
    "build",
    [torchvision_blocks, timm_blocks, lambda: after_dropout(lambda _, y: F.one_hot(y.argmax(-1), 8).float())],
)
def test_ordinary_layers_are_replayed(build, torch_build):
    model, x = nn.Sequential(nn.Conv2d(1, 4, 1), build(), nn.Dropout(0.05)), torch.randn(2, 1, 8, 8)
    explanation = dx.MCPredictor(model).explain(x)
    assert re.match("The model runs once", explanation.batching)
    assert any(site.on and site.name.startswith("1") for site in explanation.sites)


def test_the_number_of_passes_does_not_grow_with_depth():
    def passes(depth):
        model = nn.Sequential(*[Net(lambda self, x: x + F.dropout(x, 0.1, self.training) / 99) for _ in range(depth)])
        runs, x, predictor = counted(model), torch.randn(2, 8), dx.MCPredictor(model, 4)
        calls = lambda: predictor(x), lambda: predictor.prepare()(x), lambda: dx.enable_dropout_only(model, x)
        return [runs_in(runs, call) for call in calls]

    assert passes(3) == passes(30) == [2, 3, 2]
