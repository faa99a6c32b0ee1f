"""Each optimisation happens, and gives the samples of a replay without it, for tensors of any layout."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dropout_ext as dx
from dropout_ext.mc._replay import optimiser, replay

from .models import Net


def scattered(choice, *shape, low=-1.0):
    """Random values that are transposed, spread out, offset or expanded."""
    order = choice.sample(range(len(shape)), len(shape))
    steps = [choice.choice([1, 1, 2]) for _ in shape]
    whole = torch.empty_permuted([1 + size * step for size, step in zip(shape, steps, strict=True)], order)
    x = whole.uniform_(low, 1)[tuple(slice(1, None, step) for step in steps)]
    return choice.choice([x, x, x.contiguous(), x[:1].expand(shape)])


def bias(choice, size):
    return choice.choice([None, scattered(choice, size), scattered(choice, size)])


def norm(choice, size):
    statistics = scattered(choice, size), scattered(choice, size, low=0.5), bias(choice, size), bias(choice, size)
    return lambda x: F.batch_norm(x, *statistics)


def packed(choice):
    weight, shift = (
        scattered(choice, 130, 256) / 16,
        choice.choice([bias(choice, 130), torch.randn(()), torch.randn(1)]),
    )
    shape = choice.choice([(33,), (5, 9), (1, 2, 37)])
    return lambda drop, x: F.linear(drop(x).flip(0), weight, shift), scattered(choice, *shape, 256), "packed_linear"


def folded_into_linear(choice):
    weight, shift, after = scattered(choice, 5, 7), bias(choice, 5), norm(choice, 5)
    return lambda drop, x: after(F.linear(drop(x), weight, shift)), scattered(choice, 3, 7), "-batch_norm"


def folded_into_convolution(choice):
    dims, groups = choice.randint(1, 3), choice.randint(1, 2)
    weight, shift, after = scattered(choice, 6, 4 // groups, *[2] * dims), bias(choice, 6), norm(choice, 6)
    convolution, x = getattr(F, f"conv{dims}d"), scattered(choice, 2, 4, *[3] * dims)
    return lambda drop, x: after(convolution(drop(x), weight, shift, padding=1, groups=groups)), x, "-batch_norm"


def channels_last(choice):
    weight, shift = scattered(choice, 4, 4, 2, 3), bias(choice, 4)
    convolution, x = (
        choice.choice([F.conv2d, F.conv_transpose2d]),
        scattered(choice, *choice.choice([(), (2,)]), 4, 5, 5),
    )
    return lambda drop, x: convolution(drop(x), weight, shift).flatten(), x, "channels_last"


def constant_channels(choice):
    is_linear, place = choice.random() < 0.5, choice.randint(0, 2)
    weight, shift = scattered(choice, 5, 9, *[2, 2] * (not is_linear)), bias(choice, 5)

    def forward(drop, x):
        parts = [x.sin(), x.cos()]
        parts.insert(place, drop(x))
        return (F.linear if is_linear else F.conv2d)(torch.cat(parts, -1 if is_linear else 1), weight, shift)

    return forward, scattered(choice, 2, 3, 4, 3), "-cat"


def in_place(choice):
    activation, other = choice.choice([F.relu, F.gelu, F.silu, torch.tanh, torch.sigmoid]), scattered(choice, 3, 1)

    def forward(drop, x):
        y = drop(x)
        return drop(activation(y * 2) + other) * y

    return forward, scattered(choice, 2, 3, 4), "add_"


def joined_heads(choice):
    def forward(drop, x):
        out = F.scaled_dot_product_attention(drop(x), x, x, dropout_p=0.2)
        return (out.reshape(out.shape) if dims[0] > 0 else out).transpose(*dims).contiguous().view(2, 5, 12).relu_()

    dims = choice.choice([(1, 2), (-2, -3)])
    return forward, scattered(choice, 2, 3, 5, 4), "-clone"


CASES = packed, folded_into_linear, folded_into_convolution, channels_last, constant_channels, in_place, joined_heads


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("case", CASES)
def test_an_optimised_replay_equals_a_plain_one(monkeypatch, case, seed):
    if case is packed and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    choice, steps = random.Random(seed), []
    torch.manual_seed(seed)
    forward, x, sign = case(choice)
    model = Net(lambda self, x: forward(self.drop, x), drop=nn.Dropout())
    predictor = dx.MCPredictor(model, 5, seed, chunk_size=choice.choice([None, 2]))
    monkeypatch.setattr(replay, "optimised", lambda steps, *_: steps)
    expected = predictor.sample(x)

    monkeypatch.setattr(optimiser, "prefers_onednn", lambda: True)
    monkeypatch.setattr(replay, "optimised", lambda *args: steps.append(optimiser.optimised(*args)) or steps[-1])
    prepared = predictor.prepare()
    prepared.sample(x * 2)
    for each in (predictor, prepared, prepared):
        torch.testing.assert_close(each.sample(x), expected, rtol=1e-4, atol=1e-4)
    for own in steps:
        names = {step.name for step in own}
        if sign == "channels_last":
            (weight,) = (step.args[1] for step in own if step.name.startswith("conv"))
            assert weight.is_contiguous(memory_format=torch.channels_last)
        else:
            assert (sign.lstrip("-") in names) != sign.startswith("-"), names


def test_a_few_rows_do_not_repay_packing(monkeypatch):
    monkeypatch.setattr(optimiser, "prefers_onednn", lambda: True)
    monkeypatch.setattr(optimiser.torch_private, "onednn_weight", lambda _: pytest.fail("it packed the weight"))
    assert dx.MCPredictor(nn.Sequential(nn.Dropout(), nn.Linear(256, 256)), 10)(torch.randn(1, 256)).std.min() > 0
