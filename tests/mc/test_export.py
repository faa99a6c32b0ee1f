"""The module from `MCPredictor.export`."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import dropout_ext as dx

from .models import MODELS, Net, gpt2, mlp

STATISTICS = "mean", "std", "entropy", "expected_entropy", "mutual_information", "variation_ratio"


def assert_same_statistics(ours, truth):
    """Both are of 1,000 samples."""
    assert ((ours.mean - truth.mean).abs() <= 7 * truth.standard_error + 1e-5).all()
    assert ours.std.mean().item() == pytest.approx(truth.std.mean().item(), rel=0.1)


def lstm():
    rnn = nn.LSTM(4, 6, 2, dropout=0.3, batch_first=True)
    return Net(lambda self, x: self.rnn(self.drop(x))[0][:, -1], drop=nn.Dropout(), rnn=rnn), torch.randn(3, 5, 4)


def newer_layers():
    end = Net(lambda self, x: self.norm(x, x), norm=dx.DropoutAddNorm(8, 0.2))
    layers = nn.Conv2d(2, 2, 1), dx.ConcreteDropout(0.3), dx.DropBlock2d(0.3, 3), end
    return nn.Sequential(*layers), torch.randn(3, 2, 8, 8)


def with_writes():
    def forward(self, x):
        self.calls += 1
        y = self.drop(x)
        y[:, -2:] = self.calls
        return y

    return Net(forward, drop=nn.Dropout(), calls=nn.Buffer(torch.zeros(()))), torch.randn(3, 5)


NAMES = "cells converted cnn unet vit encoder causal_attention if_training our_noise fused dropconnect weight_dropout"
BUILDERS = {name: MODELS[name] for name in NAMES.split()} | {"mlp": mlp, "lstm": lstm, "newer_layers": newer_layers}
BUILDERS["with_writes"] = with_writes
BUILDERS["gpt2"] = lambda: (gpt2(), torch.randint(19, (2, 3)))
FREE_TEXT = {0: Dim("batch"), 1: Dim("length")}


def assert_same_results(ours, truth):
    torch.testing.assert_close(tree_leaves(ours), tree_leaves(truth), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", BUILDERS)
def test_with_a_seed_any_batch_size_gets_the_predictors_results(name):
    model, x = BUILDERS[name]()
    predictor = dx.MCPredictor(model, 6, seed=2**64 - 1, task="regression")
    module = pickle.loads(pickle.dumps(predictor.export(x)))
    for batch in (x[:1], torch.cat([x, x[:1] + 1])):
        assert_same_results(module(batch), predictor(batch))


@pytest.mark.parametrize("name", ["cnn", "hand_written"])
def test_without_a_seed_it_gets_the_predictors_statistics(name):
    model, x = MODELS[name]()
    predictor = dx.MCPredictor(model, 1000, task="regression")
    assert_same_statistics(predictor.export(x)(x[:2]), predictor(x[:2]))


@pytest.mark.parametrize("consistent", [False, True])
def test_text_of_any_length(consistent):
    predictor, tokens = dx.MCPredictor(gpt2(), 5, 0, class_dim=-1, consistent=consistent), torch.randint(20, (3, 9))
    free = {"input_ids": FREE_TEXT, "attention_mask": FREE_TEXT}
    module = predictor.export(tokens[:1, :4], attention_mask=torch.ones_like(tokens[:1, :4]), dynamic_shapes=free)
    for text in (tokens, tokens[:2, :2], tokens[:1, :1]):
        mask = torch.ones_like(text)
        mask[1:, -1] = 0
        assert_same_results(module(text, attention_mask=mask), predictor(text, attention_mask=mask))
    with pytest.raises(ValueError, match=r"shape \(3, 8\), but has to be .* \(3, 9\)"):
        module(tokens, attention_mask=tokens[:, :8])


def test_conditions_on_a_free_size_are_checked_in_each_call():
    model = Net(lambda self, x: self.drop(x) * (2 if x.shape[1] > 4 else 3), drop=nn.Dropout())
    predictor, x = dx.MCPredictor(model, 5, seed=0, task="regression"), torch.randn(2, 20)
    module = pickle.loads(pickle.dumps(predictor.export(x[:, :6], dynamic_shapes=[{1: Dim("length", max=9)}])))
    assert_same_results(module(x[:, :9]), predictor(x[:, :9]))
    for length, needed in [(4, "length > 4"), (10, "length <= 9")]:
        with pytest.raises(RuntimeError, match=needed):
            module(x[:, :length])


@pytest.mark.parametrize(
    ("free", "error", "message"),
    [
        ([{1: Dim("width")}], RuntimeError, "needs width to be 6"),
        ([{2: Dim("width")}], ValueError, "dimension 2 of args"),
        ([{0: Dim("n"), 1: Dim("n")}], ValueError, "two sizes n"),
        ([None, None], ValueError, "each of 1 inputs"),
        ({"x": None}, ValueError, "the inputs are"),
        ([{0: "batch"}], TypeError, "takes a Dim"),
    ],
)
def test_bad_dynamic_shapes(free, error, message):
    model = Net(lambda self, x: self.drop(x) + torch.ones(6), drop=nn.Dropout())
    with pytest.raises(error, match=message):
        dx.MCPredictor(model, 2).export(torch.randn(4, 6), dynamic_shapes=free)


@pytest.mark.parametrize("seed", [0, None])
def test_consistent_gives_one_function_of_each_example(seed):
    model, x = mlp()
    module = dx.MCPredictor(model.double(), 5, seed, "regression", consistent=True).export(x[:1].double())
    x = x.double().repeat(2, 1).requires_grad_()
    torch.testing.assert_close(*module(x).mean.split(4))
    assert torch.allclose(module(x).mean[:2], module(x[:2]).mean) == (seed is not None)
    assert seed is None or torch.autograd.gradcheck(lambda x: module(x).mean + module(x).std, x)


@pytest.mark.parametrize("read", [torch.Tensor.item, lambda x: x.tolist(), lambda x: x.detach().numpy().item()])
def test_no_value_of_a_parameter_is_baked_in(read):
    body, x = mlp()
    model = Net(lambda self, x: self.body(x) / read(self.scale), body=body, scale=nn.Parameter(torch.ones(())))
    predictor = dx.MCPredictor(model, 5, seed=0)
    with suppress(RuntimeError):
        module = None
        module = predictor.export(x)
    model.scale.data.fill_(3)
    if module is None:
        with pytest.raises(RuntimeError, match="cannot be exported"):
            predictor.export(x)
    else:
        assert_same_results(module(x), predictor(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["mlp", "cnn", "encoder", "our_noise", "fused", "dropconnect", "newer_layers"])
def test_onnx(name):
    pytest.importorskip("onnxruntime")
    model, x = BUILDERS[name]()
    samples = 20 if name == "dropconnect" else 100  # DropConnect has nodes for each sample
    predictor, free = dx.MCPredictor(model, samples, class_dim=-1), [({0: Dim.DYNAMIC},)]
    program = torch.onnx.export(predictor.export(x).eval(), (x,), dynamic_shapes=free, verbose=False)
    x = torch.cat([x, x[:1] + 1])
    ours = [torch.stack(parts) for parts in zip(*[program(x) for _ in range(60)], strict=True)]
    truth = [predictor(x) for _ in range(60)]
    assert len(ours[0].unique(dim=0)) == 60
    for values, statistic in zip(ours, STATISTICS, strict=True):
        wanted = torch.stack([getattr(result, statistic) for result in truth])
        error = ((values.var(0) + wanted.var(0)) / 60).sqrt()
        assert ((values.mean(0) - wanted.mean(0)).abs() <= 6 * error + 1e-5).all(), statistic


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_scores_quantiles_and_named_outputs(task):
    model, x = mlp()
    predictor = dx.MCPredictor(model, 4000, task=task, chunk_size=1500, output={"a": None}, quantiles=(0.1, 0.9))
    ours, truth = predictor.export(x[:1])(x)["a"], predictor(x)["a"]
    for name in (*STATISTICS, "quantiles"):
        torch.testing.assert_close(getattr(ours, name), getattr(truth, name), rtol=0.15, atol=0.04)
    assert ours.samples == 4000


def test_probabilities_are_renormalised_as_the_predictor_does():
    body, x = mlp()
    predictor = dx.MCPredictor(Net(lambda self, x: self.body(x).softmax(-1) * 0.985, body=body), probabilities=True)
    torch.testing.assert_close(predictor.export(x)(x).mean.sum(1), torch.ones(4))


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_gradients_are_finite_where_the_samples_agree_or_a_probability_is_zero(task):
    offsets = torch.tensor([0, -1e4, 1e4])
    model = Net(lambda self, x: torch.cat([self.drop(x), x[:, :3] + offsets], 1), drop=nn.Dropout())
    x = torch.randn(2, 4, requires_grad=True)
    result = dx.MCPredictor(model, 9, task=task).export(x)(x)
    (result.std.sum() + (0 if task == "regression" else result.mutual_information.sum())).backward()
    assert x.grad.isfinite().all()


def test_it_has_no_python_of_the_models_and_follows_its_weights():
    body, x = mlp()
    calls = []
    model = Net(lambda self, x, scale: calls.append(1) or self.body(x) * scale, body=body)
    module = dx.MCPredictor(model, 8, task="regression").export(x, scale=2)
    calls.clear()
    torch.manual_seed(0)
    first, second = module(x, scale=2).mean, module(x, scale=2).mean
    assert not torch.equal(first, second)
    with torch.no_grad():
        body[-1].bias += 1
    torch.manual_seed(0)
    torch.testing.assert_close(module(x, scale=2).mean, first + 2)
    assert not calls
    with pytest.raises(ValueError, match="is 3, but was 2"):
        module(x, scale=3)
    with pytest.raises(ValueError, match=r"shape \(4, 5\)"):
        module(x[:, :5], scale=2)


def test_gradients():
    model, x = mlp()
    module = dx.MCPredictor(model.double(), 5).export(x.double())

    def uncertainty(x):
        torch.manual_seed(0)
        result = module(x)
        return result.mutual_information.sum() + result.std.sum()

    assert torch.autograd.gradcheck(uncertainty, x.double().requires_grad_())
    uncertainty(x.double()).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


@torch.no_grad()
@pytest.mark.slow
def test_compiled_saved_and_threaded():
    model, x = mlp()
    predictor = dx.MCPredictor(model, 1000)
    module, file = predictor.export(x), io.BytesIO()
    program = torch.export.export(module, (x,))
    torch.export.save(program, file)
    for served in (torch.compile(module, fullgraph=True), torch.export.load(file).module()):
        first = served(x)
        assert_same_statistics(first, predictor(x))
        assert not torch.equal(first.mean, served(x).mean)
    free = torch.export.export(module, (x,), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),)).module()
    for copied in (free, copy.deepcopy(module)):
        assert_same_statistics(copied(x[:3]), predictor(x[:3]))
    with ThreadPoolExecutor(4) as pool:
        means = [result.mean for result in pool.map(module, [x] * 8)]
    assert len(torch.stack(means).unique(dim=0)) == 8


def test_it_never_reads_a_value():
    model, x = mlp()
    module = dx.MCPredictor(model, 8, quantiles=[0.5]).export(x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert module(torch.empty(7, 6)).entropy.shape == (7,)


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (lambda y: y if y.sum() > 0 else -y, "Python"),
        (lambda y: torch.from_numpy(y.numpy()), "numpy"),
        (lambda y: dx.functional.dropout(y, key=dx.make_key(1)), "a key of the model's own"),
        (lambda y: y * 2 if len(y) > 2 else y, "batch size"),
    ],
)
def test_a_model_that_needs_its_python_is_refused(tail, cause):
    model = Net(lambda self, x: tail(self.drop(x)), drop=nn.Dropout())
    with pytest.raises(RuntimeError, match=f"cannot be exported.*{cause}"):
        dx.MCPredictor(model, task="regression").export(torch.randn(4, 3))
