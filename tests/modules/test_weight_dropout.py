import copy
import io
import pickle
import pkgutil
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

import dropout_ext as dx
import dropout_ext.functional as DF


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)


class Transposed(nn.Module):
    """Shaped like Hugging Face's Conv1D, with a default that the instance overrides and a count of its calls."""

    gain, calls = 1, 0

    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.randn(3, 4)), 2

    def forward(self, x):
        self.calls += 1
        return self.gain * x @ self.weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4))

    def forward(self, x):
        return self.layers(x)


LAYERS = {
    "attention": (lambda: SelfAttention(4, 2, batch_first=True), ["in_proj_weight", "out_proj.weight"], (2, 3, 4)),
    "own": (Transposed, ["weight"], (2, 3)),
    "nested": (Block, ["layers.0.weight", "layers.2.weight"], (2, 3)),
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
        dropped = {name: DF.dropout(plain.get_parameter(name), 0.4) for name in layer.weight_dropout}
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


def through_weights_only(layer):
    torch.save(layer, file := io.BytesIO())
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
    with torch.serialization.safe_globals([pkgutil.resolve_name(name) for name in names]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), through_weights_only]
)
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
    before = {name: layer.get_parameter(name) for name in layer.weight_dropout}
    with pytest.raises((RuntimeError, ValueError)):
        layer(x.double())
    assert all(layer.get_parameter(name) is parameter for name, parameter in before.items())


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
    layer.weight_dropout = {"bias": 0.1}
    assert layer.weight_dropout == {"bias": 0.1}
    layer.weight_dropout["weight"] = 1.0
    assert not layer.train()(x).diff(dim=0).any()
    with pytest.raises(ValueError, match="got 'wieght'"):
        layer.weight_dropout["wieght"] = 0.1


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
        (nn.Linear(2, 2), {"shared_dims": (2,)}, IndexError, "2 dimensions"),
        (nn.Sequential(nn.Linear(2, 2)), {"names": "0.weight"}, TypeError, "got Sequential"),
        (nn.MultiheadAttention(2, 1), {}, ValueError, "'in_proj_weight', .*'out_proj.weight'"),
        (nn.MultiheadAttention(2, 1).out_proj, {}, TypeError, r"weight_dropout\(attention, 'out_proj.weight'\)"),
        (nn.Embedding(2, 2, max_norm=1.0), {}, ValueError, "max_norm"),
        (nn.EmbeddingBag(2, 2, sparse=True), {"shared_dims": (1,)}, ValueError, "sparse gradients"),
    ],
)
def test_a_refused_layer_is_unchanged(layer, options, error, message):
    kind = type(layer)
    with pytest.raises(error, match=message):
        dx.weight_dropout(layer, **options)
    assert type(layer) is kind


def dropped_share(layer, x, weight):
    (gradient,) = torch.autograd.grad(first(layer(x)).square().sum(), weight)
    return (gradient == 0).float().mean().item()


def test_revert_gives_the_plain_layer_back(case):
    layer, plain, x = case
    assert type(dx.revert(layer)) is type(plain)
    assert vars(layer).keys() == vars(plain).keys()
    assert repr(layer) == repr(plain)
    assert torch.equal(first(layer(x)), first(plain(x)))


@pytest.mark.parametrize("name", ["attention", "own", "nested"])
def test_compile_checkpoint_and_vmap(name):
    make, names, shape = LAYERS[name]
    layer, x = dx.weight_dropout(make(), names), torch.randn(shape)
    torch.compiler.reset()
    for call in (
        torch.compile(layer, backend="aot_eager", fullgraph=True),
        partial(checkpoint, layer, use_reentrant=False),
    ):
        assert 0.1 < dropped_share(call, x, layer.get_parameter(names[-1])) < 0.9
    if name != "attention":  # PyTorch warns that its attention kernel has no batching rule
        assert not torch.equal(*torch.vmap(layer, randomness="different")(x.expand(2, *shape)))


def test_attention_takes_keywords_and_stays_whole_in_an_fx_graph():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = dx.weight_dropout(nn.MultiheadAttention(4, 2), "out_proj.weight")

        def forward(self, x):
            return self.attention(x, x, value=x, need_weights=False)[0]

    model, x = Net(), torch.randn(3, 2, 4)
    for call in (torch.compile(model, backend="aot_eager", fullgraph=True), graph := torch.fx.symbolic_trace(model)):
        assert not torch.equal(call(x), call(x))
    assert torch.equal(graph.eval()(x), model.eval()(x))


def test_the_first_call_can_be_compiled_for_a_new_kind_of_submodule():
    class Inner(nn.Linear):
        pass

    block = Block()
    block.layers = Inner(3, 4)
    layer = torch.compile(dx.weight_dropout(block, "layers.weight"), backend="aot_eager", fullgraph=True)
    assert 0.1 < dropped_share(layer, torch.randn(2, 3), block.layers.weight) < 0.9


