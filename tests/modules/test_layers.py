"""DropBlock and concrete dropout: their formulas, their derivatives, and how they fit into PyTorch."""

import copy
import itertools
import math
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dropout_ext as dx
import dropout_ext.functional as DF

from ..oracle import expected, saved_bytes

KEY = dx.make_key(5, 9)
SHAPE = (3, 4, 6, 7)

FUNCTIONS = {
    "blocks": partial(DF.drop_block2d, p=0.3, block_size=3),
    "shared_blocks": partial(DF.drop_block2d, p=0.3, block_size=2, shared_dims=(1,)),
    "concrete": partial(DF.concrete_dropout, p=0.3),
    "concrete_channels": partial(DF.concrete_dropout, p=torch.tensor(0.3), shared_dims=(2, 3)),
}
MODULES = {"blocks": lambda: dx.DropBlock2d(0.3, 3), "concrete": lambda: dx.ConcreteDropout(0.3)}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
each_module = pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)


def blocks_one_by_one(x, p, size, shared):
    n, c, height, width = (1 if dim in shared else length for dim, length in enumerate(x.shape))
    tall, wide = min(size, height), min(size, width)
    places = (height - tall + 1, width - wide + 1)
    corners = expected(
        "bernoulli", torch.ones(n, c, *places), p * height * width / (tall * wide * math.prod(places)), KEY
    )
    mask = torch.ones(n, c, height, width, dtype=torch.float64)
    for i, j, row, column in (corners == 0).nonzero().tolist():
        mask[i, j, row : row + tall, column : column + wide] = 0
    return x.double() * mask * mask.numel() / mask.sum()


@pytest.mark.parametrize("shared", [(), (1,), (0,)])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 7, 9, 20])
def test_blocks_against_a_loop(size, shared):
    for shape, memory_format in itertools.product(
        [(6, 5, 11, 8), (9, 8, 1, 9)], [torch.contiguous_format, torch.channels_last]
    ):
        x = torch.randn(shape).contiguous(memory_format=memory_format)
        out = DF.drop_block2d(x, 0.4, size, shared_dims=shared, key=KEY)
        torch.testing.assert_close(out, blocks_one_by_one(x, 0.4, size, shared).float())
        assert out.is_contiguous(memory_format=memory_format)


def test_blocks_cover_each_pixel_as_often_as_torchvisions():
    ops, x = pytest.importorskip("torchvision.ops"), torch.ones(100, 100, 9, 9)
    ours, theirs = ((f(x, 0.2, 3) == 0).float().mean((0, 1)) for f in (DF.drop_block2d, ops.drop_block2d))
    assert ((ours - theirs).abs() < 5 * (2 * theirs * (1 - theirs) / 1e4).sqrt()).all()


def test_blocks_that_cover_everything_give_zeros_and_keep_nan():
    x = torch.ones(2, 2, 3, 3)
    x[0, 0, 0, 0] = math.nan
    torch.testing.assert_close(DF.drop_block2d(x, 1.0, 3), x * 0, equal_nan=True)


def concrete_written_out(x, p, temperature=0.1):
    u = expected("uniform", torch.full(x.shape, 0.5), 0.25, KEY)
    return x * (1 - torch.sigmoid((p.logit() + u.logit()) / temperature)) / (1 - p)


@pytest.mark.parametrize(("p", "temperature"), [(0.1, 0.1), (0.9, 0.67), (1e-4, 0.1)])
def test_concrete_against_its_formula(p, temperature):
    x, p = torch.randn(40, 50, requires_grad=True), torch.tensor(p, requires_grad=True)
    out = DF.concrete_dropout(x, p, temperature=temperature, key=KEY)
    wanted = concrete_written_out(x.double(), p.double(), temperature).float()
    results = ([y, *torch.autograd.grad(y.square().sum(), (x, p))] for y in (out, wanted))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_a_cold_concrete_mask_is_dropout():
    out = DF.concrete_dropout(torch.ones(100_000), 0.3, temperature=1e-4)
    assert (out < 0.5).float().mean() == pytest.approx(0.3, abs=0.0073)
    assert out.mean() == pytest.approx(1, abs=0.011)


@pytest.mark.parametrize("shared", [(), (1,)])
def test_derivatives_with_respect_to_the_rate(shared):
    function = partial(DF.concrete_dropout, temperature=0.5, shared_dims=shared, key=KEY)
    x, p = torch.randn(3, 4).double().requires_grad_(), torch.tensor([0.3]).double().requires_grad_()
    for inputs in ((x, p), (x.detach(), p), (x, p.detach())):
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)
    rates = torch.tensor([0.0, 0.1, 0.6]).double()
    gradient = torch.func.grad(lambda p: function(x, p).sum())
    torch.testing.assert_close(torch.vmap(gradient)(rates), torch.stack([gradient(p) for p in rates]))


