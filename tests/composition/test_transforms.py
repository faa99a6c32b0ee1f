"""torch.func, dispatch modes, tensor subclasses, autocast and inference mode."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import dropout_ext as dx
import dropout_ext.functional as DF

from .operations import MATMULS, SHAPE, each, each_linear, value_and_gradient

KEY = dx.make_key(2)


@each_linear
def test_grad_and_jvp(operation):
    x = torch.ones(SHAPE)
    y, pullback = torch.func.vjp(operation, x)
    torch.testing.assert_close(pullback(x)[0], y)
    y, tangent = torch.func.jvp(operation, (x,), (x,))
    torch.testing.assert_close(tangent, y)
    assert y.std() > 0.1


@each
def test_jacobians(operation):
    function, x = partial(operation, key=KEY), torch.randn(3, 2, 2, 2)
    wanted = torch.autograd.functional.jacobian(function, x)
    torch.testing.assert_close(torch.func.jacrev(function)(x), wanted)
    torch.testing.assert_close(torch.func.jacfwd(function)(x), wanted)


@each
def test_vmap_randomness(operation):
    x = torch.rand(SHAPE) + 1
    batch = torch.stack([x, x], 2)
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(operation, 2)(batch)
    assert torch.equal(*torch.vmap(operation, 2, randomness="same")(batch))
    assert not torch.equal(*torch.vmap(operation, 2, randomness="different")(batch))


@each
def test_nested_vmap_equals_a_loop(operation):
    xs, keys = torch.randn(2, *SHAPE), torch.stack([dx.fold_in(KEY, n) for n in range(3)])
    out = torch.vmap(lambda key: torch.vmap(lambda x: operation(x + 0 * key[0], key=key))(xs))(keys)
    torch.testing.assert_close(out, torch.stack([torch.stack([operation(x, key=key) for x in xs]) for key in keys]))


@each_linear
def test_per_example_gradients(operation):
    def total(x):
        y = operation(x)
        return y.sum(), y

    grad, y = torch.vmap(torch.func.grad(total, has_aux=True), randomness="different")(torch.ones(2, *SHAPE))
    torch.testing.assert_close(grad, y)


def test_an_unbatched_input_fans_out_in_one_launch(launches):
    x = torch.ones(256, requires_grad=True)
    y = torch.vmap(lambda _: DF.dropout(x), randomness="different")(torch.empty(5))
    assert [geometry.samples for geometry in launches] == [5]
    assert len(y.unique(dim=0)) == 5
    y.sum().backward()
    assert torch.equal(x.grad, y.sum(0))


def test_fold_in_under_vmap():
    keys = torch.vmap(lambda n: dx.fold_in(KEY, n))(torch.arange(4))
    assert torch.equal(keys, torch.stack([dx.fold_in(KEY, n) for n in range(4)]))


@each
@pytest.mark.parametrize("options", [{}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}])
def test_make_fx(operation, options):
    graph = make_fx(lambda x, key: operation(x, key=key), **options)(torch.randn(SHAPE), dx.make_key(77))
    x = torch.randn(SHAPE)
    wanted = value_and_gradient(partial(operation, key=KEY), x)
    torch.testing.assert_close(value_and_gradient(lambda x: graph(x, KEY), x), wanted)


@each
def test_functionalize(operation):
    x = torch.randn(SHAPE)
    torch.testing.assert_close(torch.func.functionalize(operation)(x, key=KEY), operation(x, key=KEY))


@each
@pytest.mark.parametrize("key", [None, KEY], ids=["drawn", "keyed"])
def test_meta_and_fake_tensors(operation, key):
    x = torch.ones(SHAPE, dtype=torch.float16).contiguous(memory_format=torch.channels_last)
    real, meta = operation(x, key=key), operation(x.to("meta"), key=key)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = operation(mode.from_tensor(x), key=key)
    for out in (meta, fake):
        assert (out.shape, out.stride(), out.dtype) == (real.shape, real.stride(), real.dtype)


@each
@pytest.mark.parametrize(
    "context", [torch.inference_mode, partial(torch.autocast, "cpu"), partial(torch.device, "meta")]
)
def test_contexts_change_nothing(operation, context):
    x = torch.randn(SHAPE)
    with context():
        keyed, drawn = operation(x.clone(), key=KEY), operation(x)
        is_autocast = torch.is_autocast_enabled("cpu")
    if is_autocast and operation in MATMULS:
        torch.testing.assert_close(keyed, operation(x.bfloat16(), key=KEY))
    else:
        assert torch.equal(keyed, operation(x, key=KEY))
    assert (drawn.dtype, drawn.device) == (keyed.dtype, x.device)


class Tagged(torch.Tensor):
    pass


@each
def test_a_subclass_is_kept(operation):
    x = torch.randn(SHAPE)
    out = operation(x.as_subclass(Tagged), key=KEY)
    assert type(out) is Tagged
    torch.testing.assert_close(out.as_subclass(torch.Tensor), operation(x, key=KEY))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_go_to_torch(layout):
    x = torch.nested.nested_tensor([torch.ones(9, 8), torch.ones(3, 8)], layout=layout)
    torch.manual_seed(1)
    wanted = torch.nn.functional.dropout(x)
    for function in (dx.Dropout(), partial(DF.fused_dropout, activation="relu")):
        torch.manual_seed(1)
        assert all(map(torch.equal, function(x).unbind(), wanted.unbind()))
    for function in (DF.gaussian_dropout, partial(DF.dropout, key=KEY), partial(DF.mc_dropout, p=0.5, samples=2)):
        with pytest.raises(RuntimeError, match="cannot take a nested tensor"):
            function(x)


def test_opcheck():
    ops, x = torch.ops.dropout_ext, torch.randn(4, 3, 5, requires_grad=True)
    bias, other = torch.randn(5, requires_grad=True), torch.randn(4, 3, 5, requires_grad=True)
    for op, arguments in [
        (ops.noise, (x, KEY, "alpha", 0.3, (0, 1, 2), (), False)),
        (ops.noise, (x, KEY.repeat(4, 1), "gaussian", 0.3, (0, 2, 1), (2,), True)),
        (ops.fused, (x, bias, other, KEY, 0.3, (1, 0, 2), "gelu")),
        (ops.fused_backward, (other, x, None, KEY, 0.3, (0, 1, 2), "silu")),
        (ops.noise, (x, KEY, "uniform", 0.3, (0, 1, 2), (), False, (9, 9, 9, 1, 2, 3))),
        (ops.fold_in, (KEY, torch.tensor(3))),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "arguments",
    [
        (KEY.repeat(3, 1), "bernoulli", 0.5, (0, 1), (), True),
        (KEY, "bernoulli", 0.5, (1, 0), (), True),
        (KEY, "bernoulli", 0.5, (0, 0), (), False),
        (KEY, "bernoulli", 1.5, (0, 1), (), False),
        (KEY, "beta", 0.5, (0, 1), (), False),
    ],
)
def test_the_bare_operator_refuses_what_would_misuse_memory(arguments):
    with pytest.raises((ValueError, RuntimeError)):
        torch.ops.dropout_ext.noise(torch.ones(4, 8), *arguments)