def test_what_forward_assigns_is_kept():
    layer = dx.weight_dropout(Transposed())
    for _ in range(2):
        layer(torch.ones(3))
    assert layer.calls == 2


def test_a_weight_that_forward_does_not_read_is_an_error():
    class Indirect(Transposed):
        def forward(self, x):
            return x @ next(self.parameters())

    with pytest.raises(RuntimeError, match=r"did not read \['weight'\]"):
        dx.weight_dropout(Indirect())(torch.ones(3))


def test_hugging_faces_conv1d():
    layer = dx.weight_dropout(pytest.importorskip("transformers.pytorch_utils").Conv1D(40, 50), p=0.3)
    assert dropped_share(layer, torch.randn(2, 50), layer.weight) == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"max_norm": 1.0}, {"padding_idx": 0}], ids=str)
def test_an_embedding_drops_whole_words(options, dtype):
    plain, words = nn.Embedding(50, 6, dtype=dtype, **options), torch.randint(50, (4, 30))
    layer = dx.weight_dropout(copy.deepcopy(plain), p=0.3, shared_dims=(-1,))
    out, rows = seeded(layer, words), plain(words)
    torch.manual_seed(1)
    table = DF.dropout(plain.weight, 0.3, shared_dims=(1,))
    assert torch.equal(out, table[words])
    assert torch.equal(layer.weight, plain.weight)
    out.sum().backward()
    (rows.float() * table[words].any(-1, keepdim=True) / 0.7).sum().backward()
    torch.testing.assert_close(layer.weight.grad, plain.weight.grad)
    assert torch.equal(layer.eval()(words), plain(words))


def test_whole_words_compile_and_vmap():
    layer, words = dx.weight_dropout(nn.Embedding(50, 6), shared_dims=(1,)), torch.arange(50)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for outs in ([compiled(words), compiled(words)], torch.vmap(layer, randomness="different")(words.expand(2, -1))):
        assert not torch.equal(*outs)
        assert torch.equal(outs[0], 2 * layer.weight * outs[0].any(1, keepdim=True))


@pytest.mark.parametrize("order", [1, -1], ids=["parametrised_first", "dropped_first"])
def test_a_parametrised_weight_is_dropped_after_it_is_computed(order):
    layer, eye = nn.Linear(30, 30, bias=False), torch.eye(30)
    for change in (parametrizations.weight_norm, dx.weight_dropout)[::order]:
        change(layer)
    assert list(layer.state_dict()) == list(parametrizations.weight_norm(nn.Linear(30, 30, bias=False)).state_dict())
    for call in (layer, copy.deepcopy(layer), torch.compile(layer, backend="aot_eager", fullgraph=True)):
        out = call(eye).T
        assert 0.4 < (out == 0).float().mean() < 0.6
        torch.testing.assert_close(out, 2 * layer.weight * (out != 0))
    out.sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())

    reverted = dx.revert(copy.deepcopy(layer))
    torch.testing.assert_close(reverted(eye).T, layer.weight)
    assert type(parametrize.remove_parametrizations(reverted, "weight")) is nn.Linear
    parametrize.remove_parametrizations(layer, "weight")
    assert dropped_share(layer, eye, layer.weight) == pytest.approx(0.5, abs=0.1)


def test_a_pruned_weight():
    layer = dx.weight_dropout(prune.random_unstructured(nn.Linear(40, 40), "weight", 0.5))
    for _ in range(2):
        assert dropped_share(layer, torch.ones(40), layer.weight_orig) == pytest.approx(0.75, abs=0.05)


def test_accelerates_hooks_come_after_the_dropout_or_are_refused():
    accelerate = pytest.importorskip("accelerate")
    layer, x = nn.Linear(40, 40), torch.ones(40)
    accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.ModelHook())
    with pytest.raises(ValueError, match="Call weight_dropout first"):
        dx.weight_dropout(layer)
    accelerate.hooks.remove_hook_from_module(layer)
    assert dropped_share(dx.weight_dropout(layer), x, layer.weight) == pytest.approx(0.5, abs=0.06)

    for noisy in (layer, dx.DropConnectLinear(40, 40), dx.FastDropoutLinear(40, 40)):
        accelerate.cpu_offload(noisy, torch.device("cpu"))
        assert not torch.equal(noisy(x), noisy(x))
    with pytest.raises(ValueError, match="Remove the wrapper"):
        dx.revert(layer)
    accelerate.hooks.remove_hook_from_module(layer)
    assert torch.equal(dx.revert(layer)(x), layer(x))


def test_a_forward_wrapped_by_hand():
    early, late, x = nn.Linear(40, 40), dx.weight_dropout(nn.Linear(40, 40)), torch.ones(40)
    for layer in (early, late):
        layer.forward = partial(layer.forward)
    with pytest.raises(ValueError, match="replaced on the instance"):
        dx.weight_dropout(early)
    for layer in (late, pickle.loads(pickle.dumps(late))):
        assert dropped_share(layer, x, layer.weight) == pytest.approx(0.5, abs=0.06)
