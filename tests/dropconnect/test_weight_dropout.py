import copy
import pickle

import pytest
import torch
from torch import nn
from torch.func import functional_call

import dropout_ext as dx
import dropout_ext.functional as DF

LAYERS = {
    "conv": (lambda: nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), ["weight"], (2, 3, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose1d(3, 4, 3), ["weight", "bias"], (2, 3, 5)),
    "lstm": (lambda: nn.LSTM(3, 4, 2, bidirectional=True), ["weight_hh_l0", "weight_hh_l1_reverse"], (5, 2, 3)),
    "gru": (lambda: nn.GRU(3, 4), ["weight_hh_l0"], (5, 2, 3)),
    "cell": (lambda: nn.GRUCell(3, 4), ["weight_ih"], (2, 3)),
    "linear": (lambda: nn.Linear(3, 4), ["weight"], (2, 3)),
}


@pytest.fixture(params=LAYERS)
def case(request):
    """A layer with weight dropout, its plain twin, and an input."""
    make, names, shape = LAYERS[request.param]
    plain = make()
    return dx.weight_dropout(copy.deepcopy(plain), names, 0.4), plain, torch.randn(shape)


def first(out):
    return out[0] if isinstance(out, tuple) else out


def seeded(layer, x):
    torch.manual_seed(1)
    return first(layer(x))


def test_train_eval_train(case):
    layer, plain, x = case
    for _ in range(2):
        out = seeded(layer.train(), x)
        torch.manual_seed(1)
        dropped = {name: DF.dropout(getattr(plain, name), 0.4) for name in layer.weight_dropout}
        wanted = first(functional_call(copy.deepcopy(plain), dict(plain.named_parameters()) | dropped, x))
        assert torch.equal(out, wanted)
        torch.testing.assert_close(
            torch.autograd.grad(out.sum(), list(layer.parameters())),
            torch.autograd.grad(wanted.sum(), list(plain.parameters())),
        )
        assert not torch.equal(out, first(layer(x)))
        torch.testing.assert_close(first(layer.eval()(x)), first(plain(x)))


def test_it_follows_updates_casts_and_loads(case):
    layer, plain, x = case
    (first(layer(x)).sum() + first(layer(x)).sum()).backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert not torch.allclose(first(layer.eval()(x)), first(plain(x)))
    assert isinstance(layer, type(plain))
    assert list(layer.state_dict()) == list(plain.state_dict())
    layer.load_state_dict(plain.double().state_dict(), assign=True)
    torch.testing.assert_close(first(layer(x.double())), first(plain(x.double())))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_after_a_training_step(case, duplicate):
    layer, _, x = case
    out = seeded(layer, x)
    twin = duplicate(layer)
    assert type(twin) is type(layer)
    assert torch.equal(seeded(twin, x), out)
    seeded(twin, x).sum().backward()
    assert all(part.grad is None for part in layer.parameters())
    assert all(part.grad is not None for part in twin.parameters())


def test_the_name_in_pickles_stays():
    assert b"cdropout_ext.modules._weight_dropout\nnew_weight_dropped\n" in pickle.dumps(
        dx.weight_dropout(nn.Linear(1, 1)), 2
    )


def test_a_failed_call_leaves_the_parameters(case):
    layer, _, x = case
    before = {name: getattr(layer, name) for name in layer.weight_dropout}
    with pytest.raises((RuntimeError, ValueError)):
        layer(x.double())
    assert all(getattr(layer, name) is parameter for name, parameter in before.items())


def test_monte_carlo_prediction_turns_it_on(case):
    layer, _, x = case
    predictor = dx.MCPredictor(layer.eval(), samples=4, seed=0, task="regression", output=first)
    assert predictor(x).std.max() > 0.01


def test_packed_sequences_and_keywords():
    layer = dx.weight_dropout(nn.GRU(3, 4), "weight_hh_l0")
    packed = nn.utils.rnn.pack_sequence([torch.randn(5, 3), torch.randn(2, 3)])
    outputs = [layer(packed, hx=torch.ones(1, 2, 4))[0].data for _ in range(2)]
    assert not torch.equal(*outputs)


def test_rates_add_up_and_can_change():
    layer, x = dx.weight_dropout(dx.weight_dropout(nn.Linear(9, 9), p=0.2), "bias", 0.3), torch.randn(2, 9)
    assert "weight_dropout={'weight': 0.2, 'bias': 0.3}" in repr(layer)
    layer.weight_dropout.update(weight=0, bias=0)
    assert torch.equal(layer(x), layer.eval()(x))


def test_a_convolution_compiles_whole():
    layer, x = dx.weight_dropout(nn.Conv1d(3, 4, 3)), torch.randn(2, 3, 5)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    out = compiled(x)
    kept = torch.autograd.grad(out.sum(), layer.weight)[0] != 0
    assert 0 < kept.sum() < kept.numel()
    torch.testing.assert_close(out, torch.conv1d(x, 2 * kept * layer.weight, layer.bias))


def test_an_fx_graph_follows_eval():
    model, x = nn.Sequential(dx.weight_dropout(nn.Conv1d(3, 4, 3))), torch.randn(2, 3, 5)
    graph = torch.fx.symbolic_trace(model)
    assert not torch.equal(graph(x), graph(x))
    assert torch.equal(graph.eval()(x), model.eval()(x))


@pytest.mark.parametrize(
    ("layer", "options", "error", "message"),
    [
        (nn.GRU(2, 2), {}, ValueError, r"GRU's \['weight_ih_l0', .* but got 'weight'"),
        (nn.Linear(2, 2, bias=False), {"names": ["weight", "bias"]}, ValueError, r"got \['weight', 'bias'\]"),
        (nn.Linear(2, 2), {"names": []}, ValueError, r"got \[\]"),
        (nn.Linear(2, 2), {"p": 2}, ValueError, "got 2"),
        (nn.LazyLinear(2), {}, ValueError, "call it once"),
        (nn.BatchNorm1d(2), {}, TypeError, "got BatchNorm1d"),
    ],
)
def test_a_refused_layer_is_unchanged(layer, options, error, message):
    kind = type(layer)
    with pytest.raises(error, match=message):
        dx.weight_dropout(layer, **options)
    assert type(layer) is kind
