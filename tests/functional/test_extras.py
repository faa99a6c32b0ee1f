"""What PyTorch does not have: more modules, keys, generators, shared dimensions and modes."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import dropout_ext as dx
import dropout_ext.functional as DF

from ..oracle import KINDS, apply

KEY = dx.make_key(9)


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (dx.GaussianDropout(0.3, shared_dims=(1,)), lambda x: DF.gaussian_dropout(x, 0.3, shared_dims=[-1])),
        (dx.UniformDropout(), lambda x: DF.uniform_dropout(x, 0.25)),
        (dx.GaussianNoise(2.0), lambda x: DF.gaussian_noise(x, 2.0)),
        (dx.DropPath(0.4), lambda x: DF.dropout(x, 0.4, shared_dims=(1,))),
        (dx.Dropout(0.4, shared_dims=(0,)), lambda x: DF.dropout(x, 0.4, shared_dims=(0,))),
    ],
)
def test_modules(module, function):
    x = torch.randn(16, 8)
    torch.manual_seed(1)
    wanted = function(x)
    assert not torch.equal(wanted, x)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        torch.manual_seed(1)
        assert torch.equal(twin(x), wanted)
        assert twin.eval()(x) is x


@pytest.mark.parametrize(("module", "parent"), [(dx.MCDropout, nn.Dropout), (dx.MCAlphaDropout, nn.AlphaDropout)])
def test_mc_modules_stay_on(module, parent):
    layer = module(0.5).eval()
    assert isinstance(layer, parent)
    assert len(layer(torch.ones(64)).unique()) == 2


@pytest.mark.parametrize("module", [dx.MCDropout, dx.MCAlphaDropout])
@pytest.mark.parametrize("copied", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_an_encoder_in_eval_mode_does_not_skip_them(module, copied):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    layer.dropout2 = module(0.5)
    encoder, x = copied(nn.TransformerEncoder(layer, 2).eval()), torch.randn(2, 5, 8)
    for model in (encoder, torch.compile(encoder, backend="aot_eager", fullgraph=True)):
        assert not torch.equal(model(x), model(x))
    assert b"keep_called" not in pickle.dumps(encoder)


def test_drop_path_takes_its_switches_by_keyword():
    x = torch.ones(64, 3)
    for call in (lambda: dx.DropPath(0.5, True), lambda: DF.drop_path(x, 0.5, True, False)):
        with pytest.raises(TypeError, match="positional"):
            call()
    assert dx.DropPath(0.5)(x).unique(dim=0).tolist() == [[0] * 3, [2] * 3]
    assert dx.DropPath(0.5, scale_by_keep=False)(x).unique(dim=0).tolist() == [[0] * 3, [1] * 3]
    assert dx.DropPath(0.5, inplace=True)(x) is x


@pytest.mark.parametrize("layer", [dx.GaussianDropout, dx.UniformDropout, dx.DropPath, dx.FusedDropout])
def test_a_trainer_can_switch_every_rate_off(layer):
    model, x = nn.Sequential(layer(0.5)), torch.ones(64, 2)
    assert not torch.equal(model(x), x)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    assert torch.equal(model(x), x)


def test_a_tool_that_removes_dropout_keeps_the_fused_activation():
    from torch.fx.experimental.optimization import remove_dropout

    model = nn.Sequential(dx.FusedDropout(0.5, "relu")).eval()
    assert remove_dropout(model)(torch.tensor([-1.0, 1.0])).tolist() == [0, 1]


def test_downscale_in_infer():
    module, x = dx.Dropout(0.25, mode="downscale_in_infer"), torch.ones(64)
    assert module(x).unique().tolist() == [0, 1]
    assert module.eval()(x).unique().tolist() == [0.75]


def test_a_generator_is_the_only_one_that_moves(device):
    x = torch.ones(256, device=device)
    state = torch.cuda.get_rng_state if x.is_cuda else torch.get_rng_state
    before = state()
    first, second = (torch.Generator(device).manual_seed(5) for _ in range(2))
    out = DF.dropout(x, generator=first)
    assert torch.equal(out, DF.dropout(x, generator=second))
    assert not torch.equal(out, DF.dropout(x, generator=first))
    DF.dropout(x, key=KEY)
    assert torch.equal(state(), before)


def test_changing_a_key_after_forward_does_not_change_backward():
    x, key = torch.ones(64, requires_grad=True), KEY.clone()
    y = DF.dropout(x, key=key)
    key += 1
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_p_may_be_any_real_number_type():
    x, p = torch.ones(64), torch.tensor(0.25)
    assert torch.equal(DF.dropout(x, p, key=KEY), DF.dropout(x, np.float32(0.25), key=KEY))
    assert torch.equal(DF.dropout(x, p.fill_(0.5), key=KEY), DF.dropout(x, 0.5, key=KEY))


@pytest.mark.parametrize("shared", [(), (1,), (0, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_gradcheck(kind, shared):
    x = torch.randn(3, 2, 4, dtype=torch.float64, requires_grad=True)
    for function in (
        lambda x: apply(kind, x, 0.3, KEY, shared),
        lambda x: apply(kind, x * x, 0.3, KEY, shared, inplace=True),
        lambda x: DF.mc_dropout(x, 0.3, 2, kind=kind, shared_dims=shared, key=KEY),
    ):
        assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True)


def test_tensors_without_plain_storage():
    x = torch.ones(64, requires_grad=True)
    DF.dropout(x).sgn().sum().backward()  # the gradient is a zero tensor
    assert not x.grad.any()
    y = DF.dropout(x)
    assert torch.equal(torch.autograd.grad(y, x, torch.eye(64), is_grads_batched=True)[0], y.diag())
    assert torch.equal(DF.dropout(x._neg_view(), key=KEY), -DF.dropout(x, key=KEY))


def test_mc_dropout_with_nothing_to_drop():
    x = torch.randn(3, 4)
    out = DF.mc_dropout(x, 0.0, 2)
    assert torch.equal(out, torch.stack([x, x]))
    assert out.is_contiguous()
    assert DF.mc_dropout(x[:0], 0.5, 2).shape == (2, 0, 4)
    assert DF.mc_dropout(x[0, 0], 0.5, 5).shape == (5,)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: DF.dropout(x, inplace=True, shared_dims=(2,)), IndexError, r"\(2,\).*2 dimensions"),
        (lambda x: DF.dropout(x, inplace=True, shared_dims=(1, -1)), ValueError, "twice"),
        (lambda x: DF.dropout(x, inplace=True, shared_dims=1), TypeError, "sequence of integers, but got 1"),
        (lambda x: DF.dropout(x, inplace=True, mode="up"), ValueError, "'up'"),
        (lambda x: DF.dropout(x, inplace=True, key=7), TypeError, "make_key"),
        (lambda x: DF.dropout(x, inplace=True, key=KEY[:1]), ValueError, r"shape \(1,\)"),
        (lambda x: DF.dropout(x, inplace=True, key=KEY.to("meta")), ValueError, "meta"),
        (lambda x: DF.dropout(x, key=KEY, generator=torch.Generator()), ValueError, "not both"),
        (lambda x: DF.dropout(x, generator=3), TypeError, "generator"),
        (lambda x: DF.dropout(x.tolist()), TypeError, "Tensor, but got list"),
        (lambda x: DF.gaussian_dropout(x, 1.0, inplace=True), ValueError, "below 1"),
        (lambda x: DF.gaussian_dropout(x.to_sparse()), RuntimeError, "sparse"),
        (lambda x: DF.gaussian_noise(x, -1.0), ValueError, "std.*-1.0"),
        (lambda x: DF.mc_dropout(x, 0.5, 0), ValueError, "samples.*got 0"),
        (lambda x: DF.mc_dropout(x, 0.5, 2.0), TypeError, "samples.*got 2.0"),
        (lambda x: DF.mc_dropout(x, 0.5, 2, kind="beta"), ValueError, "'beta'"),
        (lambda x: dx.UniformDropout(1.0), ValueError, "below 1"),
        (lambda x: dx.use_backend("gpu").__enter__(), ValueError, "'gpu'"),
    ],
)
def test_bad_input(call, error, message):
    x = torch.ones(4, 6)
    with pytest.raises(error, match=message):
        call(x)
    assert (x == 1).all()
