"""dropout_add_norm against its formula in float64."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import dropout_ext as dx
import dropout_ext.functional as DF

from ..oracle import DTYPES, expected, saved_bytes

KEY = dx.make_key(5, 6)
PARTS = ("x", "residual", "weight", "bias", "x_bias", "scale")
USUAL = PARTS[:4]
f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def leaves(shape, dtypes=f32, device="cpu", names=PARTS):
    dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes,) * 6
    shapes = (shape, shape, *[shape[-1:]] * 4)
    parts = {name: torch.randn(s).to(device, dtype) for name, s, dtype in zip(PARTS, shapes, dtypes, strict=True)}
    return {name: part.requires_grad_() for name, part in parts.items() if name in names}


def ours(x, residual=None, weight=None, p=0.3, **options):
    return DF.dropout_add_norm(x, residual, weight, p=p, **{"key": KEY, "return_sum": True} | options)


def formula(x, residual=0, weight=1, bias=0, x_bias=0, scale=1, *, stored, p=0.3, norm="layer", eps=None, **options):
    """Also the sum itself. The norm is taken of the sum as it was ``stored``, whose rounding is checked apart."""
    total = residual + expected("bernoulli", (x + x_bias) * scale, p, KEY, options.get("shared_dims", ()))
    if eps is None:
        eps = torch.finfo(torch.promote_types(stored.dtype, f32)).eps if norm == "rms" else 1e-5
    rows = total + (stored.detach().cpu().double() - total.detach())
    rows = rows if norm == "rms" else rows - rows.mean(-1, keepdim=True)
    return rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias, total


def assert_near(actual, wanted, dtype=None):
    """One rounding to its dtype, or a truncation, plus the arithmetic's error on the largest terms."""
    arithmetic = 1e-13 if (dtype or actual.dtype) == f64 else 3e-6
    rounding = max(torch.finfo(actual.dtype).eps, torch.finfo(dtype or actual.dtype).eps)
    atol = arithmetic * max(1, wanted.abs().max().item())
    torch.testing.assert_close(actual.detach().cpu().double(), wanted.detach(), rtol=rounding, atol=atol)


def check(parts, grad_layout=lambda grad: grad, used=(0, 1), **options):
    results = ours(**parts, **options)
    wide = {name: part.detach().cpu().double().requires_grad_(part.requires_grad) for name, part in parts.items()}
    wanted = formula(**wide, stored=results[1], **options)
    arithmetic = f64 if results[1].dtype == f64 else f32
    for actual, value in zip(results, wanted, strict=True):
        assert_near(actual, value, arithmetic if actual.dtype == f64 else None)
    grads = [grad_layout(torch.randn_like(results[i])) for i in used]
    names = [name for name, part in parts.items() if part.requires_grad]
    found = torch.autograd.grad([results[i] for i in used], [parts[name] for name in names], grads)
    grads = [grad.cpu().double() for grad in grads]
    right = torch.autograd.grad([wanted[i] for i in used], [wide[n] for n in names], grads, materialize_grads=True)
    for actual, value in zip(found, right, strict=True):
        assert_near(actual, value, arithmetic if actual.dtype == f64 else None)
    return results


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_values_and_gradients(device, backend, kernel_calls, norm, dtype):
    check(leaves((3, 7, 67), dtype, device), norm=norm)
    check(leaves((5, 256), dtype, device, USUAL), norm=norm, used=(0,))
    if backend not in ("reference", "cuda"):
        assert [name for _, name, _ in kernel_calls] == 2 * ["add_norm", "add_norm_backward"]


@pytest.mark.parametrize("shape", [(5, 1), (300, 3), (12,), (70, 6), (19, 1000), (2, 1025), (3, 8200), (2, 20001)])
def test_any_width(device, shape):
    check(leaves(shape, f32, device), eps=0.1)


@pytest.mark.parametrize("shared_dims", [(1, 2), (2,), (1,), (0,), (0, 2), (0, 1, 2)])
def test_shared_dimensions(device, shared_dims):
    check(leaves((9, 5, 24), f32, device), shared_dims=shared_dims)
    check(leaves((4, 2, 1100), f32, device, USUAL), shared_dims=shared_dims, norm="rms")


