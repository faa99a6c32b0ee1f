"""Whatever works on PyTorch's dropout and attention works under the patch and through our functions, alike.

Each example draws a call and something to do with its result. The rate is too low to drop anything, so the values can
be compared too.
"""

import copy
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dropout_ext as dx
import dropout_ext.functional as DF

from ..oracle import DTYPES

P = 1e-12


class Bare(torch.Tensor):
    pass


class OwnAttention(torch.Tensor):
    """Like PyTorch's `CausalBias`, it means something to attention that its values do not say."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            out = function(*args, **(kwargs or {}))
            return -out if function is F.scaled_dot_product_attention else out


def jagged(x):
    return torch.nested.as_nested_tensor([x[0], x[-1][1:]], layout=torch.jagged)


KINDS = {
    "plain": lambda x: x,
    "bare": lambda x: x.as_subclass(Bare),
    "two": lambda x: TwoTensor(x, x * 2),
    "jagged": jagged,
    "nested": lambda x: torch.nested.as_nested_tensor([x[0], x[-1][1:]]),
    "masked": lambda x: torch.masked.as_masked_tensor(x, x > 0),
    "sparse": lambda x: x.to_sparse(),
}
LAYOUTS = {
    "dense": lambda x: x.clone(),
    "heads inside": lambda x: x.transpose(0, -2).contiguous().transpose(0, -2),
    "transposed": lambda x: x.mT.contiguous().mT,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "sliced": lambda x: torch.stack([x, x], -1)[..., 0],
    "cut": lambda x: torch.cat([x, x], -2)[..., : x.shape[-2], :],
    "expanded": lambda x: x[:1].expand_as(x),
}
USES = {
    "nothing": lambda out: out,
    "view": lambda out: out.view(-1),
    "view rows": lambda out: out.view(-1, out.shape[-1]),
    "edit": lambda out: out.mul_(2),
    "edit a part": lambda out: (out[..., :1].zero_(), out)[1],
    "join heads": lambda out: out.transpose(0, -2).flatten(-2),
    "copy": lambda out: out + copy.deepcopy(out.detach()),
}
CONTEXTS = {
    "none": nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu"),
    "math": partial(sdpa_kernel, SDPBackend.MATH),
    "counted": partial(FlopCounterMode, display=False),
}


def one_of(table, usual=0):
    return st.sampled_from([*[next(iter(table))] * usual, *table])


def values_in(x):
    if isinstance(x, TwoTensor):
        return [x.a, x.b]
    if isinstance(x, torch.masked.MaskedTensor):
        return [x.get_data().masked_fill(~x.get_mask(), 0)]
    return list(x.unbind()) if x.is_nested else [x.to_dense().as_subclass(torch.Tensor)]


def outcome(call, leaves, use, context, checkpointed, order):
    """What can be seen of the call: its result's metadata, and then values and gradients."""
    leaves = [x.clone().requires_grad_() for x in leaves]
    with CONTEXTS[context]() as counter:
        out = checkpoint(call, *leaves, use_reentrant=False) if checkpointed else call(*leaves)
        facts = [type(out), out.dtype, out.layout, out.requires_grad, out.is_inference(), out.is_nested]
        if out.layout == torch.strided and not out.is_nested:
            facts += [out.shape, [stride for size, stride in zip(out.shape, out.stride(), strict=True) if size > 1]]
        values = values_in(USES[use](out))
    if context == "counted":
        facts.append(counter.get_total_flops())
    for _ in range(order if values[0].requires_grad else 0):
        total = sum(x.double().sin().sum() for x in values[-len(leaves) :] if x.requires_grad)
        values += torch.autograd.grad(total, leaves, create_graph=order > 1, materialize_grads=True)
    return facts, [x.detach().as_subclass(torch.Tensor) for x in values]


def assert_alike(call, leaves, data):
    """``call`` takes the module of functions, and then the leaves."""
    then = data.draw(st.tuples(one_of(USES), one_of(CONTEXTS, 4), st.booleans(), st.sampled_from([1, 1, 2])))
    with warnings.catch_warnings(action="ignore"):
        try:
            facts, values = outcome(partial(call, F), leaves, *then)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            assume(False)
        assume(all(x.isfinite().all() for x in values))
        for functions, context in ((F, dx.patch), (F, partial(dx.patch, attention=False)), (DF, nullcontext)):
            with context():
                found = outcome(partial(call, functions), leaves, *then)
            assert found[0] == facts
            is_narrow = leaves[0].itemsize == 2 or then[1] == "autocast"
            for actual, wanted in zip(found[1], values, strict=True):
                scale = 1 + wanted.abs().max().item() if wanted.numel() else 1
                torch.testing.assert_close(actual, wanted, rtol=0, atol=scale * (0.05 if is_narrow else 1e-4))


