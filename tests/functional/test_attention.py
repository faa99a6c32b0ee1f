"""Attention against its formula in float64, with the dropout mask of `oracle.expected` on the whole weights."""

import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._core.entry import completed
from dropout_ext._ops import attention as operators
from dropout_ext._ops.attention import ATTENTION
from dropout_ext.functional import _attention
from dropout_ext.functional._attention import kernel_takes

from ..conftest import BACKENDS
from ..oracle import DTYPES, expected, saved_bytes

KEY = dx.make_key(3, 2**64 - 2)
P = 0.3
ours = partial(DF.scaled_dot_product_attention, dropout_p=P, dropout_key=KEY)
on_kernels = pytest.mark.parametrize("backend", [name for name in BACKENDS if name.startswith("cpu-")])
# A GPU runs the code of the reference, which two tests below cover there.
on_the_cpu = pytest.mark.parametrize("backend", [name for name in BACKENDS if name not in ("cuda", "triton")])


def formula(query, key, value, attn_mask=None, dropout_p=P, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores + (attn_mask.double().log() if attn_mask.dtype == torch.bool else attn_mask)
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1) * ~blind
    return weights * expected("bernoulli", torch.ones(weights.shape), dropout_p, KEY) @ value


def results(function, tensors, grad_out=None, **options):
    """The output, and the gradient of each floating-point tensor."""
    tensors = [x if x is None else x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    out = function(*tensors, **options)
    if grad_out is None:
        grad_out = torch.arange(out.numel()).mul(0.7).sin().bfloat16().view(out.shape)
    inputs = [x for x in tensors if x is not None and x.requires_grad]
    return out.detach(), *torch.autograd.grad(out, inputs, grad_out.to(out))


def widened(tensors):
    return [x if x is None else x.cpu().double() if x.is_floating_point() else x.cpu() for x in tensors]


def check(*tensors, grad_out=None, **options):
    dtype = tensors[0].dtype
    all_wanted = results(formula, widened(tensors), grad_out, **options)
    # A score's gradient is the difference of two sums over the value's width. They can cancel, and their
    # rounding errors then add up over the queries of each key.
    queries, value_width = all_wanted[0].shape[-2:]
    cancelled = math.sqrt(value_width * max(queries / tensors[1].shape[-2], 1))
    for actual, wanted in zip(results(ours, tensors, grad_out, **options), all_wanted, strict=True):
        eps = torch.finfo(dtype).eps * (2 if dtype.itemsize == 2 else 30)
        atol = max(eps, torch.finfo(actual.dtype).eps) * max(float(wanted.abs().max()), cancelled / 3, 1)
        torch.testing.assert_close(actual.cpu().double(), wanted, rtol=0, atol=atol)


def attend(*arguments):
    return completed(_attention.attend(*arguments))


def inputs(batch, queries, keys, width=8, value_width=None, key_batch=None, **options):
    key_batch = batch if key_batch is None else key_batch
    shapes = (*batch, queries, width), (*key_batch, keys, width), (*key_batch, keys, value_width or width)
    return [torch.randn(shape, **options) for shape in shapes]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@on_the_cpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_causal", [False, True])
def test_several_blocks_each_way(device, dtype, is_causal):
    for sizes in [(101, 603, 19, 35), (603, 101, 3, 16), (531, 530, 8)]:
        check(*inputs((1,), *sizes, dtype=dtype, device=device), is_causal=is_causal)


@on_the_cpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_causal", [False, True])
def test_one_query_or_one_key(device, dtype, is_causal):
    for sizes in [(1, 1), (1, 70), (70, 1)]:
        check(*inputs((2,), *sizes, dtype=dtype, device=device), is_causal=is_causal)


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("batch", "key_batch", "sizes", "mask"),
    [
        ((2, 1, 4), (2, 1, 2), (19, 40, 5, 20), "causal"),
        ((2,), None, (70, 37, 16), "causal"),
        ((), None, (1, 1, 1), None),
        ((2, 2), None, (9, 67, 8), torch.bool),
        ((2, 2), None, (9, 64, 8), torch.float32),
    ],
)
def test_the_triton_kernel_without_backward(device, kernel_calls, dtype, batch, key_batch, sizes, mask):
    tensors = inputs(batch, *sizes, key_batch=key_batch, dtype=dtype, device=device)
    tensors[1] = tensors[1].mT.contiguous().mT
    options = {"is_causal": mask == "causal", "enable_gqa": bool(key_batch)}
    if isinstance(mask, torch.dtype):
        seen = torch.rand(2, 1, *sizes[:2], device=device) < 0.7
        seen[0, 0, 1], seen[1, 0, 2, :40] = False, False
        tensors.append(seen if mask == torch.bool else seen.float().log() + torch.randn(sizes[1], device=device))
    atol = 2e-5 if dtype == torch.float32 else 4e-3
    wanted = formula(*widened(tensors), **options)
    torch.testing.assert_close(ours(*tensors, **options).cpu().double(), wanted, rtol=0, atol=atol)
    assert [call[:2] for call in kernel_calls] == [("triton", "attention_alone")]


