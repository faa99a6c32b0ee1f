"""The module from `MCPredictor.export`."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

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


NAMES = "mlp converted cnn unet vit encoder causal_attention if_training our_noise fused dropconnect hand_written"


@pytest.mark.parametrize(
    "build",
    [*map(MODELS.get, NAMES.split()), lstm, lambda: (gpt2(), torch.randint(19, (2, 3)))],
    ids=[*NAMES.split(), "lstm", "gpt2"],
)
def test_any_batch_size_gets_the_predictors_statistics(build):
    model, x = build()
    predictor = dx.MCPredictor(model, 1000, task="regression")
    module = predictor.export(x)
    for batch in (x[:1], torch.cat([x, x[:1] + 1])):
        with torch.no_grad():
            assert_same_statistics(module(batch), predictor(batch))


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
