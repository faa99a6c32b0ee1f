"""Fast dropout, moment propagation and DropConnect's inference, against true samples."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._moments.rules import probit_sigmoid_moments, relu_moments, sigmoid_moments_and_series

from ..ops.dropconnect.oracle import KEY, operands
from ..oracle import expected, saved_bytes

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
    "two_linears": lambda: [nn.Dropout(0.3), nn.Linear(20, 4), nn.Linear(4, 30), dx.GaussianNoise(), nn.Linear(30, 6)],
    "noisy_linears": lambda: [
        dx.FastDropoutLinear(20, 3, p=0.2),
        large_bias(dx.DropConnectLinear(3, 30, p=0.1)),
        dx.Dropout(0.1, mode="downscale_in_infer"),
        dx.FastDropoutLinear(30, 6, p=0.1),
    ],
    "mask_before_relu": lambda: [dx.GaussianNoise(1.0), nn.Dropout(0.4), nn.Identity(), nn.Dropout(0.2), nn.ReLU()],
    "mask_before_sigmoid": lambda: [nn.Dropout(0.4), dx.Dropout(0.2, mode="downscale_in_infer"), nn.Sigmoid()],
    "sigmoid_of_normal": lambda: [dx.GaussianNoise(0.7), nn.Linear(20, 20), nn.Sigmoid(), nn.Linear(20, 6)],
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


@pytest.mark.parametrize(("activation", "gain"), [(nn.ReLU, 1.2), (nn.Sigmoid, 4.0)])
def test_eight_layers_with_correlated_units_are_within_five_percent(activation, gain):
    hidden = [part for _ in range(8) for part in (nn.Linear(64, 64), activation(), nn.Dropout(0.1))]
    model, x = nn.Sequential(*hidden, nn.Linear(64, 10)), torch.randn(1, 64)
    for layer in model[3::3]:  # a low rank correlates the units, as training does
        weight = torch.randn(len(layer.weight), 6) @ torch.randn(6, 64)
        layer.weight.data = gain * (weight - weight.mean(1, keepdim=True)) / (6 * 64) ** 0.5
        nn.init.constant_(layer.bias, 0.3)
    true_std = true_samples(model, x).std(0)
    full, diagonal = (dx.propagate_moments(model, x, kind)[1].sqrt() / true_std for kind in ("full", "diagonal"))
    assert (full - 1).abs().median() < 0.05 < (diagonal - 1).abs().median()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Sigmoid])
@pytest.mark.parametrize("std", [0.1, 10.0])
def test_copies_of_a_unit_stay_copies(activation, std):
    copies, average = nn.Linear(1, 50, bias=False), nn.Linear(50, 1, bias=False)
    nn.init.ones_(copies.weight)
    nn.init.constant_(average.weight, 1 / 50)
    alone = dx.propagate_moments(nn.Sequential(dx.GaussianNoise(std), activation()), x := torch.zeros(1, 1))
    model = nn.Sequential(dx.GaussianNoise(std), copies, activation(), average)
    torch.testing.assert_close(dx.propagate_moments(model, x), alone, rtol=1e-4, atol=0)


def test_covariance_passes_through_flatten():
    layers = nn.Dropout(0.3), nn.Linear(2, 5), nn.Flatten(-2), nn.Dropout(0.1), nn.Linear(15, 4), nn.Flatten(1)
    model, x = nn.Sequential(*layers, nn.Linear(8, 3)), torch.randn(2, 2, 3, 2)
    with torch.no_grad():
        samples = model(x.repeat(SAMPLES, 1, 1, 1)).view(SAMPLES, 2, 3)
    assert_moments(samples, *dx.propagate_moments(model, x))
    model[1] = dx.DropConnectLinear(2, 5, per_example=False)
    with pytest.raises(ValueError, match="one mask for several positions"):
        dx.propagate_moments(model, x)


def deep(width=6):
    hidden = nn.Linear(width, width), nn.ReLU(), dx.DropConnectLinear(width, width), nn.Sigmoid()
    return nn.Sequential(nn.Dropout(0.2), *hidden, nn.Linear(width, 2))


def test_chunks_change_nothing_and_save_only_their_input(monkeypatch):
    model, x = deep(), torch.randn(5, 2, 6, requires_grad=True)

    def moments_and_gradients():
        moments, saved = saved_bytes(lambda: dx.propagate_moments(model, x))
        return [*moments, *torch.autograd.grad(sum(moments).sum(), (x, *model.parameters()))], saved

    whole, _ = moments_and_gradients()
    monkeypatch.setattr("dropout_ext._moments.propagate._CHUNK_ELEMENTS", 600)
    chunked, saved = moments_and_gradients()
    torch.testing.assert_close(chunked, whole)
    assert saved == x.nbytes + sum(parameter.nbytes for parameter in model.parameters())
    torch.testing.assert_close(torch.func.grad(lambda x: sum(dx.propagate_moments(model, x)).sum())(x), whole[2])


def test_chunks_have_second_derivatives_with_a_layer_that_is_used_twice(monkeypatch):
    monkeypatch.setattr("dropout_ext._moments.propagate._CHUNK_ELEMENTS", 1)
    layer = nn.Linear(2, 2).double()
    model, x = nn.Sequential(nn.Dropout(0.2), layer, nn.ReLU(), layer), torch.randn(3, 2).double().requires_grad_()

    def moments(x, _):
        return dx.propagate_moments(model, layer(x))

    assert torch.autograd.gradcheck(moments, (x, layer.weight), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(moments, (x, layer.weight))


@pytest.mark.parametrize("shape", [(6,), (0, 6), (2, 0, 6)], ids=str)
def test_single_and_empty_inputs(shape):
    assert [part.shape for part in dx.propagate_moments(deep(), torch.ones(shape))] == 2 * [(*shape[:-1], 2)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_covariance_in_half_precision(dtype):
    model, x = deep(), torch.randn(3, 6)
    wanted = dx.propagate_moments(model, x)
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(dx.propagate_moments(model, x), wanted, rtol=0.05, atol=5e-3, check_dtype=False)
    mean, variance = dx.propagate_moments(model.to(dtype), x.to(dtype))
    assert (mean.dtype, variance.dtype) == (dtype, torch.float32 if dtype == torch.float16 else dtype)
    torch.testing.assert_close(variance.float(), wanted[1], rtol=0.05, atol=0)


def test_the_limit_on_width_holds_only_where_covariance_matters():
    with torch.device("meta"):
        x, wide, shallow = torch.ones(2, 4097), deep(4097), nn.Sequential(*deep(4097)[:3])
    with pytest.raises(ValueError, match=r"sequential\.1 needs a matrix of 4,097 x 4,097"):
        dx.propagate_moments(wide, x)
    assert dx.propagate_moments(wide, x, covariance="diagonal")[1].shape == (2, 2)
    assert dx.propagate_moments(shallow, x)[1].shape == (2, 4097)


def test_bad_calls():
    with pytest.raises(ValueError, match="got 'low rank'"):
        dx.propagate_moments(deep(), torch.ones(6), "low rank")
    with pytest.raises(ValueError, match=r"sequential\.1 takes 6 features, but its input has shape \(2, 3\)"):
        dx.propagate_moments(deep(), torch.ones(2, 3))


def test_relu_known_values_and_far_tails():
    mean, variance = relu_moments(torch.tensor([0, 1, 1e4, -1e4, 3, -3]), torch.tensor([1, 4, 1e-2, 1e-2, 0, 0]))
    torch.testing.assert_close(mean, torch.tensor([0.3989, 1.3956, 1e4, 0, 3, 0]), rtol=2e-4, atol=1e-12)
    torch.testing.assert_close(variance, torch.tensor([0.3408, 2.2138, 1e-2, 0, 0, 0]), rtol=2e-4, atol=1e-12)


def test_sigmoid_against_integration():
    mean, std = torch.cartesian_prod(torch.linspace(-12, 12, 49), torch.tensor([0, 0.1, 0.5, 1, 2, 4, 8, 30])).T
    values = torch.sigmoid(mean + std * torch.special.ndtri((torch.arange(4000) + 0.5) / 4000)[:, None])
    out, variance = probit_sigmoid_moments(mean, std**2)
    torch.testing.assert_close(out, values.mean(0), rtol=0, atol=0.017)
    torch.testing.assert_close(variance, values.var(0), rtol=0, atol=0.017)
    assert not variance[std == 0].any()


def test_the_sigmoid_of_full_covariance_keeps_small_variances_accurate():
    stds = torch.tensor([1e-4, 0.1, 1, 1.99, 2.01, 4, 30, 300])
    mean, std = torch.cartesian_prod(torch.linspace(-8, 8, 17), stds).T
    z = torch.linspace(-9, 9, 9001, dtype=torch.float64)[:, None]
    weights, values = (-z * z / 2).softmax(0), torch.sigmoid(mean + std * z)
    change = values - (wanted := (weights * values).sum(0))
    (out, variance), series = sigmoid_moments_and_series(mean, std**2)
    torch.testing.assert_close(out, wanted.float(), rtol=1e-3, atol=0)
    torch.testing.assert_close(variance, (weights * change**2).sum(0).float(), rtol=1e-3, atol=0)
    for term, polynomial in zip(series, (z, (z * z - 1) / 2**0.5, (z**3 - 3 * z) / 6**0.5), strict=True):
        assert ((term - (weights * change * polynomial).sum(0)).abs() < 1e-3 * variance.sqrt()).all()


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
    model = deep(3).double()
    assert torch.autograd.gradcheck(lambda x: dx.propagate_moments(model, 9 * x), operands(2, 3, 4, torch.float64)[0])
    model = nn.Sequential(dx.FastDropoutLinear(3, 4), nn.ReLU(), nn.Linear(4, 3), nn.ReLU(), *deep(3))
    x = torch.zeros(2, 3, requires_grad=True)
    (sum(dx.propagate_moments(model, x)) + model(x)).sum().backward()
    assert all(part.grad.isfinite().all() for part in (x, *model.parameters()))


def hooked(layer):
    layer.register_forward_hook(lambda *_: None)
    return layer


def wrapped(layer):
    layer.forward = partial(layer.forward)
    return layer


@pytest.mark.parametrize(
    ("layer", "error", "message"),
    [
        (nn.Tanh(), TypeError, r"sequential\.1\.0 is a Tanh"),
        (nn.Dropout1d(), TypeError, "is a Dropout1d"),
        (dx.weight_dropout(nn.Linear(4, 4)), TypeError, "is a WeightDroppedLinear"),
        (dx.Dropout(shared_dims=(1,)), ValueError, "shares its noise"),
        (nn.Dropout(1.0), ValueError, "below 1"),
        (hooked(nn.Linear(4, 4)), ValueError, "forward hooks"),
        (hooked(nn.Sequential(nn.ReLU())), ValueError, "a Sequential, has forward hooks"),
        (wrapped(nn.Sequential(nn.ReLU())), ValueError, "replaced on the instance"),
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


@pytest.mark.parametrize("source", ["default", "generator", "key"])
@pytest.mark.parametrize("kind", ["module", "closure", "random"])
def test_dropconnect_inference_keeps_no_draws_and_has_the_right_gradients(kind, source, monkeypatch):
    monkeypatch.setattr("dropout_ext._moments.propagate._DRAWS_A_CHUNK", 20)
    layer, prelu = dx.DropConnectLinear(3, 4).double(), nn.PReLU().double()
    activation = {"module": prelu, "closure": prelu.forward, "random": partial(F.dropout, p=0.3)}[kind]
    x = torch.randn(2, 3).double().requires_grad_()

    def infer(x, *_):
        torch.manual_seed(1)
        options = {"generator": {"generator": torch.Generator().manual_seed(1)}, "key": {"key": KEY}}.get(source, {})
        return dx.dropconnect_inference(layer, x, activation, 5, **options)

    assert torch.autograd.gradcheck(infer, (x, layer.weight, prelu.weight), fast_mode=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        infer(x)
    # A whole chunk has 16 draws. The first chunk is tried once to learn that a closure holds a parameter.
    assert saved.count(16) == (kind == "closure")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"layer": nn.Linear(2, 2)}, "got Linear"), ({"activation": "tanh"}, "'tanh'"), ({"samples": 0}, "got 0")],
)
def test_dropconnect_inference_checks_its_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dx.dropconnect_inference(**{"layer": dx.DropConnectLinear(2, 2), "x": torch.ones(2)} | change)
