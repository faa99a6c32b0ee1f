"""Fast dropout, moment propagation and DropConnect's inference, against true samples."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._moments import relu_moments, sigmoid_moments

from ..oracle import expected
from .oracle import KEY, operands

SAMPLES = 10_000


@torch.no_grad()
def true_samples(model, x):
    return model(x.expand(SAMPLES, -1))


def assert_moments(samples, mean, variance):
    """Within five standard errors."""
    squares = (samples - mean).square()
    assert ((samples.mean(0) - mean).abs() <= 5 * samples.std(0) / len(samples) ** 0.5).all()
    assert ((squares.mean(0) - variance).abs() <= 5 * squares.std(0) / len(samples) ** 0.5).all()


def large_bias(layer):
    nn.init.constant_(layer.bias, 2.0)
    return layer


EXACT = {
    "dropout": lambda: [nn.Dropout(0.3), nn.Linear(20, 6)],
    "two_noises": lambda: [dx.GaussianNoise(0.5), dx.MCDropout(0.3), dx.GaussianDropout(0.2), nn.Linear(20, 6)],
    "downscale": lambda: [dx.UniformDropout(), dx.Dropout(0.3, mode="downscale_in_infer"), nn.Linear(20, 6)],
    "dropconnect": lambda: [nn.Dropout(0.1), large_bias(dx.DropConnectLinear(20, 6, p=0.3))],
    "fast_dropout": lambda: [nn.Linear(20, 9), nn.Sigmoid(), nn.Identity(), dx.FastDropoutLinear(9, 6, p=0.3)],
    "relu_of_normal": lambda: [nn.Sequential(dx.FastDropoutLinear(20, 6), nn.ReLU(inplace=True)), nn.Dropout(0.2)],
    "used_twice": lambda: [nn.Dropout(0.3)] * 2,
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_cases(name):
    model, x = nn.Sequential(*EXACT[name]()), torch.randn(1, 20)
    samples = true_samples(model, x)
    mean, variance = dx.propagate_moments(model.eval(), x)
    assert_moments(samples, mean, variance)
    with pytest.raises(AssertionError):
        assert_moments(samples, mean, variance * 1.25)


def test_one_mask_leaves_the_bias():
    layer, x = large_bias(dx.DropConnectLinear(20, 6, p=0.3, per_example=False)), torch.randn(1, 20)
    samples = torch.vmap(layer, randomness="different")(x.expand(SAMPLES, -1))
    assert_moments(samples, *dx.propagate_moments(nn.Sequential(layer), x))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Sigmoid])
def test_a_deep_network_is_close(activation):
    hidden = [part for _ in range(3) for part in (nn.Linear(128, 128), activation(), nn.Dropout(0.3))]
    model, x = nn.Sequential(*hidden, nn.Linear(128, 10)), torch.randn(1, 128)
    samples, (mean, variance) = true_samples(model, x), dx.propagate_moments(model, x)
    assert ((samples.mean(0) - mean).abs() < 0.06 * samples.std(0)).all()
    torch.testing.assert_close(variance[0].sqrt(), samples.std(0), rtol=0.06, atol=0)


def test_relu_known_values_and_far_tails():
    mean, variance = relu_moments(torch.tensor([0, 1, 1e4, -1e4, 3, -3]), torch.tensor([1, 4, 1e-2, 1e-2, 0, 0]))
    torch.testing.assert_close(mean, torch.tensor([0.3989, 1.3956, 1e4, 0, 3, 0]), rtol=2e-4, atol=1e-12)
    torch.testing.assert_close(variance, torch.tensor([0.3408, 2.2138, 1e-2, 0, 0, 0]), rtol=2e-4, atol=1e-12)


def test_sigmoid_against_integration():
    mean, std = torch.cartesian_prod(torch.linspace(-12, 12, 49), torch.tensor([0, 0.1, 0.5, 1, 2, 4, 8, 30])).T
    values = torch.sigmoid(mean + std * torch.special.ndtri((torch.arange(4000) + 0.5) / 4000)[:, None])
    out, variance = sigmoid_moments(mean, std**2)
    torch.testing.assert_close(out, values.mean(0), rtol=0, atol=0.017)
    torch.testing.assert_close(variance, values.var(0), rtol=0, atol=0.017)
    assert not variance[std == 0].any()


def test_without_noise_it_is_the_model():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(6, 4), nn.Sigmoid())
    x = torch.randn(5, 2, 3)
    mean, variance = dx.propagate_moments(model, x)
    assert (x < 0).any()
    assert torch.equal(mean, model(x))
    assert torch.equal(variance, torch.zeros(5, 4))


def test_moments_have_gradients_even_at_zero_variance():
    model = nn.Sequential(dx.DropConnectLinear(3, 4, False), nn.ReLU(), nn.Linear(4, 2), nn.Sigmoid()).double()
    assert torch.autograd.gradcheck(lambda x: dx.propagate_moments(model, x), operands(2, 3, 4, torch.float64)[0])
    model = nn.Sequential(dx.FastDropoutLinear(3, 4), nn.ReLU())
    x = torch.zeros(2, 3, requires_grad=True)
    (sum(dx.propagate_moments(model, x)) + model(x)).sum().backward()
    assert all(part.grad.isfinite().all() for part in (x, *model.parameters()))


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("layer", "error", "message"),
    [
        (nn.Tanh(), TypeError, r"sequential\.1\.0 is a Tanh"),
        (nn.Dropout1d(), TypeError, "is a Dropout1d"),
        (dx.weight_dropout(nn.Linear(4, 4)), TypeError, "is a WeightDroppedLinear"),
        (dx.Dropout(shared_dims=(1,)), ValueError, "shares its noise"),
        (nn.Dropout(1.0), ValueError, "below 1"),
        (hooked(), ValueError, "forward hooks"),
    ],
)
def test_other_layers_are_refused_by_name(layer, error, message):
    with pytest.raises(error, match=message):
        dx.propagate_moments(nn.Sequential(nn.Dropout(), nn.Sequential(layer)), torch.ones(2, 4))


def test_fast_dropout_has_the_moments_of_dropout():
    layer, x = dx.FastDropoutLinear(20, 6, p=0.3), torch.randn(1, 20)
    dropped = F.linear(F.dropout(x.expand(10 * SAMPLES, -1), 0.3), layer.weight, layer.bias)
    assert_moments(true_samples(layer, x), dropped.mean(0), dropped.var(0))


def test_fast_dropout_takes_its_noise_from_the_stream(device):
    inputs = operands(3, 9, 5, device=device)
    x, weight, bias = (part.cpu().double() for part in inputs)
    z = expected("gaussian_noise", torch.zeros(3, 5), 1.0, KEY)
    wanted = F.linear(x, weight, bias) + z * (F.linear(x**2, weight**2) * 0.2 / 0.8).sqrt()
    torch.testing.assert_close(DF.fast_dropout_linear(*inputs, 0.2, key=KEY).cpu(), wanted.float(), atol=1e-4, rtol=0)


def test_fast_dropout_gradients():
    assert torch.autograd.gradcheck(
        lambda *parts: DF.fast_dropout_linear(*parts, key=KEY), operands(2, 3, 2, torch.float64)
    )


@pytest.mark.parametrize("autocast", [False, True])
def test_squares_do_not_overflow_float16(autocast):
    x, weight = torch.full((50, 8), 1000.0), torch.full((2, 8), 1e-4)
    wanted = DF.fast_dropout_linear(x, weight, key=KEY)
    with torch.autocast("cpu", torch.float16, autocast):
        out = DF.fast_dropout_linear(*((x, weight) if autocast else (x.half(), weight.half())), key=KEY)
    torch.testing.assert_close(out, wanted.half(), rtol=0, atol=3e-3)


@pytest.mark.parametrize(("activation", "function"), [("relu", F.relu), (F.relu, F.relu), (torch.tanh, torch.tanh)])
def test_dropconnect_inference_averages_after_the_activation(activation, function):
    layer, x = dx.DropConnectLinear(200, 120), 2 * torch.randn(1, 200)
    wanted = function(true_samples(layer, x)).mean(0, keepdim=True)
    out = dx.dropconnect_inference(layer.eval(), x, activation, SAMPLES, key=KEY)
    torch.testing.assert_close(out, wanted, rtol=0, atol=0.06)
    assert (function(layer(x)) - wanted).abs().max() > 0.15
    assert torch.equal(out, dx.dropconnect_inference(layer, x, activation, SAMPLES, key=KEY))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"layer": nn.Linear(2, 2)}, "got Linear"), ({"activation": "tanh"}, "'tanh'"), ({"samples": 0}, "got 0")],
)
def test_dropconnect_inference_checks_its_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dx.dropconnect_inference(**{"layer": dx.DropConnectLinear(2, 2), "x": torch.ones(2)} | change)
