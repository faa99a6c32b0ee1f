"""fused_dropout against the chain that it stands for."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import dropout_ext as dx
import dropout_ext.functional as DF

from ..oracle import DTYPES, assert_matches, expected, saved_bytes

KEY = dx.make_key(5, 6)
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def chain(x, bias, residual, activation, p=0.3):
    out = expected("bernoulli", ACTIVATIONS[activation](x if bias is None else x + bias), p, KEY)
    return out if residual is None else residual + out


def fused(x, bias, residual, activation, p=0.3):
    return DF.fused_dropout(x, p, bias=bias, residual=residual, activation=activation, key=KEY)


def leaves(shape, dtype=torch.float64, device="cpu"):
    return [torch.randn(s).to(device, dtype).requires_grad_() for s in (shape, shape[-1:], shape)]


@pytest.mark.parametrize("width", [1, 3, 100, 700])
def test_a_narrow_bias_reaches_every_row(device, width):
    x, bias = torch.zeros(5000 // width, width, device=device), torch.arange(1.0, width + 1, device=device)
    key = dx.make_key(3)
    assert torch.equal(DF.fused_dropout(x, 0.5, bias=bias, key=key), DF.dropout(x + bias, 0.5, key=key))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_values_and_gradients(device, interpreted, activation, dtype):
    for shape, used in [
        ((5, 7), "xbr"),
        ((3, 1400), "xbr"),
        ((9, 64), "xb"),
        ((2, 3, 11), "xr"),
        ((77,), "x"),
    ]:
        parts = [part if name in used else None for name, part in zip("xbr", leaves(shape, dtype, device), strict=True)]
        wide = [part if part is None else part.detach().cpu().double().requires_grad_() for part in parts]
        out, wanted, grad_out = (
            fused(*parts, activation),
            chain(*wide, activation),
            torch.randn(shape).to(dtype),
        )
        out.backward(grad_out.to(device))
        wanted.backward(grad_out.double())
        assert_matches(out, wanted, "fused", interpreted, scale=4)
        assert_matches(parts[0].grad, wide[0].grad, "fused", interpreted, scale=4)
        if "b" in used:
            torch.testing.assert_close(parts[1].grad, parts[0].grad.sum(0))
        if "r" in used:
            assert torch.equal(parts[2].grad.cpu(), grad_out)


@pytest.mark.filterwarnings("ignore:overflow encountered", "ignore:invalid value")
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_whole_range_of_inputs(device, activation):
    values = torch.cat([torch.linspace(-30, 30, 3001), torch.tensor([-1e12, -1e4, -100, -88, 0, 89, 100, 1e4, 1e12])])
    x, wide = values.clone().to(device).requires_grad_(), values.double().requires_grad_()
    out, wanted = fused(x, None, None, activation), chain(wide, None, None, activation)
    assert_matches(out, wanted, "fused")
    assert_matches(torch.autograd.grad(out.sum(), x)[0], torch.autograd.grad(wanted.sum(), wide)[0], "fused", scale=4)
    assert fused(torch.full((16,), torch.nan, device=device), None, None, activation).isnan().all()


def test_any_layout_and_alignment(device):
    layouts = [
        lambda x: x,
        lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    ]
    base, bias, residual = (part.detach() for part in leaves((3, 5, 8), torch.float32, device))
    bias = bias.repeat_interleave(2)[::2]
    for first, second in itertools.product(layouts, layouts):
        x = first(base)
        out = fused(x, bias, second(residual), "gelu")
        assert_matches(out, chain(*(part.cpu().double() for part in (x, bias, residual)), "gelu"), "fused", scale=4)
        assert out.stride() == x.stride()

        ones = first(torch.ones_like(base)).requires_grad_()
        out = DF.fused_dropout(ones, bias=torch.zeros_like(bias), activation="relu")
        assert torch.equal(torch.autograd.grad(out, ones, second(torch.ones_like(base)))[0], out)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradcheck(activation):
    def function(*parts):
        return fused(*parts, activation)

    assert torch.autograd.gradcheck(function, leaves((3, 5)), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, leaves((3, 5)))


def test_one_pass_each_way_and_what_is_saved(launches):
    x, bias, residual = leaves((64, 32))
    out, size = saved_bytes(lambda: fused(x, bias, residual, "gelu"))
    out.sum().backward()
    assert len(launches) == 2
    assert size <= x.nbytes + bias.nbytes + 64
    assert saved_bytes(lambda: fused(x, bias, residual, None))[1] <= 64


def test_eval_and_the_ends_of_p():
    x, bias, residual = leaves((4, 6))
    module = dx.FusedDropout(0.5, "silu")
    assert not torch.equal(module(x, bias, residual), residual + F.silu(x + bias))
    assert torch.equal(module.eval()(x, bias=bias, residual=residual), residual + F.silu(x + bias))
    assert torch.equal(fused(x, bias, residual, "silu", p=0), residual + F.silu(x + bias))
    assert torch.equal(fused(x, bias, residual, "silu", p=1), residual)
    assert fused(x[:0], bias, residual[:0], "silu").shape == (0, 6)


def test_mixed_dtypes_are_promoted():
    x, bias, residual = leaves((4, 6), torch.float32)
    out = fused(x.bfloat16(), bias, residual, "relu")
    assert out.dtype == torch.float32
    torch.testing.assert_close(out, chain(x.bfloat16(), bias, residual, "relu").float())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"residual": torch.ones(8, 5)}, ValueError, r"residual has shape \(8, 5\) but x has \(8, 7\)"),
        ({"bias": torch.ones(8)}, ValueError, r"bias has shape \(8,\) but x has \(8, 7\)"),
        ({"bias": torch.ones(7, device="meta")}, ValueError, "bias is on meta but x is on cpu"),
        ({"bias": 1.0}, TypeError, "bias has to be a Tensor"),
        ({"activation": "tanh"}, ValueError, "'tanh'"),
        ({"p": 2}, ValueError, "got 2"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        DF.fused_dropout(torch.ones(8, 7), **options)


@pytest.mark.parametrize("with_residual", [False, True])
def test_under_autocast_it_has_the_dtype_of_the_chain_in_one_pass(with_residual, kernel_calls):
    linear, x = torch.nn.Linear(64, 64), torch.randn(8, 64)
    residual = x if with_residual else None
    with torch.autocast("cpu", torch.bfloat16):
        hidden, wanted = F.linear(x, linear.weight), DF.dropout(F.gelu(linear(x)), 0.3, key=KEY)
        out = fused(hidden, linear.bias, residual, "gelu")
    torch.testing.assert_close(out, x + wanted if with_residual else wanted, rtol=0.02, atol=0.02)
    assert kernel_calls[-1][2][0] is hidden


@pytest.mark.parametrize(
    ("dtype", "residual_dtype"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.float64),
    ],
)
def test_a_residual_of_another_dtype(device, interpreted, dtype, residual_dtype):
    x, bias, _ = leaves((5, 333), dtype, device)
    residual = leaves((5, 333), residual_dtype, device)[2]
    wide = [part.detach().cpu().double().requires_grad_() for part in (x, bias, residual)]
    out, wanted = fused(x, bias, residual, "silu"), chain(*wide, "silu")
    assert out.dtype == (x + residual).dtype
    assert_matches(out.float(), wanted, "fused", scale=4)
    assert_matches(
        torch.autograd.grad(out.sum(), x)[0], torch.autograd.grad(wanted.sum(), wide[0])[0], "fused", interpreted, 4
    )


@pytest.mark.parametrize("columns", [slice(8, 24), slice(3, 13)])
def test_a_window_takes_its_part_of_the_whole_mask(device, columns):
    (x, bias, residual), part = leaves((6, 5, 24), torch.float32, device), (slice(2, 5), slice(1, 4), columns)
    options = KEY, 0.3, (0, 1, 2), "relu", (*x.shape, *(cut.start for cut in part))
    out = torch.ops.dropout_ext.fused(x[part], bias[columns], residual[part], *options)
    wanted = fused(x, bias, residual, "relu")[part]
    torch.testing.assert_close(out, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, bias)) for y in (out, wanted)))