@each_function
def test_derivatives(function):
    keyed, x = partial(function, key=KEY), torch.randn(2, 2, 3, 4).double().requires_grad_()
    assert torch.autograd.gradcheck(keyed, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(keyed, x, check_fwd_over_rev=True)
    hessian = torch.func.hessian(lambda x: keyed(x).square().sum())(x)
    torch.testing.assert_close(hessian.view(48, 48), torch.diag(2 * keyed(torch.ones_like(x)).flatten() ** 2))


def assert_one_mask_served_both_passes(function):
    x = torch.ones(SHAPE, requires_grad=True)
    out = function(x)
    out.sum().backward()
    torch.testing.assert_close(x.grad, out)
    assert out.std() > 0.1
    assert not torch.equal(out, function(x))


@each_function
def test_backward_draws_the_same_mask(function):
    assert_one_mask_served_both_passes(function)
    assert_one_mask_served_both_passes(lambda x: function(x).mul_(1))
    for reentrant in (False, True):
        assert_one_mask_served_both_passes(partial(checkpoint, function, use_reentrant=reentrant))


@each_function
def test_a_gradient_without_storage(function):
    x = torch.ones(SHAPE, requires_grad=True)
    function(x).sgn().sum().backward()
    assert not x.grad.any()


def test_no_full_mask_is_saved():
    x = torch.ones(SHAPE, requires_grad=True)
    saved = [saved_bytes(partial(function, x))[1] for function in FUNCTIONS.values()]
    assert saved == [KEY.nbytes, x[:, 0].nbytes, KEY.nbytes + 4, KEY.nbytes + 4]
    assert saved_bytes(partial(dx.ConcreteDropout(), x))[1] < x.nbytes + 64


@each_function
def test_compile(function):
    torch.compiler.reset()
    compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
    assert_one_mask_served_both_passes(compiled(lambda x: checkpoint(function, x, use_reentrant=False)))
    dynamic = compiled(lambda x: function(x, key=KEY), dynamic=True)
    for shape, stance in (((8, 9, 10, 11), "default"), ((15, 12, 23, 18), "fail_on_recompile")):
        x = torch.randn(shape, requires_grad=True)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(dynamic(x), function(x, key=KEY))


def test_compiled_layers_save_no_mask():
    torch.compiler.reset()
    blocks, concrete = (torch.compile(make(), backend="aot_eager", fullgraph=True) for make in MODULES.values())
    x = torch.ones(SHAPE, requires_grad=True)
    for layer, needed in ((blocks, 0), (concrete, x.nbytes)):
        assert_one_mask_served_both_passes(layer)
        assert saved_bytes(partial(layer, x))[1] <= needed + 64


@each_function
def test_vmap(function):
    xs, keys = torch.randn(2, *SHAPE), torch.stack([KEY, dx.make_key(1)])
    for over, run in ((keys, lambda key: function(xs[0], key=key)), (xs, partial(function, key=KEY))):
        torch.testing.assert_close(torch.vmap(run)(over), torch.stack([run(each) for each in over]))
    gradient, ones = torch.func.grad(lambda x: function(x).sum()), torch.ones(2, *SHAPE)
    for run in (function, gradient):
        assert torch.equal(*torch.vmap(run, randomness="same")(ones))
        assert not torch.equal(*torch.vmap(run, randomness="different")(ones))
    assert_one_mask_served_both_passes(lambda x: torch.vmap(function, randomness="different")(x[None])[0])


@each_function
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_once(function, dtype):
    x = torch.randn(SHAPE).to(dtype)
    assert torch.equal(function(x, key=KEY), function(x.float(), key=KEY).to(dtype))


@each_function
def test_seeds_generators_and_calls_that_draw_nothing(function):
    x, empty = torch.randn(SHAPE), torch.ones(0, 2, 3, 3)
    torch.manual_seed(3)
    first, state = function(x), torch.get_rng_state()
    assert torch.equal(function(x, generator=torch.Generator().manual_seed(3)), first)
    assert function(x, training=False) is x
    assert function(x, p=0) is x
    assert function(empty) is empty
    assert torch.equal(torch.get_rng_state(), state)
    assert function(x.to("meta")).shape == SHAPE


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("blocks", {"input": torch.ones(3, 4, 5)}, ValueError, r"got \(3, 4, 5\)"),
        ("blocks", {"input": torch.ones(SHAPE).long()}, TypeError, "got torch.int64"),
        ("blocks", {"block_size": 0}, ValueError, "got 0"),
        ("blocks", {"block_size": 2.5}, TypeError, r"got 2\.5"),
        ("blocks", {"p": 1.5}, ValueError, r"got 1\.5"),
        ("blocks", {"shared_dims": (-1,)}, ValueError, r"shared_dims is \(-1,\)"),
        ("blocks", {"key": KEY, "generator": torch.Generator()}, ValueError, "not both"),
        ("concrete", {"input": torch.ones(3).long()}, TypeError, "got torch.int64"),
        ("concrete", {"p": 1}, ValueError, "below 1"),
        ("concrete", {"p": torch.ones(2)}, ValueError, r"shape \(2,\)"),
        ("concrete", {"temperature": 0}, ValueError, "got 0"),
        ("concrete", {"shared_dims": (4,)}, IndexError, "out of range"),
    ],
)
def test_bad_arguments_are_named_and_draw_nothing(name, change, error, message):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        FUNCTIONS[name](**{"input": torch.ones(SHAPE)} | change)
    assert torch.equal(torch.get_rng_state(), state)


