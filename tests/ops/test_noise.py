"""Every backend against the formulas, over sizes, layouts and dtypes."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._core import stream

from ..composition.operations import ALL
from ..oracle import DTYPES, KINDS, apply, assert_matches, expected

KEY = dx.make_key(2**63 + 12345, 2**64 - 2)

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "sliced": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "sliced_channels_last": lambda x: torch.cat([x, x], 1).contiguous(memory_format=torch.channels_last)[
        :, : x.shape[1]
    ],
    "expanded": lambda x: x[:1, :, :1].expand_as(x),
}


def uniform(shape, dtype, device):
    return (torch.rand(shape, dtype=torch.float64) * 2 - 1).to(device, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_lengths(device, interpreted, kind, dtype):
    for size in (1, 7, 8, 65, 513, 4096, 9001):
        x = uniform(size, dtype, device)
        assert_matches(apply(kind, x, 0.3, KEY), expected(kind, x, 0.3, KEY), kind, interpreted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", ["bernoulli", "gaussian", "uniform"])
def test_broadcast_masks(device, interpreted, kind, dtype):
    cases = [
        (9, 49, 1),
        (300, 3, 1),
        (2, 2100, 1),
        (3, 20, 64),
        (5, 90, 3),
        (1, 2, 17000),
        (3, 1100, 2),
        (40, 33, 7),
        (2, 3, 4096),
        (1, 700, 1),
        (3, 401, 3),
        (3, 7, 192),
        (3, 5, 601),
    ]
    for shape in cases:
        x = uniform(shape, dtype, device)
        assert_matches(apply(kind, x, 0.4, KEY, (1,)), expected(kind, x, 0.4, KEY, (1,)), kind, interpreted)


@st.composite
def strided_cases(draw):
    shape = draw(st.lists(st.integers(1, 9), max_size=4))
    order = draw(st.permutations(range(len(shape))))
    strides, step = [0] * len(shape), 1
    for dim in order:
        spacing = draw(st.sampled_from([1, 1, 1, 1, 2, 0]))
        strides[dim] = step * spacing
        step *= max(1, shape[dim] * spacing)
    shared = [dim for dim in range(len(shape)) if draw(st.integers(0, 2)) == 0]
    return shape, strides, draw(st.integers(0, 9)), step, shared


@given(
    case=strided_cases(),
    kind=st.sampled_from(KINDS),
    dtype=st.sampled_from(DTYPES),
    p=st.floats(0, 0.9),
    seed=st.integers(0, 2**64 - 1),
    inplace=st.booleans(),
)
def test_any_strides(device, interpreted, case, kind, dtype, p, seed, inplace):
    shape, strides, offset, span, shared = case
    x = uniform(offset + span, dtype, device).as_strided(shape, strides, offset)
    key = dx.make_key(seed)
    wanted = expected(kind, x, p, key, shared).clone()
    out = apply(kind, x, p, key, shared, inplace and 0 not in strides)
    assert_matches(out, wanted, kind, interpreted, scale=4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nothing_outside_the_tensor_changes(device, interpreted, dtype):
    for offset, size in [(0, 13), (1, 64), (3, 131), (8, 4099), (5, 4200)]:
        storage = uniform(offset + size + 40, dtype, device)
        wanted = storage.cpu().double().clone()
        wanted[offset:-40] = expected("bernoulli", storage[offset:-40], 0.5, KEY)
        DF.dropout(storage[offset:-40], 0.5, inplace=True, key=KEY)
        assert torch.equal(storage.cpu().double(), wanted)


@pytest.mark.parametrize("key", [None, KEY], ids=["drawn", "keyed"])
@pytest.mark.parametrize("function", [DF.dropout, DF.dropout2d])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_meets_the_same_mask_in_any_layout(device, layout, function, key):
    for grad_layout in LAYOUTS.values():
        x = LAYOUTS[layout](torch.ones(3, 8, 5, 4, device=device)).requires_grad_()
        y = function(x, 0.5, key=key)
        (grad,) = torch.autograd.grad(y, x, grad_layout(torch.ones(x.shape, device=device)))
        assert torch.equal(grad, y)
        assert 0 < y.count_nonzero() < y.numel()


@pytest.mark.parametrize("key", [None, KEY], ids=["drawn", "keyed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_output_comes_from_its_own_input_and_keeps_its_strides(device, layout, key):
    x = LAYOUTS[layout](torch.arange(1.0, 481, device=device).view(3, 8, 5, 4))
    y = DF.dropout(x, 0.5, key=key)
    assert ((y == 0) | (y == 2 * x)).all()
    assert y.stride() == torch.empty_like(x).stride()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_scaled_in_float32_and_rounded_once(device, interpreted, dtype):
    if interpreted:
        pytest.skip("the interpreter truncates casts to bfloat16 and warns of overflow")
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    for p in (0.1, 0.37):
        kept = expected("bernoulli", torch.ones(len(x)), p, KEY) != 0
        wanted = (x.float() * (kept * torch.tensor(1 / (1 - p)))).to(dtype)
        out = DF.dropout(x.to(device), p, key=KEY).cpu()
        torch.testing.assert_close(out, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("kind", ["bernoulli", "alpha"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_dropped_nan_or_infinity_is_nan(device, kind, dtype):
    dropped = expected("bernoulli", torch.ones(64), 0.5, KEY) == 0
    for value in (math.nan, math.inf):
        out = apply(kind, torch.full((64,), value, dtype=dtype, device=device), 0.5, KEY).cpu()
        assert out[dropped].isnan().all()
        assert not out.isfinite().any()


@pytest.mark.parametrize("shared", [(), (0,), (1,), (0, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_sample_s_is_a_single_call_with_the_offset_plus_s(device, interpreted, kind, shared):
    for shape, dtype in [((3, 5, 7), torch.float32), ((8, 16, 40), torch.bfloat16)]:
        x = uniform(shape, dtype, device)
        for key in (KEY, KEY.to(device)):
            out = DF.mc_dropout(x, 0.3, 3, kind=kind, shared_dims=shared, key=key)
            wanted = [expected(kind, x, 0.3, KEY + torch.tensor([0, s]), shared) for s in range(3)]
            assert_matches(out, torch.stack(wanted), kind, interpreted)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mc_dropout_is_one_launch_and_has_a_backward(device, layout, launches):
    x = LAYOUTS[layout](torch.ones(3, 8, 5, 4, device=device)).requires_grad_()
    y = DF.mc_dropout(x, 0.5, 6)
    assert [geometry.samples for geometry in launches] == [6]
    weights = torch.randint(5, y.shape, device=device).float()
    (grad,) = torch.autograd.grad(y, x, weights)
    assert torch.equal(grad, (y * weights).sum(0))


def test_a_key_for_each_sample(device):
    keys = torch.stack([dx.fold_in(KEY, n) for n in range(4)]).to(device)
    x = uniform((4, 6, 24), torch.float32, device)
    out = torch.vmap(lambda x, key: DF.dropout(x, 0.3, key=key))(x, keys)
    assert_matches(out, torch.stack([expected("bernoulli", x[n], 0.3, keys[n]) for n in range(4)]))


@pytest.mark.parametrize("shape", [(37, 61, 31), (3, 997, 24), (5, 3, 9001)])
@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_threads_do_not_change_the_mask(backend, device, threads, shape):
    if not backend.startswith("cpu"):
        pytest.skip("only the cpu backend splits its work among threads")
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        x = uniform(shape, torch.float32, device)
        for shared in ((), (0,), (1,), (2,), (1, 2)):
            out = DF.mc_dropout(x, 0.3, 2, key=KEY, shared_dims=shared)
            assert_matches(out[0], expected("bernoulli", x, 0.3, KEY, shared))
            assert torch.equal(out[1], DF.dropout(x, 0.3, key=KEY + torch.tensor([0, 1]), shared_dims=shared))
    finally:
        torch.set_num_threads(before)


@st.composite
def windows(draw):
    whole = draw(st.lists(st.sampled_from([1, 2, 3, 5, 16, 24]), min_size=1, max_size=4))
    sizes = [draw(st.sampled_from([size, max(1, size // 2), draw(st.integers(1, size))])) for size in whole]
    start = [draw(st.sampled_from([0, total - size])) for total, size in zip(whole, sizes, strict=True)]
    return whole, sizes, start, [dim for dim in range(len(whole)) if draw(st.integers(0, 3)) == 0]


@given(case=windows(), kind=st.sampled_from(KINDS), dtype=st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_window_is_that_part_of_the_whole_mask(device, interpreted, case, kind, dtype):
    whole, sizes, start, shared = case
    x, part = uniform(whole, dtype, device), tuple(slice(a, a + n) for a, n in zip(start, sizes, strict=True))
    out = torch.ops.dropout_ext.noise(x[part], KEY, kind, 0.3, range(x.dim()), shared, False, (*whole, *start))
    assert_matches(out, expected(kind, x, 0.3, KEY, shared)[part], kind, interpreted, scale=4)


@pytest.mark.parametrize("kind", ["bernoulli", "gaussian"])
@pytest.mark.parametrize("start", [2**34 - 1500, 2**35 - 1499])
def test_a_window_across_a_multiple_of_2_to_the_32_blocks(device, kind, start):
    x = torch.ones(3000, device=device)
    out = torch.ops.dropout_ext.noise(x, KEY, kind, 0.3, (0,), (), False, (2**40, start))
    assert_matches(out, expected(kind, x, 0.3, KEY, first=start), kind)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 3, 5, 13, 100, 256, 301, 1500])
def test_sliced_rows_of_any_length(device, interpreted, dtype, width):
    x = uniform((3, 40_000 // width // 9 + 2, 3, 2 * width), dtype, device)[:, 1:, :, :width]
    for shared in ((), (2, 3), (1, 2)):
        assert_matches(
            apply("bernoulli", x, 0.3, KEY, shared), expected("bernoulli", x, 0.3, KEY, shared), truncates=interpreted
        )


def test_fold_in_has_a_kernel_on_each_gpu_backend(device, backend, kernel_calls):
    keys, numbers = torch.stack([KEY + n for n in range(40)]), torch.arange(40) * 2**57
    wanted = torch.stack(stream.folded(*keys.unbind(1), numbers), 1)
    assert torch.equal(torch.vmap(dx.fold_in)(keys.to(device), numbers.to(device)).cpu(), wanted)
    assert torch.equal(dx.fold_in(keys[39].to(device), 39 * 2**57).cpu(), wanted[39])
    assert len(kernel_calls) == (2 if backend in ("cuda", "triton") else 0)


@pytest.mark.parametrize("name", ["dropout", "dropout2d", "alpha", "feature_alpha", "gaussian", "drop_path"])
def test_the_quick_entry_equals_the_general_one_whatever_came_before(name):
    """Tensors of one shape take turns, so that each meets the launches that the others left behind."""
    base = torch.randn(3, 8, 5, 4)
    inputs = [layout(base.to(dtype)) for layout in LAYOUTS.values() for dtype in (torch.float32, torch.bfloat16)]
    for x, grad_layout in itertools.product([*inputs, base._neg_view()], LAYOUTS.values()):
        x, grad_out, results = x.detach().requires_grad_(), grad_layout(base.to(x.dtype)), []
        for options in ({}, {"generator": torch.default_generator}):
            torch.manual_seed(1)
            out = ALL[name](x, **options)
            results.append((out, torch.autograd.grad(out, x, grad_out)[0], torch.rand(1)))
        torch.testing.assert_close(*results, rtol=0, atol=0, check_stride=True)
