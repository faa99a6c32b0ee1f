"""torch.compile with Inductor. Many operations share each graph, since a compilation takes seconds."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import dropout_ext as dx
import dropout_ext.functional as DF

from ..core.test_randomness import independent
from ..oracle import saved_bytes
from .operations import ALL, LINEAR, SHAPE, value_and_gradient

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


@pytest.mark.parametrize("dynamic", [False, True])
def test_keyed_values_and_gradients_equal_eager(dynamic):
    def everything(x, key, step):
        return torch.stack([operation(x, key=dx.fold_in(key, step)) for operation in ALL.values()])

    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic)
    key = dx.make_key(1, device=DEVICE)
    for step, shape in [(8, (24, 3, 4, 5)), (9, (11, 4, 6, 7))][: 1 + dynamic]:
        x = torch.randn(shape, device=DEVICE)
        results = (value_and_gradient(lambda x, f=f, n=step: f(x, key, n), x) for f in (compiled, everything))
        with torch.compiler.set_stance("default" if step == 8 else "fail_on_recompile"):
            torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_drawn_masks_match_their_gradients(memory_format):
    compiled = torch.compile(lambda xs: [f(x) for f, x in zip(LINEAR.values(), xs, strict=True)], fullgraph=True)
    xs = [torch.ones(SHAPE, device=DEVICE).contiguous(memory_format=memory_format).requires_grad_() for _ in LINEAR]
    ys = compiled(xs)
    assert ys[0].stride() == xs[0].stride()
    for y, grad in zip(ys, torch.autograd.grad([y.sum() for y in ys], xs), strict=True):
        torch.testing.assert_close(grad, y)
        assert y.std() > 0.1


def test_masks_are_independent_and_follow_the_seed(launches):
    module = dx.Dropout()
    compiled = torch.compile(lambda x: (module(x), module(x)), fullgraph=True)
    x = torch.ones(2**16, device=DEVICE)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    assert len(launches) == (4 if DEVICE == "cpu" else 0)  # a GPU has them inlined
    assert independent(*first)
    assert independent(first[0], second[0])
    torch.manual_seed(1)
    assert torch.equal(compiled(x)[0], first[0])
    module.eval()
    assert torch.equal(compiled(x)[0], x)


def test_only_the_key_is_saved():
    x = torch.ones(64, 64, device=DEVICE, requires_grad=True)
    plain = torch.compile(lambda x: DF.fused_dropout(DF.dropout(x + 1), residual=x), fullgraph=True)
    assert 0 < saved_bytes(lambda: plain(x))[1] <= 64
    images = torch.ones(64, 64, 4, 4, device=DEVICE, requires_grad=True)
    channels = torch.compile(lambda x: x + DF.feature_alpha_dropout(x, 0.5, True), fullgraph=True)
    assert 0 < saved_bytes(lambda: channels(images))[1] <= 64


def test_the_fused_backward_stays_one_kernel(launches, monkeypatch):
    monkeypatch.delattr("dropout_ext._ops.fused._activate_backward")
    x = torch.ones(8, 8, device=DEVICE, requires_grad=True)
    torch.compile(dx.FusedDropout(0.5, "gelu"), fullgraph=True, backend="aot_eager")(x).sum().backward()
    assert len(launches) == 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpoint(reentrant, inside):
    def block(x):
        return DF.drop_path(DF.dropout(DF.fused_dropout(x, activation="relu"))) ** 2 / 2

    x = torch.ones(32, 8, device=DEVICE, requires_grad=True)
    if inside:
        y = torch.compile(lambda x: checkpoint(block, x, use_reentrant=reentrant), fullgraph=True)(x)
    else:
        # Compiled for one grad mode and again for the other, which PyTorch's own dropout survives too.
        y = checkpoint(torch.compile(block, fullgraph=True), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)
    assert y.any()


def test_transforms_inside_the_graph():
    def noisy(x):
        y = DF.fused_dropout(DF.dropout(x), activation="relu")
        return y.sum(), y

    def transformed(x):
        return torch.func.grad(noisy, has_aux=True)(x), torch.vmap(DF.dropout, randomness="different")(x.expand(2, -1))

    (grad, y), rows = torch.compile(transformed, fullgraph=True)(torch.ones(256, device=DEVICE))
    assert torch.equal(grad, y)
    assert y.any()
    assert not torch.equal(*rows)


def with_dual(function, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))))


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sin().sum())(x),
    "vjp": lambda f, x: torch.func.vjp(f, x)[1](f(x)),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "dual": with_dual,
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -x])),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).sin().sum())(x),
}


@pytest.mark.skipif(DEVICE != "cpu", reason="the device plays no part")
@pytest.mark.parametrize(("name", "compiler"), [*((name, "aot_eager") for name in TRANSFORMS), ("dual", "eager")])
def test_each_transform_of_each_operation_inside_the_graph(name, compiler):
    def transformed(x, key):
        return TRANSFORMS[name](lambda x: torch.stack([x + operation(x, key=key) for operation in ALL.values()]), x)

    arguments = torch.randn(2, 2, 2, 2, dtype=torch.float64), dx.make_key(1)
    compiled = torch.compile(transformed, fullgraph=True, backend=compiler)
    torch.testing.assert_close(compiled(*arguments), transformed(*arguments))


@pytest.mark.parametrize("name", ["jvp", "dual"])
@pytest.mark.parametrize("functions", [DF, torch.nn.functional], ids=["ours", "patched"])
def test_a_drawn_mask_reaches_the_tangent(name, functions):
    compiled = torch.compile(lambda x: TRANSFORMS[name](lambda x: x + functions.dropout(x), x), fullgraph=True)
    x = torch.ones(64, device=DEVICE)
    with dx.patch():
        out, tangent = compiled(x)
    assert out.unique().tolist() == [1, 3]
    torch.testing.assert_close(tangent, out * x.cos())


def test_p_may_change_between_calls():
    module, x = dx.Dropout(), torch.ones(256, device=DEVICE)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for module.p in (0.5, 0.75, 0.875):
        assert compiled(x).max() == 1 / (1 - module.p)


def test_a_generator_breaks_the_graph_but_stays_right():
    x = torch.ones(256, device=DEVICE, requires_grad=True)
    first, second = (torch.Generator(DEVICE).manual_seed(1) for _ in range(2))
    compiled = torch.compile(lambda x, generator: DF.dropout(x * 1, generator=generator), backend="aot_eager")
    y = compiled(x, first)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert torch.equal(compiled(x, second), y)
    assert not torch.equal(compiled(x, second), y)


def test_past_the_limit_on_recompilations():
    module, x = dx.Dropout(), torch.ones(256, device=DEVICE, requires_grad=True)
    compiled = torch.compile(nn.Sequential(nn.ReLU(), module), backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        for module.p in (0.5, 0.75, 0.875, 0.9375, 0.5):
            y = compiled(x)
            assert y.max() == 1 / (1 - module.p)
            assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_an_input_changed_in_place():
    x = torch.ones(256, device=DEVICE)
    torch.compile(dx.Dropout(inplace=True), fullgraph=True)(x)
    assert x.unique().tolist() == [0, 2]
