"""Inputs, outputs, seeds, loaders, and what a run leaves behind."""

import copy
import pickle
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dropout_ext as dx

from ..composition.test_export import needs_torchscript
from .models import MODELS, Net, mlp


def test_seeds():
    model, x = mlp()
    first = dx.MCPredictor(model, 8, seed=2**64 - 1).sample(x)
    torch.testing.assert_close(dx.MCPredictor(model, 20, seed=2**64 - 1).sample(x)[:8], first)
    assert not torch.equal(dx.MCPredictor(model, 8, seed=1).sample(x), first)
    unseeded = dx.MCPredictor(model, 8)
    torch.manual_seed(5)
    one, two = unseeded.sample(x), unseeded.sample(x)
    torch.manual_seed(5)
    assert torch.equal(unseeded.sample(x), one)
    assert not torch.equal(one, two)


def test_sites_calls_and_samples_have_independent_masks():
    model = Net(lambda self, x: torch.stack([self.a(x), self.a(x), self.b(x)]), a=nn.Dropout(), b=dx.Dropout())
    masks = dx.MCPredictor(model, 5, seed=0).sample(torch.ones(10_000)).flatten(0, 1)
    assert (masks.corrcoef() - torch.eye(15)).abs().max() < 0.05


def test_masks_that_the_model_ties_with_a_key_stay_tied():
    def forward(self, x):
        return torch.stack([dx.functional.dropout(x, 0.5, self.training, key=dx.make_key(seed)) for seed in (1, 1, 2)])

    first, tied, other = dx.MCPredictor(Net(forward), 6).sample(torch.ones(100)).unbind(1)
    assert torch.equal(first, tied)
    assert len(torch.cat([first, other]).unique(dim=0)) == 12


@dataclass
class Record:
    scores: torch.Tensor


def test_structured_inputs_and_outputs():
    def forward(self, pair, *, scale):
        y = self.drop(pair["x"]) * scale
        return {"a": y, "rest": (pair["x"], y.argmax(-1), "text", Record(y))}

    model, x = Net(forward, drop=nn.Dropout()), torch.rand(2, 3)
    draws = dx.MCPredictor(model, 6, seed=0).sample({"x": x}, scale=2)
    assert torch.equal(draws["rest"][0], x.expand(6, 2, 3))
    assert torch.equal(draws["rest"][1], draws["a"].argmax(-1))
    assert draws["rest"][2:] == ("text", None)
    for output in ("a", lambda out: out["rest"][3].scores):
        result = dx.MCPredictor(model, 6, seed=0, output=output)({"x": x}, scale=2)
        torch.testing.assert_close(result.mean, draws["a"].softmax(-1).mean(0))
    with pytest.raises(ValueError, match=r"\['a'\] of shape \(2, 3\).*output="):
        dx.MCPredictor(model)({"x": x}, scale=2)
    with pytest.raises(ValueError, match="output='b' is not in"):
        dx.MCPredictor(model, output="b")({"x": x}, scale=2)