@on_kernels
def test_one_kernel_runs_each_way(device, kernel_calls):
    results(DF.scaled_dot_product_attention, inputs((2, 3), 5, 7), dropout_p=P)
    assert [call[:2] for call in kernel_calls] == [("cpu", "attention"), ("cpu", "attention_backward")]


def relaid(x, layout):
    if layout == "transposed":
        return x.mT.contiguous().mT
    if layout == "heads inside" and x.dim() > 2:
        return x.transpose(-2, -3).contiguous().transpose(-2, -3)
    return torch.stack([x, x], -1)[..., 1] if layout == "sliced" else x


@st.composite
def calls(draw):
    torch.manual_seed(0)
    layouts = st.sampled_from(["dense", "transposed", "heads inside", "sliced"])
    dtype, group = draw(st.sampled_from(DTYPES)), draw(st.integers(1, 3))
    key_batch = draw(st.lists(st.integers(1, 3), max_size=3))
    batch = [*key_batch[:-1], *[group * size for size in key_batch[-1:]]]
    queries, keys, width, value_width = (draw(st.integers(*span)) for span in ((4, 110), (4, 140), (1, 70), (1, 70)))
    tensors = [
        relaid(x, draw(layouts)) for x in inputs(batch, queries, keys, width, value_width, key_batch, dtype=dtype)
    ]
    kind = draw(st.sampled_from([None, "causal", torch.bool, torch.float32, dtype]))
    if isinstance(kind, torch.dtype):
        shape = [draw(st.sampled_from([size, 1])) for size in (*batch, queries, keys)]
        values = torch.randn(shape)
        mask = values > -0.5 if kind == torch.bool else values.masked_fill(values < -1, -math.inf).to(kind)
        mask = relaid(mask, draw(layouts))
        tensors.append(mask[(0,) * draw(st.integers(0, len(shape)))])
    grad_out = relaid(torch.randn(*batch, queries, value_width, dtype=dtype), draw(layouts))
    options = {"is_causal": kind == "causal", "enable_gqa": bool(batch), "scale": draw(st.sampled_from([None, -0.1]))}
    return tensors, options | {"grad_out": grad_out}


@on_the_cpu
@settings(max_examples=50)
@given(call=calls())
def test_any_shape_layout_and_mask(device, call):
    check(*[x.to(device) for x in call[0]], **call[1])


@on_kernels
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("position", range(5))
def test_an_expanded_tensor_gives_the_bits_of_its_copy(device, dtype, position):
    tensors = [*inputs((2,), 21, 21, 21, dtype=dtype), *torch.randn(2, 2, 21, 21, dtype=dtype)]
    tensors[position] = tensors[position][:1, :1, :1].expand(2, 21, 21)
    outcomes = [results(ours, each[:4], each[4]) for each in (tensors, [x.contiguous() for x in tensors])]
    assert all(map(torch.equal, *outcomes))


@pytest.mark.parametrize(
    "batches",
    [
        [(2, 3), (), ()],
        [(1, 1), (2, 3), (3,)],
        [(2, 3), (2, 1), (1, 3)],
        [(), (), (4,)],
        [(3, 1), (1,), (2, 3, 4)],
    ],
)
def test_leading_dimensions_broadcast(batches):
    check(
        *[torch.randn(*batch, length, 6) for batch, length in zip(batches, (5, 7, 7), strict=True)], torch.randn(5, 7)
    )


def test_keys_and_values_in_different_groups():
    check(torch.randn(1, 6, 5, 4), torch.randn(2, 9, 4), torch.randn(2, 3, 9, 4), enable_gqa=True)


