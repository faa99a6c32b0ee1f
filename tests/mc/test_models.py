"""Samples against true train-mode sampling, and against each other across routes."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import dropout_ext as dx

from .models import MODELS, Net, distribution_gap, encoder, mlp, train_mode_samples

each_model = pytest.mark.parametrize("name", MODELS)


@each_model
def test_samples_are_distributed_as_in_train_mode(name):
    model, x = MODELS[name]()
    count = 150 if name == "resnet18" else 600
    ours = dx.MCPredictor(model, count, seed=1).sample(x)
    assert ours.std(0).max() > 0
    assert distribution_gap(ours, train_mode_samples(model, count, lambda model: model(x))) < 5


def test_the_comparison_notices_missing_sites():
    model, x = encoder()
    partial = dx.MCPredictor(model, 600, seed=1, sites="*.dropout*").sample(x)
    assert distribution_gap(partial, train_mode_samples(model, 600, lambda model: model(x))) > 5


@each_model
def test_samples_do_not_depend_on_the_chunk_size_or_the_route(name):
    model, x = MODELS[name]()
    # Reading the output in Python forces a run of the whole model for each sample.
    looped = dx.MCPredictor(model, 12, seed=2, output=lambda y: (y, y.tolist())[0])
    assert looped.explain(x).chunk_size is None
    expected = looped.sample(x)
    for chunk_size in (1, 2, 5, None):
        predictor = dx.MCPredictor(model, 12, seed=2, chunk_size=chunk_size)
        torch.testing.assert_close(predictor.sample(x), expected, rtol=1e-4, atol=1e-4)
        explanation = predictor.explain(x)
        assert (explanation.chunk_size is None) == (name == "branch"), explanation


@each_model
def test_model_inputs_and_generator_are_left_alone(name):
    model, x = MODELS[name]()
    for index, module in enumerate(model.modules()):
        module.training = index % 2 == 0
    flags = [module.training for module in model.modules()]
    state, original = {name: value.clone() for name, value in model.state_dict().items()}, x.clone()
    generator = torch.get_rng_state()
    dx.MCPredictor(model, 4, seed=0, task="regression")(x)
    assert [module.training for module in model.modules()] == flags
    torch.testing.assert_close((dict(model.state_dict()), x), (state, original), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    "name",
    [
        "mlp",
        "cnn",
        "lstm",
        "packed",
        "encoder",
        "our_noise",
        "fused",
        "dropconnect",
        "branch",
        "attention_after_dropout",
    ],
)
def test_every_backend_draws_the_same_samples(device, name):
    model, x = MODELS[name]()
    model, x = model.double(), x.double()
    with dx.use_backend("reference"):
        expected = dx.MCPredictor(model, 4, seed=3).sample(x)
    predictor = dx.MCPredictor(model.to(device), 4, seed=3)
    torch.testing.assert_close(predictor.sample(x.to(device)).cpu(), expected, rtol=1e-4, atol=1e-4)


def test_a_chunk_is_one_launch_a_site_and_the_prefix_runs_once(launches):
    model, x = mlp()
    predictor = dx.MCPredictor(model, 21, chunk_size=10)
    with torch.profiler.profile(acc_events=True) as profile:
        predictor(x)
    assert [geometry.samples for geometry in launches] == [10, 10, 10, 10, 1, 1]
    assert sum(event.name == "aten::addmm" for event in profile.events()) == 3 + 2 * 3


def flops_a_sample(model, x):
    counts = []
    for samples in (2, 3):
        with FlopCounterMode(display=False) as counter:
            dx.MCPredictor(model, samples).sample(x)
        counts.append(counter.get_total_flops())
    return counts[1] - counts[0]


def test_constant_channels_are_not_computed_for_each_sample():
    skip = Net(
        lambda self, x: self.conv(torch.cat([x, self.drop(x), x], 1)), drop=nn.Dropout(), conv=nn.Conv1d(6, 5, 1)
    )
    assert flops_a_sample(skip, torch.ones(1, 2, 7)) == 7 * 2 * 2 * 5


def test_the_sum_of_a_hundred_ones():
    samples = dx.MCPredictor(nn.Dropout(0.5), 4096, seed=0).sample(torch.ones(100)).sum(1)
    assert samples.mean() == pytest.approx(100, abs=0.8)
    assert samples.var() == pytest.approx(100, abs=11)


@pytest.mark.download
@pytest.mark.slow
def test_pretrained_distilbert():
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        ["not bad", "it is long"], padding=True, return_tensors="pt"
    )
    predictor = dx.MCPredictor(model, 150, seed=0)
    explanation = predictor.explain(**batch)
    assert sum(site.on and site.kind == "attention" for site in explanation.sites) == 6
    assert sum(site.on for site in explanation.sites) == 14
    assert explanation.chunk_size is not None
    truth = train_mode_samples(model, 150, lambda model: model(**batch).logits)
    assert distribution_gap(predictor.sample(**batch).logits, truth) < 5