def test_hugging_face_outputs_and_functional_dropout_beside_layer_drop():
    transformers = pytest.importorskip("transformers")
    sizes = {
        f"{part}_{size}": 2 for part in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.BartConfig(vocab_size=9, d_model=8, attention_dropout=0.1, encoder_layerdrop=0.5, **sizes)
    predictor = dx.MCPredictor(transformers.BartForConditionalGeneration(config), 5, seed=0, class_dim=-1)
    batch = {"input_ids": torch.tensor([[0, 5, 6, 2]])}
    draws = predictor.sample(**batch)
    torch.testing.assert_close(predictor(**batch).mean, draws.logits.softmax(-1).mean(0))
    explanation = predictor.explain(**batch)
    assert sum(site.on for site in explanation.sites) == 2 + 2 * 3 + 2 * 5
    assert explanation.chunk_size is not None


def test_state_is_restored_after_an_exception_halfway():
    def forward(self, x):
        self.calls += 1
        self.replaced = self.replaced + 1
        self.rebound.data = self.rebound + 1
        y = self.drop(self.norm(x.mul_(2)))
        if y[0, 0] == 0:
            raise KeyError("halfway")
        return y

    buffers = {name: nn.Buffer(torch.zeros(())) for name in ("calls", "replaced", "rebound")}
    model, x = Net(forward, norm=nn.BatchNorm1d(3), drop=nn.Dropout(0.1).eval(), **buffers), torch.ones(4, 3)
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError, match="halfway"):
        dx.MCPredictor(model, seed=0)(x)
    torch.testing.assert_close((model.state_dict(), x), (state, torch.ones(4, 3)), rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [True, True, False]
    assert not nn.modules.module._global_forward_hooks


def test_overwriting_the_input_or_the_prefix_does_not_reach_later_samples():
    def forward(self, x):
        shared = x + 1
        y = self.drop(x) * shared
        shared.zero_()
        return y + shared

    x = torch.ones(50)
    assert dx.MCPredictor(Net(forward, drop=nn.Dropout(inplace=True)), 20).sample(x).unique().tolist() == [0, 4]
    assert dx.MCPredictor(nn.Dropout(inplace=True), 20).sample(x).sum(1).min() > 0
    assert torch.equal(x, torch.ones(50))


def checked(y):
    assert y.isfinite().all()
    return y


def beyond_the_dispatcher(y, function=lambda y: y + 0):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return function(y)


@torch.library.custom_op("test_predictor::double_into", mutates_args=["out"])
def double_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(2 * x)


def through_a_buffer(y):
    out = torch.zeros(20)
    double_into(y, out)
    return out


def with_autograd(y):
    with torch.enable_grad():
        leaf = y.detach().requires_grad_()
        return torch.autograd.grad(leaf.sin().sum(), leaf)[0]


@pytest.mark.parametrize(
    ("tail", "batching"),
    [
        (checked, "in chunks"),
        (lambda y: y.data * 1, "in chunks"),
        (lambda y: y[y > 0].sum() + y, "whole model runs once a sample"),
        (lambda y: y * len(y.nonzero()), r"a size that differs by sample, at .*test_predictor.py:\d+"),
        (lambda y: torch.from_numpy(y.numpy() * 2), r"numpy\(\)"),
        (lambda y: y + beyond_the_dispatcher(y), "reads the memory of a sampled tensor directly"),
        (lambda y: beyond_the_dispatcher(y, lambda y: y[1:]), "reads the memory of a sampled tensor directly"),
        (lambda y: y + torch.equal(y, y * 0), "in chunks"),
        (lambda y: y.clone().share_memory_() + 1, "whole model runs once a sample"),
        (lambda y: y + torch.tensor([y.argmax()]), "whole model runs once a sample"),
        (lambda y: y + torch.as_tensor([y[0], y[1]]).sum(), "whole model runs once a sample"),
        (lambda y: y + float(f"{y.sum():.3f}"), "whole model runs once a sample"),
        (lambda y: torch.from_dlpack(y) + 1, "whole model runs once a sample"),
        (lambda y: copy.deepcopy(y) + 1, "whole model runs once a sample"),
        (through_a_buffer, "may do more than its schema says"),
        (with_autograd, "uses autograd inside forward"),
        (lambda y: torch.cond(y.sum() > 10, torch.sin, torch.cos, (y,)), "whole model runs once a sample"),
        (lambda y: torch.add(y, 1, out=torch.empty(20)), "in chunks"),
        (lambda y: torch.eye(20).to_sparse() @ y[:, None], "in chunks"),
        (lambda y: torch.arange(20.0).expand_as(y) + y.unsqueeze_(0), "in chunks"),
    ],
)
def test_awkward_code_after_a_dropout(tail, batching, torch_build):
    x = torch.rand(20)
    plain = dx.MCPredictor(Net(lambda self, x: self.drop(x), drop=nn.Dropout()), 9, seed=0).sample(x)
    predictor = dx.MCPredictor(Net(lambda self, x: tail(self.drop(x)), drop=nn.Dropout()), 9, seed=0, chunk_size=4)
    torch.testing.assert_close(predictor.sample(x), torch.stack([tail(y.clone()) for y in plain]))
    assert re.search(batching, predictor.explain(x).batching)


def test_attention_with_a_query_that_sees_nothing():
    mask = torch.tensor([[True, False], [False, False]])
    model = Net(lambda self, x: F.scaled_dot_product_attention(x, x, x, mask, 0.5 * self.training))
    samples = dx.MCPredictor(model, 20).sample(torch.ones(1, 2, 3))
    assert samples[:, :, 0].unique().tolist() == [0, 2]
    assert samples[:, :, 1].unique().tolist() == [0]


@pytest.mark.parametrize("name", ["mlp", "cnn", "encoder", "lstm", "bidirectional_gru"])
def test_autocast(name):
    model, x = MODELS[name]()
    model = nn.Sequential(nn.Linear(x.shape[-1], x.shape[-1]), model).eval()
    exact = dx.MCPredictor(model, 6, seed=0).sample(x)
    with torch.autocast("cpu", torch.bfloat16):
        predictor = dx.MCPredictor(model, 6, seed=0)
        samples = predictor.sample(x)
        assert samples.dtype == model(x).dtype
        assert predictor.explain(x).chunk_size is not None
    torch.testing.assert_close(samples.float(), exact, rtol=0.05, atol=0.05)


@needs_torchscript
def test_a_scripted_model():
    model, x = mlp()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated
        scripted = torch.jit.script(model)
    assert dx.MCPredictor(scripted, 6, seed=0).sample(x).std(0).min() > 0
    assert scripted.training


def test_wrappers_and_contexts_change_nothing():
    model, x = mlp()
    expected = dx.MCPredictor(model, 6, seed=0).sample(x)
    for same in (torch.compile(model, backend="eager"), dx.convert(copy.deepcopy(model))):
        torch.testing.assert_close(dx.MCPredictor(same, 6, seed=0).sample(x), expected)
    for context in (torch.inference_mode, dx.patch):
        with context():
            torch.testing.assert_close(dx.MCPredictor(model, 6, seed=0).sample(x), expected)
    result = dx.MCPredictor(model, 6)(x.requires_grad_())
    assert not result.mean.requires_grad
    assert not result.mean.is_inference()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_part_runs_eagerly_and_is_still_compiled_afterwards(fullgraph):
    torch.compiler.reset()
    graphs, layers = [], nn.Sequential(nn.Dropout(), nn.ReLU())
    part = torch.compile(layers, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=fullgraph)
    assert dx.MCPredictor(nn.Sequential(part), 9).sample(torch.ones(9)).unique().tolist() == [0, 2]
    assert not graphs
    part(torch.ones(9))
    assert graphs


def test_dropout_in_another_thread_is_refused():
    with ThreadPoolExecutor(1) as pool:
        model = Net(lambda self, x: pool.submit(self.b, self.a(x)).result(), a=nn.Dropout(), b=nn.Dropout())
        with pytest.raises(RuntimeError, match="b ran in another thread"):
            dx.MCPredictor(model)(torch.ones(4))


def test_a_used_predictor_can_be_copied():
    model, x = mlp()
    predictor = dx.MCPredictor(model, 6, seed=0)
    expected = predictor.sample(x)
    for clone in (copy.deepcopy(predictor), pickle.loads(pickle.dumps(predictor))):
        assert torch.equal(clone.sample(x), expected)


def peak_bytes(call):
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        call()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return (
        torch.tensor([event.nbytes() for event in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max().item()
    )


def test_peak_memory_is_flat_beyond_one_chunk():
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(512, 10)), torch.randn(16, 512)
    chunk = dx.MCPredictor(model).explain(x).chunk_size
    assert chunk == dx.MCPredictor(model, 10_000).explain(x).chunk_size < 1000
    few, many = (peak_bytes(lambda count=count: dx.MCPredictor(model, count)(x)) for count in (chunk + 1, 10_000))
    assert chunk * x.nbytes <= few <= many <= 1.05 * few


def test_predict_loader(capsys):
    model, x = mlp()
    loader = DataLoader(TensorDataset(x.repeat(3, 1)[:10], torch.zeros(10)), batch_size=4)
    predictor = dx.MCPredictor(model, 400, seed=0)
    result = predictor.predict_loader(loader)
    assert "3/3" in capsys.readouterr().err
    assert (result.mean.shape, result.entropy.shape, result.samples) == ((10, 3), (10,), 400)
    assert not torch.equal(result.mean[:4], result.mean[4:8])
    torch.testing.assert_close(result.mean[4:8], predictor(x).mean, rtol=0, atol=0.02)
    again = predictor.predict_loader(loader, inputs=lambda batch: {"input": batch[0]}, progress=False)
    assert torch.equal(again.mean, result.mean)
    assert not capsys.readouterr().err
    with pytest.raises(ValueError, match="no batches"):
        predictor.predict_loader([], progress=False)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"samples": 1}, ValueError),
        ({"samples": 2.5}, TypeError),
        ({"chunk_size": 0}, ValueError),
        ({"seed": -1}, ValueError),
        ({"task": "ranking"}, ValueError),
        ({"sites": []}, ValueError),
        ({"class_dim": 1, "task": "regression"}, ValueError),
        ({"probabilities": True, "task": "regression"}, ValueError),
        ({"output": 1.5}, TypeError),
        ({"group": True}, TypeError),
    ],
)
def test_bad_options_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        dx.MCPredictor(nn.Dropout(), **options)


def test_a_lazy_model_is_refused_untouched():
    model = nn.Sequential(nn.Dropout(), nn.LazyLinear(3))
    with pytest.raises(RuntimeError, match="lazy"):
        dx.MCPredictor(model)(torch.ones(2, 4))
    assert model[1].has_uninitialized_params()