@on_kernels
@pytest.mark.parametrize("shape", [(3, 4, 60, 300), (4, 60, 300), (3, 1, 60, 300), (60, 300), (3, 1, 1, 300), (60, 1)])
def test_a_learned_bias_is_summed_across_threads_and_blocks(device, shape):
    with threads(4):
        check(*inputs((3, 4), 60, 300, key_batch=(3, 2)), torch.randn(shape), enable_gqa=True)


@on_the_cpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("additive", [False, True])
def test_masks_that_hide_whole_rows_and_blocks(device, dtype, additive):
    mask = torch.rand(4, 110, 700, device=device) < 0.7
    mask[0, :, 90:] = mask[1, :, :600] = mask[2, 3:100] = mask[3] = False
    tensors = inputs((4,), 110, 700, dtype=dtype, device=device)
    check(*tensors, mask.to(dtype).log() if additive else mask)
    out, *gradients = results(ours, [*tensors, mask])
    assert not any(x[3].any() for x in (out, *gradients))


@on_the_cpu
@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_under_a_huge_finite_mask_has_equal_weights_in_backward_too(device, value):
    query, key, values = inputs((2,), 3, 40, device=device)
    out, _, _, grad_value, _ = results(ours, [query, key, values, torch.full((3, 40), value, device=device)])
    wanted = results(formula, widened([0 * query, key, values]))
    torch.testing.assert_close((out.cpu(), grad_value.cpu()), (wanted[0].float(), wanted[3].float()))


@on_kernels
def test_scores_that_keep_rising(device):
    query, key, value = inputs((1,), 7, 1500, dtype=torch.float64)
    check(query, key, value, torch.arange(1500.0, dtype=torch.float64))


@on_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("heads", [1, 5])
@pytest.mark.parametrize("biased", [False, True])
def test_no_bit_depends_on_the_number_of_threads(device, dtype, heads, biased):
    tensors = [*inputs((heads,), 290, 600, dtype=dtype), torch.randn(290, 600) if biased else None]
    outcomes = []
    for count in (1, 2, 3, 7):
        with threads(count):
            outcomes.append(results(ours, tensors, is_causal=not biased))
    for outcome in outcomes[1:]:
        assert all(map(torch.equal, outcome, outcomes[0]))


@on_the_cpu
@pytest.mark.parametrize("wanted", range(4))
def test_one_gradient_alone(device, wanted):
    tensors = [*inputs((2,), 9, 11, device=device), torch.randn(9, 11, device=device)]
    grad_out = torch.randn(2, 9, 8, device=device)
    everything = results(ours, tensors, grad_out)
    tensors[wanted].requires_grad_()
    assert torch.equal(torch.autograd.grad(ours(*tensors), tensors[wanted], grad_out)[0], everything[1 + wanted])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_results_are_as_accurate_as_the_flash_kernel(dtype):
    tensors, grad_out = inputs((1, 2), 600, 600, 64, dtype=dtype), torch.randn(1, 2, 600, 64, dtype=dtype)
    wanted = results(formula, widened(tensors), grad_out, dropout_p=0)
    errors = [
        [(actual - exact).square().mean() for actual, exact in zip(outcome, wanted, strict=True)]
        for outcome in (
            results(lambda *tensors: attend(*tensors, None, 0, False, None, False), tensors, grad_out),
            results(F.scaled_dot_product_attention, tensors, grad_out),
        )
    ]
    assert all(mine <= theirs for mine, theirs in zip(*errors, strict=True))


@on_the_cpu
@pytest.mark.parametrize("p", [0.999, 1.0])
@pytest.mark.parametrize("position", range(3))
def test_nan_passes_through_dropped_weights_but_not_to_other_heads(device, p, position):
    tensors = inputs((2,), 4, 20, 19, dtype=torch.bfloat16, device=device)
    tensors[position][0, 1, 2] = math.nan
    out, *gradients = results(ours, tensors, dropout_p=p)
    assert out[0, 1, 2].isnan()
    assert gradients[0][0].isnan().any()
    assert all(x[1].isfinite().all() for x in (out, *gradients))
    assert p < 1 or not out[1].any()


