"""DropConnect on every backend, against its masks written out."""

from functools import partial

import pytest
import torch

import dropout_ext.functional as DF

from ...oracle import DTYPES
from .oracle import KEY, assert_matches, expected, operands, with_gradients

both_modes = pytest.mark.parametrize("per_example", [True, False], ids=["per_example", "one_mask"])


def check(inputs, p=0.3, per_example=True, key=KEY, roundings=1):
    function = partial(DF.dropconnect_linear, p=p, per_example=per_example, key=key)
    assert_matches(function, inputs, p, key, per_example, roundings)


@both_modes
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 7, 5), (2, 8, 3), (5, 63, 9), (9, 264, 18), (18, 33, 2)], ids=str)
def test_sizes(device, sizes, per_example):
    check(operands(*sizes, device=device), per_example=per_example)


@both_modes
@pytest.mark.parametrize("columns", [21, 40])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_dtypes(device, backend, interpreted, dtype, columns, per_example):
    if interpreted and dtype == torch.bfloat16 and not per_example:
        pytest.skip("Triton's interpreter multiplies bfloat16 matrices wrongly")
    check(operands(3, columns, 5, dtype, device), per_example=per_example)


@pytest.mark.parametrize(
    "sizes", [(70, 1030, 37), (300, 9, 130), (35, 5000, 19), (1, 700, 300), (2100, 40, 3)], ids=str
)
@pytest.mark.parametrize("threads", [1, 3])
def test_many_tiles_batches_and_threads(device, backend, interpreted, sizes, threads):
    if interpreted or (threads > 1 and not backend.startswith("cpu")):
        pytest.skip("too slow in the interpreter, and only the CPU kernels take a thread count")
    default = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        inputs = operands(*sizes, device=device)
        function = partial(DF.dropconnect_linear, p=0.3, key=KEY)
        check(inputs)
        assert all(map(torch.equal, with_gradients(function, inputs), with_gradients(function, inputs)))
    finally:
        torch.set_num_threads(default)


def test_the_masks_are_those_of_dropout(device):
    """Row n of an identity matrix reads out column n of that row's mask; a row of zeros reads the bias's."""
    columns, outputs = 11, 6
    x = torch.eye(columns + 1, columns, device=device)
    mask = DF.dropout(torch.ones(columns + 1, outputs, 16, device=device), key=KEY)
    out = DF.dropconnect_linear(x, x.new_ones(outputs, columns), x.new_full((outputs,), 4), key=KEY)
    own_column = mask.diagonal(0, 0, 2).T * x.sum(1, keepdim=True)
    assert torch.equal(out, own_column + 4 * mask[..., columns])


@both_modes
@pytest.mark.parametrize("wanted", ["x", "weight", "bias", "x weight"])
def test_only_some_gradients(device, wanted, per_example):
    inputs = operands(3, 16, 5, device=device)
    for name, part in zip(("x", "weight", "bias"), inputs, strict=True):
        part.requires_grad_(name in wanted)
    check(inputs, per_example=per_example)


@both_modes
def test_without_a_bias_and_with_the_key_on_the_device(device, per_example):
    check([*operands(3, 16, 5, device=device)[:2], None], per_example=per_example, key=KEY.to(device))


@both_modes
@pytest.mark.parametrize("p", [2**-32, 1e-3, 0.5, 0.9])
def test_rates(device, p, per_example):
    check(operands(2, 24, 7, device=device), p, per_example)


@both_modes
def test_everything_dropped(device, per_example):
    x, weight, bias = operands(2, 8, 3, device=device)
    out, grad_x, grad_weight, _ = with_gradients(
        partial(DF.dropconnect_linear, p=1, per_example=per_example), [x, weight, bias]
    )
    assert torch.equal(out, torch.zeros_like(out) if per_example else bias.expand(2, 3))
    assert not grad_x.any()
    assert not grad_weight.any()


@both_modes
@pytest.mark.parametrize(
    "sizes", [(0, 8, 3), (2, 0, 3), (2, 8, 0), ((2, 0), 8, 3), ((), 8, 3), ((2, 3), 8, 3)], ids=str
)
def test_empty_and_leading_dimensions(device, sizes, per_example):
    check(operands(*sizes, device=device), per_example=per_example)


@both_modes
def test_strided_and_misaligned_operands(device, per_example):
    def shifted(*shape):
        return torch.randn(1 + torch.Size(shape).numel(), device=device)[1:].view(shape).requires_grad_()

    check([shifted(3, 16), shifted(5, 16), shifted(5)], per_example=per_example)
    check([shifted(16, 3).T, shifted(16, 5).T, shifted(10)[::2]], per_example=per_example)
    x, weight, bias = operands(3, 16, 5, device=device)
    (expanded,) = torch.autograd.grad(DF.dropconnect_linear(x, weight, bias, per_example=per_example, key=KEY).sum(), x)
    (wanted,) = torch.autograd.grad(expected(x, weight, bias, 0.5, KEY, per_example).sum(), x)
    torch.testing.assert_close(expanded, wanted)


@both_modes
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # NumPy, in Triton's interpreter
@pytest.mark.parametrize("place", ["x", "weight", "grad_out"])
def test_a_dropped_infinity_becomes_nan_and_spreads_no_further(device, place, per_example):
    inputs, grad_out = operands(4, 16, 6, device=device), torch.ones(4, 6)
    {"x": inputs[0], "weight": inputs[1], "grad_out": grad_out}[place].data[1, 2] = torch.inf
    actual = with_gradients(partial(DF.dropconnect_linear, per_example=per_example, key=KEY), inputs, grad_out)
    wanted = with_gradients(lambda *parts: expected(*parts, 0.5, KEY, per_example), inputs, grad_out)
    assert any(part.isnan().any() for part in wanted)
    for ours, theirs in zip(actual, wanted, strict=True):
        assert torch.equal(ours.isfinite().cpu(), theirs.isfinite().cpu())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_are_wide(device, dtype):
    """In 16 bits a sum of ones stops growing at 256 or 2,048."""
    x = torch.ones(1, 4096, dtype=dtype, device=device)
    assert DF.dropconnect_linear(x, x, p=2**-32, key=KEY).item() == 4096


def test_which_kernel_serves_one_mask(device, backend, launches):
    def noise_launches(rows, columns):
        launches.clear()
        with_gradients(partial(DF.dropconnect_linear, per_example=False), operands(rows, columns, 3, device=device))
        return len(launches)

    assert noise_launches(64, 8) == (0 if backend == "triton" else 3)
    assert noise_launches(65, 8) == noise_launches(2, 9) == 3


def test_the_chosen_backend_serves_a_mask_for_each_row(device, backend, kernel_calls):
    x, weight = (torch.ones(3, 8, device=device, requires_grad=True) for _ in range(2))
    DF.dropconnect_linear(x, weight).sum().backward()
    names = [] if backend == "reference" else ["dropconnect", "dropconnect_backward"]
    assert [call[:2] for call in kernel_calls] == [(backend.partition("-")[0], name) for name in names]