@each_module
class TestModules:
    def test_a_trainer_switches_it_off_and_on(self, make):
        layer, x = make(), torch.ones(SHAPE)
        state, p = copy.deepcopy(layer.state_dict()), layer.p
        assert isinstance(layer, nn.Dropout)
        layer.p = 0
        assert layer(x) is x
        assert not any(parameter.requires_grad for parameter in layer.parameters())
        layer.p = p
        assert layer(x).std() > 0.1
        assert all(parameter.requires_grad for parameter in layer.parameters())
        torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)

    def test_pickles_and_fx_graphs_follow_eval(self, make):
        model, x = nn.Sequential(make()), torch.ones(SHAPE)
        for each in (pickle.loads(pickle.dumps(model)), torch.fx.symbolic_trace(model)):
            assert "p=0.3" in repr(each)
            assert not torch.equal(each(x), each(x))
            assert each.eval()(x) is x

    def test_monte_carlo_prediction_turns_it_on(self, make):
        model, x = nn.Sequential(make()), torch.ones(SHAPE)
        wanted = torch.stack([model(x) for _ in range(200)]).std(0).mean()
        result = dx.MCPredictor(model.eval(), samples=200, seed=0, task="regression")(x)
        torch.testing.assert_close(result.std.mean(), wanted, rtol=0.05, atol=0)


def test_the_penalty_by_hand():
    layer, weight = dx.ConcreteDropout(0.2), torch.full((3, 5), 2.0)
    entropy = -(0.2 * math.log(0.2) + 0.8 * math.log(0.8))
    assert layer.penalty(weight, 10, length_scale=0.5).item() == pytest.approx((15 / 0.8 - 5 * entropy) / 10)
    regression = layer.penalty(weight, 10, length_scale=0.5, task="regression", features=3)
    assert regression.item() == pytest.approx((15 / 0.8 - 6 * entropy) / 10)
    layer.p = 0
    assert layer.penalty(weight, 10, length_scale=0.5).item() == pytest.approx(1.5)


@pytest.mark.parametrize("logit", [-200.0, 200.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_extreme_rate_stays_finite(logit, dtype):
    layer = dx.ConcreteDropout(dtype=dtype)
    nn.init.constant_(layer.p_logit, logit)
    loss = layer(torch.ones(1000, dtype=dtype)).float().mean() + layer.penalty(
        torch.full((9, 9), 300.0, dtype=dtype), 10
    )
    loss.backward()
    assert loss.isfinite()
    assert layer.p_logit.grad.isfinite()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dx.ConcreteDropout(0), "got p=0"),
        (lambda: setattr(dx.ConcreteDropout(), "p", 1), "got p=1"),
        (lambda: dx.ConcreteDropout().penalty(nn.Linear(2, 2), 5), "got Linear"),
        (lambda: dx.ConcreteDropout().penalty(torch.ones(2, 2), 0), "examples .* got 0"),
        (lambda: dx.ConcreteDropout().penalty(torch.ones(2), 5), "as features"),
        (lambda: dx.ConcreteDropout().penalty(torch.ones(2, 2), 5, task="ranking"), "'ranking'"),
        (lambda: dx.DropBlock2d(0.1, -1), "got -1"),
    ],
)
def test_bad_settings(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def learned_rate(examples):
    torch.manual_seed(0)
    x = torch.randn(examples, 1)
    y = 2 * x + torch.randn(examples, 1)
    model = nn.Sequential(nn.Linear(1, 64), nn.ReLU(), dx.ConcreteDropout(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for rows in torch.randint(examples, (300, 64)):
        optimizer.zero_grad()
        penalty = model[2].penalty(model[3].weight, examples, task="regression")
        (F.mse_loss(model(x[rows]), y[rows]) + penalty).backward()
        optimizer.step()
    return model[2].p


def test_the_learned_rate_falls_as_the_data_grows():
    few, more, many = map(learned_rate, (10, 1000, 100_000))
    assert few > 0.4
    assert few > 2 * more > 4 * many