@on_kernels
def test_the_mask_past_2_to_the_35_weights(device):
    # Causal rows are short, so a few of them reach far into the stream. Row 296 crosses Philox block 2^32.
    keys, queries = 2**35 // 296, 300
    ones = torch.ones(1, 1).expand(keys, 1)
    out = ours(torch.zeros(queries, 1), ones, ones, is_causal=True)
    kept = [expected("bernoulli", torch.ones(row + 1), P, KEY, first=row * keys).mean() for row in range(queries)]
    torch.testing.assert_close(out[:, 0], torch.stack(kept).float())


@pytest.mark.parametrize("sizes", [(0, 5, 7, 4, 4), (2, 0, 7, 4, 4), (2, 5, 0, 4, 4), (2, 5, 7, 4, 0), (2, 5, 7, 0, 4)])
def test_empty_tensors(sizes):
    heads, queries, keys, width, value_width = sizes
    tensors = [torch.randn(heads, *shape) for shape in ((queries, width), (keys, width), (keys, value_width))]
    wanted = results(formula, widened(tensors), scale=1)
    torch.testing.assert_close(results(ours, tensors), wanted, check_dtype=False, rtol=1e-5, atol=1e-5)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        self.elements = max(self.elements, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@pytest.mark.parametrize("backend", ["reference", "triton", "cuda"])
@pytest.mark.parametrize("mask_shape", [None, (23, 31), (2, 1, 1, 31)])
def test_without_a_kernel_it_takes_a_block_of_queries_at_a_time(device, monkeypatch, mask_shape):
    monkeypatch.setattr(operators, "_WEIGHTS_PER_BLOCK", 8 * 8 * 31)
    tensors = inputs((2, 4), 23, 31, 2, key_batch=(2, 2), device=device)
    check(*tensors, mask_shape and torch.randn(mask_shape, device=device), is_causal=not mask_shape, enable_gqa=True)
    with Largest() as largest:
        ATTENTION.untracked.enter(*tensors, None, KEY.tolist(), 0.0, True, None, (0, 1, 2, 3), False)
    assert largest.elements == 8 * 8 * 31


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "triton"])
@pytest.mark.parametrize("dims", [(0, 0, 0, 0), (None, None, None, None), (1, None, 2, None), (None, 0, None, 1)])
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_samples_equal_single_calls(device, backend, kernel_calls, monkeypatch, dims, batch):
    monkeypatch.setattr(operators, "_WEIGHTS_PER_BLOCK", 500)
    samples = [[*inputs(batch, 5, 13, device=device), torch.randn(5, 13, device=device)] for _ in range(3)]
    stacked = [
        (parts[0] if dim is None else torch.stack(parts, dim)).requires_grad_()
        for parts, dim in zip(zip(*samples, strict=True), dims, strict=True)
    ]
    options = P, False, None, tuple(range(len(batch) + 2)), False
    out, _ = ATTENTION.over_samples(3, (*dims, *[None] * 6), *stacked, KEY, *options)
    assert not backend.startswith("cpu") or len(kernel_calls) == 1
    wanted = torch.stack(
        [
            ours(
                *[x if dim is None else x.select(dim, sample) for x, dim in zip(stacked, dims, strict=True)],
                dropout_key=KEY + torch.tensor([0, sample]),
            )
            for sample in range(3)
        ]
    )
    torch.testing.assert_close(out, wanted)
    torch.testing.assert_close(*[torch.autograd.grad(each.sin().sum(), stacked) for each in (out, wanted)])


def test_the_kernel_continues_from_the_reference():
    mask = torch.rand(9, 11).index_fill_(0, torch.tensor(2), 0) > 0.5

    def on_reference(*tensors):
        with dx.use_backend("reference"):
            return ours(*tensors)

    tensors = [*inputs((2, 3), 9, 11), mask]
    torch.testing.assert_close(results(on_reference, tensors), results(ours, tensors))


def test_a_rate_of_zero_draws_no_key():
    tensors, state = inputs((2, 3), 9, 11), torch.get_rng_state()
    wanted = F.scaled_dot_product_attention(*tensors)
    assert torch.equal(DF.scaled_dot_product_attention(*tensors), wanted)
    assert torch.equal(ours(*tensors, dropout_p=0), wanted)
    torch.testing.assert_close(attend(*tensors, None, 0.0, False, None, False), wanted)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_drawn_key_follows_its_generator():
    tensors = inputs((2, 3), 9, 11)
    drawn = partial(DF.scaled_dot_product_attention, *tensors, dropout_p=P)
    torch.manual_seed(5)
    first = drawn()
    assert not torch.equal(drawn(), first)
    assert torch.equal(drawn(generator=torch.Generator().manual_seed(5)), first)


