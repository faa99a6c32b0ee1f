import contextlib
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._patch import overrides


def seeded(function, *arguments):
    torch.manual_seed(4)
    return function(*arguments)


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("dropout", 2),
        ("dropout1d", 2),
        ("dropout2d", 4),
        ("dropout3d", 4),
        ("alpha_dropout", 1),
        ("feature_alpha_dropout", 3),
    ],
)
def test_each_function_becomes_ours(name, rank, inplace, context):
    with context():
        x = torch.randn((9, 5, 3, 2)[:rank])
        wanted = seeded(getattr(DF, name), x, 0.4, True)
        with dx.patch():
            out = seeded(getattr(F, name), x, 0.4, True, inplace)
    assert torch.equal(out, wanted)
    assert (out is x) == inplace


@pytest.mark.parametrize("inplace", [False, True])
def test_gradients(device, inplace, launches):
    x = torch.ones(256, device=device, requires_grad=True)
    with dx.patch():
        y = nn.Dropout(inplace=inplace)(x.clone())
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert len(launches) == 2


@pytest.mark.parametrize(
    ("call", "sites"),
    [
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), 1),
        (lambda x: nn.MultiheadAttention(8, 2, dropout=0.1)(x, x, x), 1),
        (lambda x: nn.TransformerEncoderLayer(8, 2, 16)(x), 4),
        (lambda x: nn.LSTM(8, 8, 3, dropout=0.1)(x), 2),
        (lambda x: nn.GRU(8, 8, 2, dropout=0.1)(x), 1),
    ],
)
def test_it_reaches_internal_calls(call, sites, kernel_calls):
    with dx.patch():
        call(torch.randn(5, 3, 8))
    assert len(kernel_calls) == sites


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_attention_becomes_ours(backend, kernel_calls):
    def attention(x, function=F.scaled_dot_product_attention):
        return function(x, x[:, :2], x[:, 2:], dropout_p=0.3, is_causal=True, enable_gqa=True)

    x = torch.randn(2, 4, 40, 8, requires_grad=True)
    run = torch.compile(attention, fullgraph=True, backend=backend) if backend else attention
    with dx.patch():
        out = seeded(run, x)
    (grad,) = torch.autograd.grad(out.sum(), x)
    assert len(kernel_calls) == 2
    if backend != "inductor":  # which seeds its keys in its own way
        wanted = seeded(attention, x, DF.scaled_dot_product_attention)
        torch.testing.assert_close((out, grad), (wanted, *torch.autograd.grad(wanted.sum(), x)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("patched", ["forward", "backward"])
def test_attention_is_replayed_with_its_mask(reentrant, patched):
    def weights(value):
        return F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)

    query, value = torch.randn(1, 2, 16, 8), torch.eye(16).repeat(1, 2, 1, 1).requires_grad_()
    with dx.patch() if patched == "forward" else contextlib.nullcontext():
        out = checkpoint(weights, value, use_reentrant=reentrant)
    with dx.patch() if patched == "backward" else contextlib.nullcontext():
        out.backward(value.detach())
    torch.testing.assert_close(value.grad, out.mT)


def test_it_nests_and_is_fully_undone(launches):
    x = torch.ones(256)
    stock = seeded(F.dropout, x)
    outer = dx.patch()
    with pytest.raises(KeyError), dx.patch():
        raise KeyError
    F.dropout(x)
    assert len(launches) == 1
    outer.undo()
    outer.undo()
    assert torch.equal(seeded(F.dropout, x), stock)
    assert len(launches) == 1


def test_import_patches_nothing_and_loads_no_compiler():
    program = (
        "import sys, torch; torch.manual_seed(0); before = torch.dropout(torch.ones(99), 0.5, True)\n"
        "import dropout_ext; torch.manual_seed(0)\n"
        "assert torch.equal(torch.dropout(torch.ones(99), 0.5, True), before)\n"
        "dropout_ext.Dropout()(before); assert not {'torch._dynamo', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_what_we_cannot_take_stays_with_torch(launches):
    x = torch.ones(64)
    with dx.patch():
        assert F.dropout(x, 0.5, False) is x
        assert F.dropout(x.to("meta")).is_meta
        assert F.dropout(torch.nested.nested_tensor([x, x[:3]], layout=torch.jagged)).is_nested
        assert torch.equal(*torch.func.jvp(F.dropout, (x,), (x,)))
        assert not torch.equal(*torch.vmap(F.dropout, randomness="different")(x.expand(2, 64)))
        for bad in (lambda: F.dropout(x.long()), lambda: torch.dropout(x, 2, True)):
            with pytest.raises(RuntimeError):
                bad()
    assert not launches


def test_a_block_has_no_side_effects():
    dx.patch().undo()
    state = torch.get_rng_state()
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(5):
            with dx.patch():
                warnings.warn("shown once", stacklevel=1)
    assert len(shown) == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_blocks_may_end_while_other_threads_are_in_dropout():
    def block(_):
        with dx.patch():
            return F.dropout(torch.ones(100)).unique().tolist()

    def bare(_):
        return F.dropout(torch.ones(100)).unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert all(values == [0, 2] for values in pool.map(lambda n: (block, bare)[n % 2](n), range(3000)))


def test_export_keeps_pytorchs_dropout():
    with dx.patch():
        program = torch.export.export(nn.Dropout(), (torch.ones(8),)).run_decompositions({})
    assert "dropout_ext" not in str(program.graph)


def test_benchmarks_can_take_the_overrides_away(launches):
    with dx.patch():
        with overrides.removed():
            F.dropout(torch.ones(8))
        assert not launches
        F.dropout(torch.ones(8))
        assert launches