RANKS = {"dropout": (2, 5), "dropout1d": (2, 3), "dropout2d": (3, 4), "dropout3d": (4, 5)}
RANKS |= {"alpha_dropout": (2, 4), "feature_alpha_dropout": (2, 4)}
sizes = st.sampled_from([1, 2, 3, 5])


@pytest.mark.slow
@settings(max_examples=400)
@given(st.data())
def test_dropout(data):
    name, dtype, inplace = data.draw(st.tuples(one_of(RANKS), st.sampled_from(DTYPES), st.booleans()))
    shape = data.draw(st.lists(sizes, min_size=RANKS[name][0], max_size=RANKS[name][1]))
    kind, layout = KINDS[data.draw(one_of(KINDS, 5))], LAYOUTS[data.draw(one_of(LAYOUTS))]
    torch.manual_seed(0)

    def call(functions, x):
        return getattr(functions, name)(kind(layout(x * 1)), P, True, inplace)

    assert_alike(call, [torch.randn(shape).to(dtype)], data)


MASKS = {
    "none": lambda bias: None,
    "learned": lambda bias: bias,
    "boolean": lambda bias: bias.detach() > -0.5,
    "keys": lambda bias: bias.detach()[:1] > -0.5,
    "lower right": lambda bias: causal_lower_right(*bias.shape),
    "upper left": lambda bias: causal_upper_left(*bias.shape),
    "its own": lambda bias: bias.as_subclass(OwnAttention),
}
OF_ATTENTION = {name: KINDS[name] for name in ("plain", "bare", "two")}
OF_ATTENTION["its own"] = lambda x: x.as_subclass(OwnAttention)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.data())
def test_attention(data):
    batch, (rows, keys, width, value_width) = data.draw(st.tuples(st.lists(sizes, max_size=3), st.tuples(*[sizes] * 4)))
    dtype, mask, grouped = data.draw(st.tuples(st.sampled_from(DTYPES), one_of(MASKS, 2), st.booleans()))
    options = {"is_causal": mask == "none" and data.draw(st.booleans()), "enable_gqa": grouped and bool(batch)}
    shared = [*batch[:-1], 1] if batch and data.draw(st.booleans()) else batch
    kinds = data.draw(st.tuples(*[one_of(OF_ATTENTION, 12)] * 3))
    assume("its own" not in kinds or mask not in ("lower right", "upper left"))  # PyTorch would read the bias's memory
    layouts = data.draw(st.tuples(*[one_of(LAYOUTS)] * 3))
    torch.manual_seed(0)
    shapes = (*batch, rows, width), (*shared, keys, width), (*shared, keys, value_width), (rows, keys)

    def call(functions, *leaves):
        tensors = [OF_ATTENTION[kind](LAYOUTS[way](x)) for kind, way, x in zip(kinds, layouts, leaves, strict=False)]
        return functions.scaled_dot_product_attention(*tensors, MASKS[mask](leaves[3]), P, **options)

    assert_alike(call, [torch.randn(shape).to(dtype) for shape in shapes], data)


@settings(max_examples=10)
@given(st.data())
def test_attention_on_jagged_tensors(data):
    def call(functions, x):
        heads = jagged(x).transpose(1, 2)
        return functions.scaled_dot_product_attention(heads, heads, heads, dropout_p=P)

    assert_alike(call, [torch.randn(2, 5, 3, 8)], data)


def test_a_class_with_its_own_attention_is_refused_by_name_where_pytorch_has_no_such_call():
    x = torch.ones(2, 3, 4)
    for position in range(4):
        tensors = [y.as_subclass(OwnAttention) if n == position else y for n, y in enumerate([x, x, x, x[..., :3]])]
        with pytest.raises(RuntimeError, match="cannot take a OwnAttention"):
            DF.scaled_dot_product_attention(*tensors, 0.5, dropout_key=dx.make_key(1))