def test_it_saves_what_attention_without_dropout_does_and_one_more_number_a_row():
    tensors = inputs((2, 3), 100, 100, 32, requires_grad=True)
    _, plain = saved_bytes(lambda: F.scaled_dot_product_attention(*tensors))
    assert saved_bytes(lambda: ours(*tensors))[1] == plain + 4 * 2 * 3 * 100


def test_the_output_is_laid_out_as_pytorchs_and_the_gradients_as_the_inputs():
    out, *gradients = results(ours, [relaid(x, "heads inside") for x in inputs((2, 3), 9, 11)])
    assert out.is_contiguous()
    assert all(x.transpose(1, 2).is_contiguous() for x in gradients)


@on_the_cpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_gradients_are_rounded_only_once_beside_a_large_mean(device, dtype):
    *tensors, grad_out = [(torch.randn(1, 2, 200, 64) + mean).to(dtype) for mean in (0, 3, 3, 0)]

    def gradients(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in map(torch.clone, tensors)]
        return torch.autograd.grad(function(*leaves), leaves, grad_out.to(dtype))

    for actual, exact in zip(gradients(ours, dtype), gradients(formula, torch.float64), strict=True):
        assert (actual - exact).norm() / exact.norm() < torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("rows", [3, 7, 9])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_pytorchs_causal_biases(rows):
    tensors, everything = inputs((2, 3), rows, 7), torch.ones(rows, 7, dtype=torch.bool)
    for bias, diagonal in ((causal_upper_left, 0), (causal_lower_right, 7 - rows)):
        torch.testing.assert_close(ours(*tensors, bias(rows, 7)), ours(*tensors, everything.tril(diagonal)))


@pytest.mark.parametrize("needs", [(True, True, True), (True, False, False), (False, False, True)])
def test_the_flop_counter_counts_what_it_does_for_pytorch(needs):
    def count(function):
        tensors = [x.requires_grad_(need) for x, need in zip(inputs((2, 3), 9, 11, 8, 4), needs, strict=True)]
        with FlopCounterMode(display=False) as counter:
            function(*tensors, dropout_p=P).sum().backward()
        return counter.get_total_flops()

    assert count(ours) == count(F.scaled_dot_product_attention) > 0


def test_autocast():
    tensors = [*inputs((2, 3), 9, 11), torch.randn(9, 11)]
    tensors[1] = tensors[1].bfloat16()
    with torch.autocast("cpu"):
        actual = results(ours, tensors)
        with dx.use_backend("reference"):
            written_out = ours(*tensors)
    wanted = results(ours, [x.bfloat16() for x in tensors])
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0, check_dtype=False)
    torch.testing.assert_close(written_out, wanted[0], rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("is_causal", [False, True])
def test_derivatives_of_every_kind(is_causal):
    tensors = inputs((2,), 3, 4, 2, 3, key_batch=(1,), dtype=torch.float64)
    if not is_causal:
        tensors.append(torch.randn(3, 4, dtype=torch.float64).index_fill_(0, torch.tensor(1), -math.inf))
    function, tensors = partial(ours, is_causal=is_causal), [x.requires_grad_() for x in tensors]
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)


def test_compiled_once_for_all_sizes(kernel_calls):
    def block(query, key, value, bias):
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        return ours(query, key, value, bias, scale=0.4, enable_gqa=True).transpose(1, 2).flatten(2)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, (batch, queries, keys) in [("default", (3, 9, 11)), ("fail_on_recompile", (5, 70, 13))]:
        tensors = torch.randn(batch, queries, 4, 8), *torch.randn(2, batch, keys, 2, 8), torch.randn(4, queries, keys)
        tensors = [x.clone() for x in tensors]
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results(compiled, tensors), results(block, tensors), rtol=0, atol=0)
    assert [call[1] for call in kernel_calls] == ["attention", "attention_backward"] * 4


def test_opcheck():
    tensors = [relaid(x, "heads inside").requires_grad_() for x in inputs((2, 4), 5, 7, key_batch=(2, 2))]
    forward = *tensors, torch.randn(1, 7, requires_grad=True), KEY, P, False, None, (0, 2, 1, 3), False
    out, stats = ATTENTION(*forward)
    backward = *[x.detach() for x in (*forward[:4], stats, out)], *forward[4:], (True, False, True, True)
    for operator, arguments in ((ATTENTION, forward), (operators.ATTENTION_BACKWARD, backward)):
        assert set(torch.library.opcheck(operator.operator, arguments).values()) == {"SUCCESS"}


