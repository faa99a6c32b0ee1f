"""A prepared predictor gives the unprepared one's samples, without running the model again."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dropout_ext as dx
from dropout_ext.mc import _prepared
from dropout_ext.mc._replay import optimiser

from .models import MODELS, Net, gpt2, mlp


def counted(model):
    runs = []
    model.register_forward_pre_hook(lambda *_: runs.append(1))
    return runs


def assert_same_samples(prepared, plain, *args, **kwargs):
    torch.testing.assert_close(prepared.sample(*args, **kwargs), plain.sample(*args, **kwargs), rtol=1e-4, atol=1e-4)


def runs_in(runs, call):
    runs.clear()
    call()
    return len(runs)


@pytest.mark.parametrize("name", MODELS)
def test_new_values_and_seeds_need_no_pass(name, torch_build):
    model, x = MODELS[name]()
    runs, plain = counted(model), dx.MCPredictor(model, 7, task="regression", chunk_size=3)
    prepared = plain.prepare()
    for seed in range(3):
        x, plain.seed, prepared.seed = torch.randn_like(x), seed, seed
        assert_same_samples(prepared, plain, x)
        torch.testing.assert_close(prepared(x).std, plain(x).std, rtol=1e-4, atol=1e-4)
    assert (runs_in(runs, lambda: prepared(x)) > 0) == (name == "branch")


@pytest.mark.parametrize(
    "options", [{"sites": "last"}, {"consistent": True}, {"insert": {"0": 0.2}}, {"rates": {"2": 0.6}}]
)
def test_options_on_several_shapes(options):
    model, _ = mlp()
    runs, plain = counted(model), dx.MCPredictor(model, 5, seed=0, **options)
    prepared = plain.prepare()
    for rows in (3, 1, 0, 3, 1):
        assert_same_samples(prepared, plain, x := torch.randn(rows, 6))
    assert not runs_in(runs, lambda: prepared.sample(x))


def test_an_unseeded_one_follows_the_generator():
    model, x = mlp()
    plain, results = dx.MCPredictor(model, 5), []
    for predictor in (plain, plain.prepare()):
        torch.manual_seed(0)
        results.append([predictor.sample(x) for _ in range(3)])
    torch.testing.assert_close(*results)
    assert not torch.equal(*results[1][1:])


def test_text_with_and_without_padding():
    model = gpt2()
    runs, plain = counted(model), dx.MCPredictor(model, 4, seed=0, output="logits")
    prepared = plain.prepare()
    for length, padding in [(5, 0), (5, 2), (3, 0), (5, 1), (5, 0)]:
        tokens, mask = torch.randint(20, (2, length)), torch.ones(2, length, dtype=torch.int64)
        mask[0, :padding] = 0
        assert_same_samples(prepared, plain, tokens, attention_mask=mask)
    assert not runs_in(runs, lambda: prepared.sample(tokens, attention_mask=mask))
    with pytest.raises(IndexError, match="out of range"):
        prepared.sample(tokens + 20, attention_mask=mask)


def overwritten_after_use(self, x):
    h = x.clone()
    h[:, 0] += 1
    y = self.drop(h) + h
    h[:, 1] *= 3
    h[:, 2] += y[:, 0]
    return y * h


@pytest.mark.parametrize(
    ("forward", "is_watched"),
    [
        (lambda self, x: self.drop(x) if x.sum() > 0 else -self.drop(x), False),
        (lambda self, x: self.drop(x[x > 0]).sum(), True),
        (lambda self, x: self.drop(x) * x.max().item(), True),
        (lambda self, x: self.drop(x) * torch.tensor(x.tolist()), True),
        (lambda self, x: self.drop(torch.from_numpy(x.numpy() * 2)), True),
        (lambda self, x: dx.functional.dropout(x, key=dx.make_key(3)), True),
        (lambda self, x: (self.drop(x.mul_(2)), x, torch.ones(2), int(x.sum() > 0)), False),
        (overwritten_after_use, False),
    ],
)
def test_whatever_python_reads_from_an_input_is_read_again(forward, is_watched):
    model = Net(forward, drop=nn.Dropout())
    runs, plain = counted(model), dx.MCPredictor(model, 4, seed=0)
    prepared = plain.prepare()
    for x in torch.randn(14, 30, 30):
        assert_same_samples(prepared, plain, x)
    assert bool(runs_in(runs, lambda: prepared.sample(torch.randn(30, 30) + 1))) == is_watched


def test_an_input_that_the_model_also_holds_stays_a_constant_there():
    x, y = torch.randn(2, 5)
    model = Net(lambda self, z: self.drop(z) + self.held + x, drop=nn.Dropout(), held=y)
    plain = dx.MCPredictor(model, 4, seed=0)
    for first in (x, y):
        prepared = plain.prepare()
        for z in (first, torch.randn(5)):
            assert_same_samples(prepared, plain, z)


def test_other_arguments_count():
    def forward(self, x, y, scale=1, box=None):
        return self.drop(x.add_(1)) * y * scale * (1 if box is None else box.value)

    plain = dx.MCPredictor(Net(forward, drop=nn.Dropout()), 4, seed=0)
    prepared, (x, y) = plain.prepare(), torch.randn(2, 5)
    for args in [(x, x), (x, y), (y, y), (x, y, 2), (x, y, 3), (x.double(), y), (x[:1].expand(5).clone(), y)]:
        assert_same_samples(prepared, plain, *args)
    for value in (2, 3):
        assert_same_samples(prepared, plain, x, y, box=SimpleNamespace(value=value))
    assert "watched in every call, because an input" in prepared.explain(x, y, box=SimpleNamespace(value=1)).batching


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.body[4].weight.mul_(2),
        lambda model: model.body[5].running_mean.add_(1),
        lambda model: model.temperature.fill_(3),
        lambda model: setattr(model.body[4].weight, "data", model.body[4].weight * 2),
        lambda model: model.load_state_dict({name: x * 2 for name, x in model.state_dict().items()}, assign=True),
        lambda model: model.body.__setitem__(-1, nn.Linear(32, 5)),
    ],
)
def test_a_changed_weight_is_noticed(change):
    body, x = MODELS["cnn"]()
    model = Net(
        lambda self, x: self.body(x) / self.temperature.item(), body=body, temperature=nn.Buffer(torch.ones(()))
    )
    plain = dx.MCPredictor(model, 4, seed=0)
    prepared = plain.prepare()
    before = prepared.sample(x)
    with torch.no_grad():
        change(model)
    assert_same_samples(prepared, plain, x)
    assert not torch.equal(prepared.sample(x), before)


def test_weights_that_count_no_writes_are_read_in_every_call():
    with torch.inference_mode():
        model, x = MODELS["cnn"]()
        plain = dx.MCPredictor(model, 4, seed=0)
        prepared = plain.prepare()
        prepared.sample(x)
        model[4].weight *= 2
        assert_same_samples(prepared, plain, x)


def test_a_warm_up_on_zeros_decides_nothing():
    model = Net(lambda self, x: F.dropout(x) * 2 if self.training else x)
    prepared = dx.MCPredictor(model, 4).prepare()
    prepared.sample(torch.zeros(9))
    with pytest.raises(RuntimeError, match="changes the output when no dropout is applied"):
        prepared.sample(torch.ones(9))


def test_autocast_and_inference_mode():
    model, x = mlp()
    plain = dx.MCPredictor(model, 4, seed=0)
    prepared = plain.prepare()
    for context in [torch.inference_mode, lambda: torch.autocast("cpu"), torch.enable_grad] * 2:
        with context():
            assert_same_samples(prepared, plain, x)
    assert not prepared(x.requires_grad_()).mean.requires_grad


def test_threads_share_one():
    model, _ = MODELS["in_place_residuals"]()
    plain, inputs = dx.MCPredictor(model, 9, seed=0, chunk_size=4), list(torch.randn(60, 4, 6))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(plain.prepare().sample, inputs)), list(map(plain.sample, inputs)))


def test_records_are_bounded_and_share_their_packed_weights(monkeypatch):
    packed, records, make = [], weakref.WeakSet(), _prepared.KeptReplay
    pack = optimiser.torch_private.onednn_weight
    monkeypatch.setattr(optimiser, "prefers_onednn", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(optimiser.torch_private, "onednn_weight", lambda x: packed.append(1) or pack(x))
    monkeypatch.setattr(_prepared, "KeptReplay", lambda *args: records.add(kept := make(*args)) or kept)
    monkeypatch.setattr(_prepared, "_MOST_SIGNATURES", 5)
    plain = dx.MCPredictor(nn.Sequential(nn.Dropout(), nn.Linear(256, 256)), 2, seed=0)
    prepared = plain.prepare()
    for rows in [*range(1, 12), 11]:
        assert_same_samples(prepared, plain, torch.randn(rows, 256))
    gc.collect()
    assert (len(records), len(packed)) == (5, torch.backends.mkldnn.is_available())

    monkeypatch.setattr(_prepared, "_BYTES", 1 << 20)
    prepared = plain.prepare()
    for rows in range(200, 205):
        prepared.sample(torch.ones(rows, 256))
    gc.collect()
    assert len(records) == 2


def test_a_copy_is_prepared_too():
    model, x = mlp()
    prepared = dx.MCPredictor(model, 4, seed=0).prepare()
    expected = prepared.sample(x)
    for clone in (copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared))):
        runs = counted(clone.model)
        assert torch.equal(clone.sample(x), expected)
        assert not runs_in(runs, lambda clone=clone: clone.sample(x))
