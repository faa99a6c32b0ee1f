"""Every way of replaying a forward pass, by where the patch begins and ends, and by thread."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import dropout_ext as dx
from dropout_ext._patch import history

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.gpu
generators = torch.cuda if DEVICE == "cuda" else torch


def block(x):
    """On ones, its gradient is twice its value if and only if both runs draw the same masks."""
    return F.dropout2d(F.dropout(x, 0.25), 0.25) ** 2


def rerun(function, x, state):
    with torch.random.fork_rng([0] if DEVICE == "cuda" else []), torch.enable_grad():
        generators.set_rng_state(state)
        return function(x)


class Megatron(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.state = function, generators.get_rng_state()
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad_out):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        rerun(ctx.function, x, ctx.state).backward(grad_out)
        return None, x.grad


def in_a_hook(function, x):
    """As sentence-transformers' cached losses do."""
    state = generators.get_rng_state()
    with torch.no_grad():
        y = function(x)
    y.requires_grad_().register_hook(lambda grad: rerun(function, x, state).backward(grad))
    return y


def offloaded(function, x):
    def inner(x):
        with torch.autograd.graph.save_on_cpu():
            hidden = F.dropout(x, 0.25)
        return function(hidden)

    return checkpoint(inner, x, use_reentrant=False)


def watched(function, x):
    with FlopCounterMode(display=False):
        return checkpoint(function, x, use_reentrant=True)


def selective(function, x):
    def policy(context, operator, *_, **__):
        return CheckpointPolicy.MUST_SAVE if "pow" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE

    return checkpoint(
        function, x, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, policy)
    )


def nested(outer, inner):
    def form(function, x):
        return checkpoint(lambda x: checkpoint(function, x * 1, use_reentrant=inner), x, use_reentrant=outer)

    return form


FORMS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "selective": selective,
    "megatron": Megatron.apply,
    "hook": in_a_hook,
    "offloaded": offloaded,
    "watched": watched,
    **{f"nested {outer} {inner}": nested(outer, inner) for outer in (True, False) for inner in (True, False)},
}
each_form = pytest.mark.parametrize("form", FORMS)
no_grad_warning = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def ones():
    return torch.ones(8, 16, 2, 2, device=DEVICE, requires_grad=True)


def in_thread(elsewhere, function):
    if not elsewhere:
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@no_grad_warning
@each_form
@pytest.mark.parametrize("patched", ["forward", "backward", "both", "throughout", "inside", "neither"])
@pytest.mark.parametrize("elsewhere", ["nothing", "forward", "backward", "patch"])
def test_a_replay_draws_the_masks_of_its_first_run(form, patched, elsewhere, launches):
    def run(part, function):
        patch = in_thread(elsewhere == "patch", dx.patch) if patched in (part, "both") else None
        try:
            return in_thread(elsewhere == part, function)
        finally:
            if patch:
                in_thread(elsewhere == "patch", patch.undo)

    def with_a_block_inside(x):
        x = F.dropout(x, 0.25)
        with dx.patch():
            return block(x)

    x, function = ones(), with_a_block_inside if patched == "inside" else block
    with dx.patch() if patched == "throughout" else nullcontext():
        y = run("forward", lambda: FORMS[form](function, x))
        assert bool(launches) == (patched not in ("backward", "neither"))
        run("backward", y.sum().backward)
    torch.testing.assert_close(x.grad, 2 * y.detach())
    assert y.any()


@no_grad_warning
@pytest.mark.parametrize("form", [form for form in FORMS if form != "hook"])
@pytest.mark.parametrize("first_is_patched", [False, True])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_runs_from_one_seed_with_and_without_the_patch(form, first_is_patched, order):
    runs = []
    for is_patched in (first_is_patched, not first_is_patched):
        torch.manual_seed(5)
        with dx.patch() if is_patched else nullcontext():
            runs.append((x := ones(), FORMS[form](block, x)))
    for x, y in map(runs.__getitem__, order):
        y.sum().backward()
        torch.testing.assert_close(x.grad, 2 * y.detach())


@pytest.mark.slow
def test_a_forward_pass_from_before_the_first_patch():
    program = """
import torch, dropout_ext as dx
x = torch.ones(999, requires_grad=True)
y = torch.utils.checkpoint.checkpoint(torch.nn.Dropout(), x, use_reentrant=True)
with dx.patch():
    y.sum().backward()
assert torch.equal(x.grad, y)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("earlier_calls_were_unpatched", [False, True])
def test_a_call_that_has_been_forgotten(monkeypatch, earlier_calls_were_unpatched):
    dx.patch().undo()
    for name, value in {"REMEMBERED": 4, "_recent": {}, "_older": {}, "_forgotten": set()}.items():
        monkeypatch.setattr(history, name, value)
    x = ones()
    if earlier_calls_were_unpatched:
        FORMS["reentrant"](F.dropout, x)
    with dx.patch():
        y = FORMS["reentrant"](block, x)
        for _ in range(12):
            FORMS["reentrant"](F.dropout, x)
    if earlier_calls_were_unpatched:
        with pytest.raises(RuntimeError, match=r"dx\.patch\(\) cannot tell"):
            y.sum().backward()
    else:
        y.sum().backward()
        torch.testing.assert_close(x.grad, 2 * y.detach())


@pytest.mark.parametrize("first_is_patched", [False, True])
def test_a_pass_without_gradients_that_is_replayed_with_them(first_is_patched):
    x, state = torch.ones(1000, requires_grad=True), torch.get_rng_state()
    dx.patch().undo()
    with dx.patch() if first_is_patched else nullcontext(), torch.no_grad():
        first = F.dropout(F.dropout(x))
    torch.set_rng_state(state)
    with nullcontext() if first_is_patched else dx.patch():
        assert torch.equal(F.dropout(F.dropout(x)), first)


GIVING_WAY = [partial(dx.patch, attention=False), partial(sdpa_kernel, SDPBackend.MATH)]


@pytest.mark.parametrize("giving_way", GIVING_WAY, ids=["attention=False", "sdpa_kernel"])
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_attention_is_recomputed_on_the_kernel_of_its_first_run(giving_way, when, kernel_calls):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    x = torch.randn(2, 2, 5, 4, requires_grad=True)
    with dx.patch():
        torch.manual_seed(1)
        (wanted,) = torch.autograd.grad(attend(x).sum(), x)
        torch.manual_seed(1)
        kernel_calls.clear()
        with giving_way() if when == "forward" else nullcontext():
            out = checkpoint(attend, x, use_reentrant=False)
        with giving_way() if when == "backward" else nullcontext():
            torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], wanted)
    assert {name.removesuffix("_backward") for _, name, _ in kernel_calls} == {
        "noise" if when == "forward" else "attention"
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sdpa_kernel_can_still_rule_out_every_kernel():
    x = torch.ones(2, 2, 5, 4)
    with dx.patch(), sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available kernel"):
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