@pytest.mark.parametrize("name", PARTS)
def test_each_part_may_be_absent_or_the_only_one_to_need_a_gradient(device, name):
    parts = leaves((4, 40), f32, device)
    check({other: part.detach().requires_grad_(other == name) for other, part in parts.items()}, used=(0,))
    if name != "x":
        check({other: part for other, part in parts.items() if other != name})
        check({"x": parts["x"], name: parts[name]}, used=(1,))


@pytest.mark.parametrize(
    ("dtypes", "wanted"),
    [
        ((bf16, f32, f32, f32, bf16, f32), (f32, f32)),
        ((bf16, f32, bf16, bf16, bf16, bf16), (bf16, f32)),
        ((f16, f32, f16, f32, f32, bf16), (f16, f32)),
        ((f16, f16, f32, f32, f32, f32), (f16, f16)),
        ((f16, bf16, f32, f64, f32, f32), (f32, f32)),
        ((f32, bf16, bf16, f32, f32, f32), (f32, f32)),
        ((f32, f64, f32, f32, f32, f32), (f64, f64)),
        ((f64, f32, bf16, f32, f32, f64), (f64, f64)),
    ],
)
def test_mixed_dtypes(device, dtypes, wanted):
    parts = leaves((5, 72), dtypes, device)
    assert tuple(result.dtype for result in check(parts)) == wanted
    assert tuple(result.dtype for result in ours(**parts, training=False)) == wanted


def test_any_layout(device):
    layouts = [
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x, x], -1)[..., 3:-21],
        lambda x: x[:1].expand_as(x),
        lambda x: x[..., :1].expand_as(x),
    ]
    for first, second in zip(layouts, layouts[1:] + layouts[:1], strict=True):
        parts = leaves((3, 5, 24), f32, device, USUAL)
        parts["weight"] = parts["weight"].repeat_interleave(2)[::2]
        results = check(parts | {"x": first(parts["x"]), "residual": second(parts["residual"])}, first)
        assert all(result.is_contiguous() for result in results)


@pytest.mark.parametrize("width", [100, 9000])
@pytest.mark.parametrize("mean", [3.0, 1e4, -1e6])
def test_a_mean_far_larger_than_the_spread(device, width, mean):
    parts = leaves((3, width), f32, device, USUAL)
    check(parts | {"residual": parts["residual"] + mean})


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")
def test_odd_values_stay_in_their_row(device):
    check(leaves((3, 40), f32, device), eps=0.0)
    x, residual = torch.ones(4, 40, device=device, dtype=bf16), torch.randn(4, 40, device=device)
    x[0] = torch.where(DF.dropout(x, 0.3, key=KEY)[0] == 0, torch.nan, 1)
    residual.view(torch.int32)[1, 5] = 0x7FFFFFFF  # a NaN that careless rounding to bfloat16 makes a zero
    x[2], residual[2] = 0, 7
    out, _ = ours(x, residual, torch.ones(40, device=device, dtype=bf16))
    assert out.isnan().sum(1).tolist() == [40, 40, 0, 0]
    assert out[2].abs().max() < 1e-3


@pytest.mark.parametrize("names", [PARTS, USUAL])
def test_the_ends_of_p(device, names):
    parts = leaves((5, 40), f32, device, names)
    out, state = check(parts, p=0)[0], torch.get_rng_state()
    assert torch.equal(ours(**parts, training=False, key=None)[0], out)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(ours(**parts, p=1)[1], parts["residual"])


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_without_dropout_the_kernel_still_runs(kernel_calls, norm):
    check(leaves((4, 16)), p=0, norm=norm)
    assert len(kernel_calls) == 2
    kernel_calls.clear()
    x = torch.randn(1024, 1024)
    wanted = (F.layer_norm if norm == "layer" else F.rms_norm)(2 * x, (1024,), eps=1e-5)
    torch.testing.assert_close(DF.dropout_add_norm(x, x, None, training=False, norm=norm), wanted)
    assert len(kernel_calls) == 1


