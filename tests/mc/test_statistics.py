import math

import pytest
import torch
from torch import nn

import dropout_ext as dx
from dropout_ext.mc._ranks import Ranks
from dropout_ext.mc._statistics import Head, Statistics

from .models import Net, mlp, unet

FIELDS = "mean", "std", "standard_error", "entropy", "expected_entropy", "mutual_information", "variation_ratio"


def direct(probabilities, dim):
    """The definitions, for samples along dimension 0 and classes along ``dim`` of one sample."""
    count, mean, std = len(probabilities), probabilities.mean(0), probabilities.std(0)
    entropy = -torch.xlogy(mean, mean).sum(dim)
    expected = -torch.xlogy(probabilities, probabilities).mean(0).sum(dim)
    votes = nn.functional.one_hot(probabilities.movedim(dim + 1, -1).argmax(-1), mean.shape[dim]).sum(0)
    values = (
        mean,
        std,
        std / math.sqrt(count),
        entropy,
        expected,
        entropy - expected,
        1 - votes.amax(-1).double() / count,
    )
    return dict(zip(FIELDS, values, strict=True))


def assert_matches(result, expected):
    actual = {name: getattr(result, name).double().cpu() for name in expected}
    torch.testing.assert_close(actual, {name: x.cpu() for name, x in expected.items()}, rtol=2e-5, atol=2e-6)


def reduced(samples, task="classification", class_dim=None, chunk=3, probabilities=False):
    moments = Statistics(Head(task, class_dim, probabilities), samples)
    for part in samples.split(chunk):
        moments.add(part)
    return moments.result(len(samples), Ranks(None))


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((5,), 0),
        ((7, 2), 1),
        ((37, 3), 1),
        ((3, 70), 1),
        ((2, 1500), 1),
        ((2, 4, 5, 7), 1),
        ((2, 3, 17), 2),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_statistics_follow_their_definitions(device, shape, dim, dtype):
    logits = (3 * torch.randn(7, *shape)).to(device, dtype)
    result = reduced(logits, class_dim=dim)
    assert result.mean.dtype == torch.promote_types(dtype, torch.float32)
    assert_matches(result, direct(logits.double().softmax(dim + 1), dim))


@pytest.mark.parametrize("classes", [2, 40])
def test_two_opposed_certainties(device, classes):
    logits = torch.full((8, 1, classes), -math.inf, device=device)
    logits[::2, :, 0] = logits[1::2, :, 1] = 1e4
    result = reduced(logits)
    scores = [getattr(result, name).item() for name in FIELDS[3:]]
    assert scores == pytest.approx([math.log(2), 0, math.log(2), 0.5])


@pytest.mark.parametrize("classes", [3, 40])
def test_nan_reaches_only_its_own_example(device, classes):
    logits = torch.randn(4, 3, classes, device=device)
    logits[2, 1, 2] = math.nan
    result = reduced(logits)
    for name in FIELDS:
        assert getattr(result, name).isnan().reshape(3, -1).all(1).tolist() == [False, True, False], name
        assert not getattr(result, name)[::2].isnan().any()


@pytest.mark.parametrize(("shape", "dim"), [((4, 6, 19, 2), 1), ((2, 300, 3), 1), ((3, 50), 1)])
def test_strided_logits_and_ties(device, shape, dim):
    logits = torch.randint(3, (5, *reversed(shape)), device=device).float().permute(0, *range(len(shape), 0, -1))
    assert_matches(reduced(logits, class_dim=dim), direct(logits.double().softmax(dim + 1), dim))


def test_the_fused_kernel_runs(device, backend):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        reduced(torch.randn(2, 3, 4, device=device))
    has_no_kernel = backend in ("reference", "cuda")  # on a GPU it is Triton's
    assert any(event.name == "aten::softmax" for event in profile.events()) == has_no_kernel


