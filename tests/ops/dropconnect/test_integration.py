"""DropConnect under autograd, transforms, the compiler and autocast, and its errors."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dropout_ext as dx
import dropout_ext.functional as DF

from ...oracle import saved_bytes
from .oracle import KEY, assert_matches, expected, operands, with_gradients


@pytest.fixture(params=[True, False], ids=["per_example", "one_mask"])
def per_example(request):
    return request.param


@pytest.fixture
def keyed(per_example):
    return partial(DF.dropconnect_linear, p=0.3, per_example=per_example, key=KEY)


def assert_one_mask_served_both_passes(function):
    """The output is linear in x and in the weight, so each times its gradient sums to the output's sum."""
    x, weight, _ = operands(4, 16, 5)
    out = function(x, weight)
    out.sum().backward()
    torch.testing.assert_close((x * x.grad).sum(), out.sum())
    torch.testing.assert_close((weight * weight.grad).sum(), out.sum())
    assert not torch.allclose(out, F.linear(x, weight))
    assert not torch.equal(out, function(x, weight))


def test_first_and_second_derivatives_in_both_directions(keyed):
    inputs = operands(2, 3, 2, torch.float64)
    assert torch.autograd.gradcheck(keyed, inputs, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(keyed, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("wanted", range(3), ids=["x", "weight", "bias"])
def test_second_derivatives_of_one_input(keyed, wanted):
    inputs = [part.requires_grad_(i == wanted) for i, part in enumerate(operands(2, 3, 2, torch.float64))]
    assert torch.autograd.gradgradcheck(lambda *parts: keyed(*parts).sin(), inputs, check_fwd_over_rev=True)


def test_hessians_and_batched_gradients(keyed, per_example):
    x, weight, bias = operands(2, 3, 2, torch.float64)
    written_out = partial(expected, p=0.3, per_example=per_example)
    ours, theirs = (
        torch.func.hessian(lambda *parts, f=f: f(*parts).sin().sum(), (0, 1, 2))(x, weight, bias)
        for f in (keyed, written_out)
    )
    torch.testing.assert_close(ours, theirs)
    grads = torch.randn(3, 2, 2, dtype=torch.float64)
    ours, theirs = (
        torch.autograd.grad(f(x, weight, bias), (x, weight, bias), grads, is_grads_batched=True)
        for f in (keyed, written_out)
    )
    torch.testing.assert_close(ours, theirs)


def test_a_gradient_without_storage(keyed):
    inputs = operands(2, 3, 2)
    keyed(*inputs).sgn().sum().backward()
    assert not any(part.grad.any() for part in inputs)


def test_the_output_can_be_updated_in_place(keyed, per_example):
    ours = with_gradients(lambda *parts: keyed(*parts).relu_(), inputs := operands((2, 3), 9, 4))
    theirs = with_gradients(lambda *parts: expected(*parts, 0.3, KEY, per_example).relu().float(), inputs)
    torch.testing.assert_close(ours, theirs)


def test_only_the_operands_are_saved(keyed):
    x, weight, bias = operands(8, 32, 16)
    assert saved_bytes(lambda: keyed(x, weight, bias))[1] == x.nbytes + weight.nbytes
    assert saved_bytes(lambda: keyed(x, weight.detach()))[1] == weight.nbytes


def test_seeds_and_generators(per_example):
    function, inputs = partial(DF.dropconnect_linear, per_example=per_example), operands(4, 16, 5)
    assert_one_mask_served_both_passes(function)
    torch.manual_seed(3)
    first = function(*inputs)
    state = torch.get_rng_state()
    assert torch.equal(function(*inputs, generator=torch.Generator().manual_seed(3)), first)
    assert torch.equal(function(*inputs, training=False), F.linear(*inputs))
    assert torch.equal(function(*inputs, p=0), F.linear(*inputs))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(per_example, reentrant):
    function = partial(DF.dropconnect_linear, per_example=per_example)
    assert_one_mask_served_both_passes(partial(checkpoint, function, use_reentrant=reentrant))


def test_compile_with_dynamic_rows(keyed, per_example):
    compiled = torch.compile(lambda *parts: keyed(*parts), backend="aot_eager", fullgraph=True, dynamic=True)
    assert_matches(compiled, operands((6, 3), 9, 4), 0.3, KEY, per_example)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches(compiled, operands((5, 7), 9, 4), 0.3, KEY, per_example)


def test_compiled_checkpoint_draws_fresh_masks(per_example):
    def function(x, weight):
        return checkpoint(DF.dropconnect_linear, x, weight, per_example=per_example, use_reentrant=False)

    assert_one_mask_served_both_passes(torch.compile(function, backend="aot_eager", fullgraph=True))


def test_a_recorded_graph_can_be_differentiated(per_example):
    def function(x, weight, bias, key):
        return DF.dropconnect_linear(x, weight, bias, 0.3, per_example=per_example, key=key)

    graph = make_fx(function)(*operands(3, 9, 4), dx.make_key(1))
    assert_matches(lambda *parts: graph(*parts, KEY), operands(3, 9, 4), 0.3, KEY, per_example)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # raised inside opcheck
def test_the_operators_pass_opcheck(per_example):
    (x, weight, bias), grad_out = operands(3, 9, 4), torch.randn(3, 4, requires_grad=True)
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(torch.ops.dropout_ext.dropconnect, (x, weight, bias, KEY, 0.3, per_example))
    for factors in ((x, weight), (None, weight), (x, None)):
        arguments = grad_out, *factors, KEY, 0.3, per_example
        torch.library.opcheck(torch.ops.dropout_ext.dropconnect_backward, arguments, test_utils=checks)


def test_vmap(per_example):
    function = partial(DF.dropconnect_linear, per_example=per_example)
    x, weight, bias = operands(3, 16, 4)
    keys = torch.stack([dx.make_key(n) for n in range(4)])
    over_keys = torch.vmap(lambda key: function(x, weight, bias, key=key))(keys)
    torch.testing.assert_close(over_keys, torch.stack([function(x, weight, bias, key=key) for key in keys]))

    copies = partial(torch.vmap, lambda x: function(x, weight, bias))
    assert torch.equal(*copies(randomness="same")(x.expand(2, 3, 16)))
    assert not torch.equal(*copies(randomness="different")(x.expand(2, 3, 16)))
    assert copies(randomness="same")(x.expand(0, 3, 16)).shape == (0, 3, 4)
    with pytest.raises(RuntimeError, match="randomness"):
        copies()(x.expand(2, 3, 16))


def test_gradients_for_each_example(keyed):
    x, weight, bias = operands(3, 9, 4)
    gradient = torch.func.grad(lambda weight, row: keyed(row, weight, bias).square().sum())
    torch.testing.assert_close(
        torch.vmap(gradient, (None, 0))(weight, x),
        torch.stack([torch.autograd.grad(keyed(row, weight, bias).square().sum(), weight)[0] for row in x]),
    )


def test_autocast(keyed):
    inputs = operands(3, 9, 4)
    with torch.autocast("cpu", torch.bfloat16):
        out, *gradients = with_gradients(keyed, inputs)
        assert keyed(*(part.double() for part in inputs)).dtype == torch.float64
    wanted, *wanted_gradients = with_gradients(keyed, [part.bfloat16() for part in inputs])
    torch.testing.assert_close(
        [out, *gradients], [wanted, *(part.float() for part in wanted_gradients)], rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 5)}, ValueError, r"x has shape \(2, 5\) and weight \(3, 4\)"),
        ({"x": torch.ones(())}, ValueError, r"x has shape \(\)"),
        ({"weight": torch.ones(4)}, ValueError, r"weight \(4,\)"),
        ({"weight": None}, TypeError, "weight has to be a Tensor, but got NoneType"),
        ({"bias": torch.ones(4)}, ValueError, r"bias has shape \(4,\) but weight has \(3, 4\)"),
        ({"bias": 0.5}, TypeError, "bias has to be a Tensor, but got float"),
        ({"bias": torch.ones(3).double()}, TypeError, "bias has dtype torch.float64 but x has torch.float32"),
        ({"weight": torch.ones(3, 4, device="meta")}, ValueError, "weight is on meta but x is on cpu"),
        ({"x": torch.ones(2, 4).long()}, TypeError, "x is a tensor of dtype torch.int64"),
        ({"weight": torch.ones(3, 4).to_sparse()}, TypeError, "layout torch.sparse_coo"),
        ({"p": 1.5}, ValueError, "1.5"),
        ({"key": torch.ones(3)}, ValueError, r"shape \(3,\)"),
        ({"key": KEY, "generator": torch.Generator()}, ValueError, "not both"),
    ],
)
def test_bad_arguments_are_named_and_draw_nothing(change, error, message):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        DF.dropconnect_linear(**{"x": torch.ones(2, 4), "weight": torch.ones(3, 4)} | change)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "shapes",
    [[(2, 3), (5, 4), (3, 4)], [(2, 3), (2, 4), (3, 5)], [(2, 3), None, (4, 4)], [(2, 3), None, None]],
    ids=str,
)
def test_the_backward_operator_checks_its_shapes(shapes):
    parts = [None if shape is None else torch.ones(shape) for shape in shapes]
    with pytest.raises(ValueError, match=r"shape|needs x or the weight"):
        torch.ops.dropout_ext.dropconnect_backward(*parts, KEY, 0.5, True)