@pytest.mark.parametrize("shape", [(5, 72), (2, 9000)])
def test_the_sum_is_written_only_if_it_is_needed(device, backend, kernel_calls, shape):
    parts = leaves(shape, f16, device)
    with torch.no_grad():
        out = ours(**parts, return_sum=False)
    assert backend in ("reference", "cuda") or kernel_calls[0][2][-1] is None
    assert torch.equal(out, ours(**parts)[0])


def test_a_drawn_mask_is_that_of_dropout():
    x = torch.randn(33, 50)
    torch.manual_seed(1)
    wanted = DF.dropout(x, 0.3)
    torch.manual_seed(1)
    assert torch.equal(ours(x, key=None)[1], wanted)
    assert torch.equal(ours(x, key=None, generator=torch.Generator().manual_seed(1))[1], wanted)


@pytest.mark.parametrize("shared_dims", [(), (1,)])
def test_threads_change_no_bit(device, interpreted, shared_dims):
    parts, threads, results = leaves((3, 37, 33 if interpreted else 333), f32, device), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            check(parts, shared_dims=shared_dims)
            out, total = ours(**parts, shared_dims=shared_dims)
            results.append((out, torch.autograd.grad(out, list(parts.values()), total.detach())))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_what_is_saved(kernel_calls):
    parts = leaves((64, 32))
    tensor, row = parts["x"].nbytes, parts["weight"].nbytes
    assert saved_bytes(lambda: ours(**parts))[1] == 2 * tensor + 3 * row
    (out, _), size = saved_bytes(lambda: ours(**parts | {"scale": parts["scale"].detach()}))
    assert size == tensor + 2 * row
    out.sum().backward()
    assert kernel_calls[-1][2][1] is None  # no zeros stand in for the gradient of the unused sum


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_gradcheck(norm):
    def function(*parts):
        return ours(**dict(zip(PARTS, parts, strict=True)), norm=norm)

    parts = list(leaves((2, 5), f64).values())
    assert torch.autograd.gradcheck(function, parts, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, parts)


def test_opcheck():
    x, residual, weight, bias, x_bias, scale = leaves((4, 3, 5)).values()
    options = KEY, 0.3, (1,), False, 1e-5, f32, ()
    for op, arguments in [
        (torch.ops.dropout_ext.add_norm, (x, residual, weight, bias, x_bias, scale, *options)),
        (torch.ops.dropout_ext.add_norm_backward, (x, None, residual, None, weight, None, None, *options, 0, 1, 2)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("damage", [lambda t: t[1:], lambda t: t.to("meta"), lambda t: t.int(), lambda t: t.sum()])
@pytest.mark.parametrize("position", range(5))
def test_a_damaged_saved_tensor_is_an_error(device, damage, position):
    packed = []
    hooks = (
        lambda tensor: (packed.append(None) or len(packed) - 1, tensor.detach()),
        lambda pair: damage(pair[1]) if pair[0] == position else pair[1],
    )
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        out, _ = ours(**leaves((4, 8), f32, device))
    with pytest.raises((RuntimeError, ValueError, TypeError)):
        out.sum().backward()


@pytest.mark.parametrize("name", PARTS)
def test_a_freed_storage_is_an_error(device, name):
    parts = leaves((4, 8), f32, device)
    parts[name] = parts[name].detach().clone()
    parts[name].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        ours(**parts)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"residual": torch.ones(8, 1)}, ValueError, r"residual has shape \(8, 1\) but x has \(8, 7\)"),
        ({"weight": torch.ones(8, 7)}, ValueError, r"weight has shape \(8, 7\) .* has to be \(7,\)"),
        ({"scale": torch.ones(7, device="meta")}, ValueError, "scale is on meta but x is on cpu"),
        ({"x_bias": torch.ones(7, dtype=torch.int32)}, TypeError, "x_bias has dtype torch.int32"),
        ({"bias": 0.1}, TypeError, "bias has to be a Tensor"),
        ({"x": torch.ones(())}, ValueError, "scalar"),
        ({"x": torch.ones(8, 7, dtype=torch.int64)}, RuntimeError, "torch.int64"),
        ({"norm": "batch"}, ValueError, "'batch'"),
        ({"eps": -1.0}, ValueError, "got -1.0"),
        ({"shared_dims": (2,)}, IndexError, "out of range"),
        ({"p": 2}, ValueError, "got 2"),
    ],
)
def test_bad_input(options, error, message, training):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        ours(**{"x": torch.ones(8, 7), "key": None} | options, training=training)
    assert torch.equal(torch.get_rng_state(), state)


