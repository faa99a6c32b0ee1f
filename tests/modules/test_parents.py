"""Layers with noisy weights, as trainers and PyTorch's attention and encoder layers treat them."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental.optimization import remove_dropout

import dropout_ext as dx

LINEARS = {
    "dropconnect": dx.DropConnectLinear,
    "fast_dropout": dx.FastDropoutLinear,
    "weight_dropout": lambda *sizes: dx.weight_dropout(nn.Linear(*sizes), ["weight", "bias"]),
    "both": lambda *sizes: dx.weight_dropout(dx.DropConnectLinear(*sizes), p=0.2),
}
each_linear = pytest.mark.parametrize("make", LINEARS.values(), ids=LINEARS)


def dropouts(model):
    return [module for module in model.modules() if isinstance(module, nn.Dropout)]


def is_noisy(call, x):
    return not torch.equal(call(x), call(x))


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="eager")


@each_linear
def test_a_trainer_switches_the_noise_off_and_on(make):
    original, x = make(8, 8), torch.randn(3, 8)
    layer, text = copy.deepcopy(original), repr(original)
    rates = {module: module.p for module in dropouts(layer)}
    fast = compiled(layer)
    assert is_noisy(fast, x)
    for module in rates:
        module.p = 0
    for call in (layer, fast):
        assert torch.equal(call(x), nn.functional.linear(x, layer.weight, layer.bias))
    assert is_noisy(original, x)
    for module, p in rates.items():
        module.p = p
    assert repr(layer) == text
    assert list(layer.state_dict()) == ["weight", "bias"]


@each_linear
def test_tools_that_delete_dropout_keep_the_weights(make):
    model, x = nn.Sequential(make(8, 8)), torch.randn(3, 8)
    wanted = nn.functional.linear(x, model[0].weight, model[0].bias)
    assert torch.equal(remove_dropout(model).eval()(x), wanted)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Dropout):
            model.set_submodule(name, nn.Identity())
    assert torch.equal(model.train()(x), wanted)


@each_linear
def test_a_compiled_vmap(make):
    run = torch.compile(torch.vmap(make(8, 8), randomness="different"), backend="aot_eager", fullgraph=True)
    assert not torch.equal(*run(torch.ones(2, 3, 8)))


def test_a_trainer_switches_off_layers_from_an_old_pickle():
    saved = torch.load(Path(__file__).parents[1] / "stored/modules-0.1.0.pt", weights_only=False)
    layers, x = saved["modules"]["layers"][13:16], torch.randn(3, 4)
    assert all(is_noisy(layer, x) for layer in layers)
    for module in dropouts(layers):
        module.p = 0
    assert not is_noisy(layers, x)


@each_linear
@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["eager", "compiled"])
def test_attention_refuses_noise_on_its_out_proj(make, wrap):
    attention, x = nn.MultiheadAttention(8, 2), torch.randn(3, 2, 8)
    attention.out_proj = make(8, 8)
    for model in (attention, dx.weight_dropout(copy.deepcopy(attention), "out_proj.weight")):
        with pytest.raises(RuntimeError, match="without calling it"):
            wrap(model)(x, x, x)
    assert not is_noisy(lambda x: attention.eval()(x, x, x)[0], x)


@each_linear
@pytest.mark.parametrize("name", ["linear1", "linear2"])
@torch.no_grad()
def test_an_encoder_in_eval_mode_runs_a_layer_in_training_mode(make, name):
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True), torch.randn(2, 5, 8)
    setattr(layer, name, make(8, 8))
    assert is_noisy(layer, x)
    assert not is_noisy(layer.eval(), x)
    layer.get_submodule(name).train()
    assert is_noisy(layer, x)
    assert is_noisy(compiled(layer), x)


@torch.no_grad()
def test_a_padded_encoder_in_eval_mode_runs_attention_with_weight_dropout():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True), torch.randn(2, 5, 8)
    dx.weight_dropout(layer.self_attn, "out_proj.weight")
    encoder, padding = nn.TransformerEncoder(layer, 2).eval(), torch.arange(5).expand(2, 5) > 3
    for layer in encoder.layers:
        layer.self_attn.train()
    assert is_noisy(lambda x: encoder(x, src_key_padding_mask=padding), x)