def test_an_exported_program_has_pytorchs_attention():
    class Attention(torch.nn.Module):
        def forward(self, x):
            return DF.scaled_dot_product_attention(x, x, x, dropout_p=P)

    program = torch.export.export(Attention(), (torch.randn(2, 3, 5, 8),))
    calls = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert calls == ["aten.scaled_dot_product_attention.default"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_go_to_torch():
    x = torch.nested.nested_tensor([torch.randn(2, 9, 8), torch.randn(2, 3, 8)])
    outs = []
    for function in (DF.scaled_dot_product_attention, F.scaled_dot_product_attention):
        torch.manual_seed(1)
        outs.append(function(x, x, x, dropout_p=P).unbind())
    assert all(map(torch.equal, *outs))
    with pytest.raises(RuntimeError, match="cannot take a nested tensor"):
        ours(x, x, x)


BAD = {
    "rank": {"query": torch.ones(8)},
    "width": {"key": torch.ones(2, 4, 7, 3)},
    "length": {"value": torch.ones(2, 4, 6, 8)},
    "batch": {"value": torch.ones(3, 4, 7, 8)},
    "heads": {"key": torch.ones(2, 2, 7, 8)},
    "groups": {"key": torch.ones(2, 3, 7, 8), "enable_gqa": True},
    "dtypes": {"key": torch.ones(2, 4, 7, 8).double()},
    "integers": dict.fromkeys(("query", "key", "value"), torch.ones(5, 5).int()),
    "device": {"key": torch.ones(2, 4, 7, 8, device="meta")},
    "mask shape": {"attn_mask": torch.ones(3, 2, 4, 5, 7)},
    "mask dtype": {"attn_mask": torch.ones(5, 7).double()},
    "mask and causal": {"attn_mask": torch.ones(5, 7), "is_causal": True},
    **{f"p = {p}": {"dropout_p": p} for p in (-0.1, 1.5, math.nan)},
    "no key": {"key": None},
    "causal type": {"is_causal": 1},
    "scale type": {"scale": "1"},
}


@pytest.mark.parametrize("change", BAD.values(), ids=BAD)
def test_bad_arguments_raise_as_in_pytorch(change):
    arguments = dict(zip(("query", "key", "value"), inputs((2, 4), 5, 7), strict=True)) | {"dropout_p": P} | change
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        F.scaled_dot_product_attention(**arguments)
    with pytest.raises(theirs.type) as drawn:
        DF.scaled_dot_product_attention(**arguments)
    assert theirs.type is TypeError or str(drawn.value) == str(theirs.value)
    with pytest.raises(theirs.type):
        ours(**arguments)


@pytest.mark.parametrize("backend", ["reference", "cpu-baseline"])
@pytest.mark.parametrize("position", range(4))
def test_a_freed_storage_is_an_error(device, position):
    tensors = [*inputs((2,), 5, 7), torch.randn(5, 7)]
    tensors[position].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        ours(*tensors)


def test_the_kernel_leaves_other_devices_to_pytorch():
    assert kernel_takes(*inputs((2,), 5, 7), None, P, False, None, False)
    assert not kernel_takes(*inputs((2,), 5, 7, device="meta"), None, P, False, None, False)


@on_kernels
@pytest.mark.parametrize("position", range(6))
@pytest.mark.parametrize(
    "damage",
    [lambda x: x[:, 1:], lambda x: x[..., 1:], lambda x: x.double(), lambda x: x.repeat(3, 1, 1), lambda x: x[:0]],
    ids=["rows", "columns", "dtype", "heads", "empty"],
)
def test_the_bare_operator_refuses_tensors_that_do_not_fit(device, position, damage):
    tensors, options = [*inputs((2,), 5, 7), torch.randn(2, 5, 7)], (KEY, P, False, None, (0, 1, 2), False)
    out, stats = ATTENTION(*tensors, *options)
    tensors += [stats, out]
    tensors[position] = damage(tensors[position])
    with pytest.raises(RuntimeError):
        torch.ops.dropout_ext.attention_backward(*tensors, *options, (True,) * 4)