def test_empty_and_nested_tensors():
    parts = leaves((0, 6))
    out, _ = ours(**parts)
    assert out.shape == (0, 6)
    assert torch.equal(torch.autograd.grad(out.sum(), parts["weight"])[0], torch.zeros(6))
    x = torch.nested.nested_tensor([torch.randn(9, 8), torch.randn(3, 8)], layout=torch.jagged)
    torch.manual_seed(1)
    wanted = F.layer_norm(x + F.dropout(x), (8,))
    torch.manual_seed(1)
    assert torch.equal(DF.dropout_add_norm(x, x, None).values(), wanted.values())


@pytest.mark.parametrize("stock", [nn.LayerNorm(16), nn.RMSNorm(16, 1e-5)], ids=["layer", "rms"])
def test_the_module_stands_in_for_dropout_and_a_norm(stock):
    module = dx.DropoutAddNorm(16, 0.5, norm="layer" if isinstance(stock, nn.LayerNorm) else "rms")
    torch.testing.assert_close(module.state_dict(), stock.state_dict())
    module.load_state_dict({name: torch.randn(16) for name in stock.state_dict()})
    stock.load_state_dict(module.state_dict())
    x, residual = torch.randn(2, 4, 16)
    assert not torch.allclose(module(x, residual), stock(x + residual))
    torch.testing.assert_close(pickle.loads(pickle.dumps(module)).eval()(x, residual), stock(x + residual))
    (holder,) = (part for part in module.modules() if isinstance(part, nn.Dropout))
    holder.p = 0
    torch.testing.assert_close(dx.revert(copy.deepcopy(module))(x, residual), stock(x + residual))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.end = dx.DropoutAddNorm(16, 0.5, layer_scale=0.25, shared_dims=(1,), return_sum=True)

    def forward(self, x):
        out, total = self.end(F.linear(x, self.linear.weight), x, self.linear.bias)
        return out + total


def test_the_module_under_fx_export_and_monte_carlo():
    block, x = Block(), torch.randn(32, 16)
    total = x + block.linear(x) / 4
    wanted = F.layer_norm(total, (16,)) + total
    traced = fx.symbolic_trace(block)
    assert not torch.allclose(traced(x), wanted, atol=1e-3)
    torch.testing.assert_close(traced.eval()(x), wanted)
    program = torch.export.export(block.eval(), (x,))
    assert "dropout_ext" not in str(program.graph)
    torch.testing.assert_close(program.module()(x), wanted)
    assert dx.MCPredictor(block, task="regression")(x).std.min() > 0


@pytest.mark.parametrize("shared_dims", [(), (1,), (1, 2)])
@pytest.mark.parametrize("part", [(slice(2, 5), slice(1, 4), slice(0, 24)), (slice(0, 6), slice(3, 4), slice(3, 13))])
def test_a_window_takes_its_part_of_the_whole_mask(device, part, shared_dims):
    whole = torch.randn(6, 5, 24, device=device)
    x, window = whole[part].requires_grad_(), (*whole.shape, *(cut.start for cut in part))
    _, total = torch.ops.dropout_ext.add_norm(x, *[None] * 5, KEY, 0.5, shared_dims, False, 1e-5, f32, window)
    assert torch.equal(total, DF.dropout(whole, key=KEY, shared_dims=shared_dims)[part])
    assert torch.equal(torch.autograd.grad(total, x, x)[0], total)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("norm", [torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_eps_defaults_as_in_pytorchs_norms(dtype, norm):
    theirs = norm(16, dtype=dtype)
    x = (torch.randn(4, 16, dtype=torch.float64) * (1e-8 if dtype == torch.float64 else 3e-4)).to(dtype)
    for options in ({}, {"eps": theirs.eps}):
        ours = dx.DropoutAddNorm(16, norm="rms" if norm is torch.nn.RMSNorm else "layer", dtype=dtype, **options)
        torch.testing.assert_close(ours.eval()(x, None), theirs(x), rtol=0.01, atol=1e-3)