def test_threads_share_the_positions():
    logits = torch.randn(3, 2, 5, 3001)
    for dim in (1, 2):
        assert_matches(reduced(logits, class_dim=dim), direct(logits.double().softmax(dim + 1), dim))


def test_an_empty_batch():
    model, x = mlp()
    result = dx.MCPredictor(model, 5)(x[:0])
    assert (result.std.shape, result.variation_ratio.shape) == ((0, 3), (0,))


def test_a_tiny_spread_survives_a_large_mean_and_a_long_run():
    samples = 1e4 + 1e-2 * torch.randn(20_000, 4)
    result = reduced(samples, "regression", chunk=7)
    torch.testing.assert_close(result.std, samples.double().std(0).float(), rtol=1e-5, atol=0)


def test_a_tiny_spread_of_probabilities_survives(device):
    logits = torch.tensor([0.0, 1.0, 2.0], device=device) + 1e-4 * torch.randn(50, 2, 3, device=device)
    torch.testing.assert_close(reduced(logits).std, logits.double().softmax(-1).std(0).float(), rtol=5e-3, atol=0)


def test_classification_and_mc_dropout_predict():
    model, x = mlp()
    predictor = dx.MCPredictor(model, 20, seed=0, chunk_size=6)
    expected = direct(predictor.sample(x).double().softmax(-1), 1)
    assert_matches(predictor(x), expected)
    triple = expected["mean"], expected["std"], expected["std"].mean(1)
    torch.testing.assert_close(dx.mc_dropout_predict(model, x, n_samples=20, seed=0), tuple(x.float() for x in triple))


def test_segmentation_and_the_class_dimension():
    model, x = unet()
    predictor = dx.MCPredictor(model, 10, 0, "segmentation")
    assert_matches(predictor(x), direct(predictor.sample(x).double().softmax(2), 1))
    with pytest.raises(ValueError, match=r"\(2, 3, 4, 4\).*class_dim"):
        dx.MCPredictor(model)(x)
    assert dx.MCPredictor(model, 4, class_dim=-1)(x).entropy.shape == (2, 3, 4)
    with pytest.raises(IndexError, match="class_dim 4"):
        dx.MCPredictor(model, class_dim=4)(x)
    with pytest.raises(ValueError, match="multilabel"):
        dx.MCPredictor(nn.Dropout())(torch.ones(4, 1))


def test_multilabel_treats_each_label_as_two_classes():
    model, x = mlp()
    predictor = dx.MCPredictor(model, 20, 0, "multilabel")
    p = predictor.sample(x).double().sigmoid()
    expected = direct(torch.stack([1 - p, p], 1), 0)
    expected |= {name: expected[name][1] for name in FIELDS[:3]}
    assert_matches(predictor(x), expected)
    assert_matches(dx.MCPredictor(model.append(nn.Sigmoid()), 20, 0, "multilabel", probabilities=True)(x), expected)


def test_regression():
    model, x = mlp()
    predictor = dx.MCPredictor(model, 20, 0, "regression")
    samples, result = predictor.sample(x).double(), predictor(x)
    assert_matches(result, {"mean": samples.mean(0), "std": samples.std(0)})
    torch.testing.assert_close(result.predictive_std(0.25), (samples.var(0) + 0.25).sqrt().float())
    with pytest.raises(AttributeError, match="regression"):
        _ = result.entropy


def test_a_model_that_returns_probabilities_has_to_say_so():
    inner, x = mlp()
    model = Net(lambda self, x: self.inner(x).softmax(-1)[:2], inner=inner)
    with pytest.raises(ValueError, match="probabilities=True"):
        dx.MCPredictor(model)(x)
    predictor = dx.MCPredictor(model, 10, 0, probabilities=True)
    assert_matches(predictor(x), direct(predictor.sample(x).double(), 1))
    with pytest.raises(ValueError, match="outside"):
        dx.MCPredictor(inner, probabilities=True)(x)
