"""A prediction changes neither its inputs nor the process, whatever else is going on."""

import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import dropout_ext as dx

from ..conftest import state_of_thread
from .models import Net, gpt2, mlp
from .test_predictor import peak_bytes


def test_an_object_that_the_model_changes():
    def forward(self, graph):
        graph.x = self.drop(graph.x) + 1
        graph.visits.append("model")
        return graph.x * len(graph.visits)

    x = torch.ones(30)
    graph = SimpleNamespace(x=x, visits=[], lock=threading.Lock())
    assert dx.MCPredictor(Net(forward, drop=nn.Dropout()), 9).sample(graph).unique().tolist() == [1, 3]
    assert graph.x is x
    assert graph.visits == []


def test_a_key_value_cache_does_not_grow():
    model, token = gpt2().eval(), torch.tensor([[4]])
    with torch.no_grad():
        cache = model(torch.tensor([[1, 2, 3]])).to_tuple()[1]
    predictor = dx.MCPredictor(model, 6, seed=0, output="logits")
    first = predictor.sample(token, cache)
    assert cache.get_seq_length() == 3
    assert torch.equal(predictor.sample(token, cache), first)
    assert first.std(0).min() > 0


def test_a_slice_costs_its_own_size():
    pool = torch.ones(100_000, 16)
    predictor = dx.MCPredictor(nn.Dropout(inplace=True), 10, task="regression")
    assert peak_bytes(lambda: predictor(pool[:4])) < pool.nbytes / 50
    assert pool.min() == 1


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, np.random.default_rng(0).random, random.Random(0).random]
)
def test_other_generators_draw_for_each_sample(draw):
    model = Net(lambda self, x: self.drop(x) * 0 + draw(), drop=nn.Dropout(), source=draw.__self__)
    assert len(dx.MCPredictor(model, 9).sample(torch.ones(1)).unique()) == 9


def test_threads_share_a_predictor_or_a_model():
    (model, x), (other, _) = mlp(), mlp()
    predictors = [dx.MCPredictor(model, 9, seed=0)] * 2 + [dx.MCPredictor(each, 9, seed=1) for each in (model, other)]
    expected = [predictor.sample(x) for predictor in predictors]
    with torch.no_grad():
        plain = model.eval()(x)

    def work(index):
        if index % 5 == 4:
            return torch.equal(model(x), plain)
        return torch.equal(predictors[index % 5].sample(x), expected[index % 5])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [index for index in range(200) if index % 5 != 4]))
    assert work(4)
    graphs = []
    torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert graphs


def test_another_threads_random_numbers_do_not_repeat():
    drawn = []

    def forward(self, x):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(()).item()))
        thread.start(), thread.join()
        return self.drop(x) * torch.rand_like(x)

    predictor = dx.MCPredictor(Net(forward, drop=nn.Dropout()), 3, seed=0)
    assert torch.equal(predictor.sample(torch.ones(9)), predictor.sample(torch.ones(9)))
    assert len(set(drawn)) == len(drawn) > 1


def is_interrupted(call, moment):
    """Raises Ctrl-C's error at one of the points where Python looks for signals: a call's start or a builtin's end."""
    moments = itertools.count()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__ and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(moments) > moment


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", ["watched", "preparing", "prepared", "batch_dim"])
def test_ctrl_c_at_every_moment(way):
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(4, 2)), torch.randn(3, 4)

    def ready():
        predictor = dx.MCPredictor(model, 3, seed=0, batch_dim=0 if way == "batch_dim" else None)
        predictor = predictor.prepare() if way.startswith("prepar") else predictor
        for _ in range(3 if way == "prepared" else 0):
            predictor.sample(x)
        return predictor

    expected, before, moment = ready().sample(x), state_of_thread(), 0
    while is_interrupted(partial((predictor := ready()).sample, x), moment):
        assert state_of_thread() == before, moment
        assert all(module.training for module in model.modules())
        assert torch.equal(predictor.sample(x), expected), moment
        moment += 1
    assert moment > 50
    assert model(x).requires_grad