@pytest.mark.parametrize("freed", range(3), ids=["x", "weight", "bias"])
def test_freed_storage_is_refused(freed):
    inputs = operands(2, 3, 2)
    inputs[freed].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        DF.dropconnect_linear(*inputs)


@pytest.mark.parametrize("kind", [dx.DropConnectLinear, dx.FastDropoutLinear])
class TestLayers:
    def test_it_is_a_linear_layer_in_eval_mode(self, kind):
        layer, plain, x = kind(6, 4, p=0.2), nn.Linear(6, 4), torch.randn(3, 6)
        layer.load_state_dict(plain.state_dict())
        assert isinstance(layer, nn.Linear)
        assert "p=0.2" in repr(layer)
        assert not torch.allclose(layer(x), plain(x))
        assert torch.equal(layer.eval()(x), plain(x))

    def test_copies_and_pickles(self, kind):
        layer, x, file = kind(6, 4, False, 0.2), torch.randn(3, 6), io.BytesIO()
        torch.save(layer, file)
        outputs = []
        for each in (layer, copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            torch.manual_seed(1)
            outputs.append(each(x))
        assert torch.equal(outputs[0], outputs[1])
        assert torch.equal(outputs[0], outputs[2])

    def test_an_fx_graph_follows_eval(self, kind):
        model, x = nn.Sequential(kind(6, 4)), torch.randn(3, 6)
        graph = torch.fx.symbolic_trace(model)
        assert not torch.equal(graph(x), graph(x))
        assert torch.equal(graph.eval()(x), model.eval()(x))

    def test_it_compiles_whole(self, kind):
        layer, x = torch.compile(kind(6, 4), backend="aot_eager", fullgraph=True), torch.randn(3, 6)
        assert not torch.equal(layer(x), layer(x))

    def test_monte_carlo_prediction_turns_it_on(self, kind):
        model, x = nn.Sequential(kind(20, 4, p=0.3)).eval(), torch.randn(2, 20)
        result = dx.MCPredictor(model, samples=1000, seed=0, task="regression")(x)
        torch.testing.assert_close(result.std, dx.propagate_moments(model, x)[1].sqrt(), rtol=0.12, atol=0)

    def test_on_the_meta_device(self, kind):
        assert kind(6, 4, device="meta")(torch.empty(2, 3, 6, device="meta")).shape == (2, 3, 4)

    def test_bad_rates(self, kind):
        with pytest.raises(ValueError, match=r"-0\.1"):
            kind(6, 4, p=-0.1)
        with pytest.raises(TypeError, match=r"p=0\.3"):
            kind(6, 4, 0.3)


@pytest.mark.parametrize("per_example", [False, True])
@pytest.mark.parametrize("needs_x", [False, True])
def test_the_flop_counter_counts_a_linear_layer(per_example, needs_x):
    def count(function):
        x, weight = torch.randn(2, 3, 8, requires_grad=needs_x), torch.randn(5, 8, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            function(x, weight).sum().backward()
        return counter.get_total_flops()

    dropped = count(lambda x, weight: DF.dropconnect_linear(x, weight, per_example=per_example))
    assert dropped == count(torch.nn.functional.linear) > 0
