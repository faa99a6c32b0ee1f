"""`patch` under torch.compile, and Inductor's rewrite to fused attention."""

import subprocess
import sys
import threading
import uuid
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._compile import inlining

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    dx.patch().undo()  # the first patch of a process discards all compiled code


class Sites(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.channels = nn.Dropout(inplace=True), nn.Dropout2d()

    def forward(self, x):
        return checkpoint(F.dropout, self.channels(self.plain(torch.dropout(x, 0.5, True))), use_reentrant=False)


@pytest.mark.parametrize("first", [False, True])
def test_a_graph_follows_the_patch(first, launches):
    compiled = torch.compile(Sites(), fullgraph=True, backend="aot_eager")
    for turn, is_patched in enumerate([first, not first] * 2):
        launches.clear()
        x = torch.ones(16, 16, 2, 2, requires_grad=True)
        stance = "fail_on_recompile" if turn > 1 else "default"
        with dx.patch() if is_patched else nullcontext(), torch.compiler.set_stance(stance):
            y = compiled(x)
        assert len(launches) == 4 * is_patched
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("patched", ["forward", "backward"])
def test_a_checkpoint_around_compiled_code(reentrant, patched):
    compiled = torch.compile(lambda x: F.dropout(x) ** 2, fullgraph=True, backend="aot_eager")
    x = torch.ones(256, requires_grad=True)
    with dx.patch() if patched == "forward" else nullcontext():
        y = checkpoint(compiled, x, use_reentrant=reentrant)
    with dx.patch() if patched == "backward" else nullcontext():
        y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_code_from_before_the_first_patch_and_the_disk_cache():
    program = """
import torch, dropout_ext as dx
from torch._dynamo.utils import counters
compiled = torch.compile(lambda x: torch.nn.functional.dropout(x), fullgraph=True)
def mask():
    torch.manual_seed(0)
    return compiled(torch.ones(4096))
stock = mask()
for _ in range(2):
    with dx.patch():
        assert not torch.equal(mask(), stock)
    assert torch.equal(mask(), stock)
    torch.compiler.reset()  # what follows comes from the disk
assert counters["aot_autograd"]["autograd_cache_hit"] >= 2 and not counters["aot_autograd"]["autograd_cache_bypass"]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_graphs_are_cached_for_one_version_and_one_state_of_the_patch(monkeypatch, kernel_calls):
    def everything(x):
        x = DF.concrete_dropout(DF.drop_block2d(DF.dropout_add_norm(DF.fused_dropout(x, residual=x), x, None), 0.2, 2))
        return F.scaled_dot_product_attention(x, x, DF.dropout(x), dropout_p=0.1)

    def outcome(context):
        torch.compiler.reset()
        counters.clear(), kernel_calls.clear()
        with context():
            torch.compile(everything, fullgraph=True)(torch.ones(2, 2, 4, 4, requires_grad=True)).sum().backward()
        found = [name for name in ("hit", "miss", "bypass") if counters["aot_autograd"][f"autograd_cache_{name}"]]
        return *found, any(name == "attention" for _, name, _ in kernel_calls)

    monkeypatch.setattr(inlining, "source_version", partial(str, uuid.uuid4()))
    contexts = nullcontext, dx.patch, partial(dx.patch, attention=False)
    for found in ("miss", "hit"):
        assert [outcome(context) for context in contexts] == [(found, False), (found, True), (found, False)]
    monkeypatch.setattr(inlining, "source_version", partial(str, uuid.uuid4()))
    assert outcome(dx.patch) == ("miss", True)


@pytest.mark.parametrize("was_on", [False, True])
def test_another_thread_switches_the_patch_during_a_compilation(was_on, launches):
    handles = [dx.patch()] if was_on else []

    def switch():
        handles.pop().undo() if handles else handles.append(dx.patch())

    def backend(graph, inputs):
        if not graphs:
            (thread := threading.Thread(target=switch)).start()
            thread.join()
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    graphs, compiled = [], torch.compile(lambda x: F.dropout(x.sin()), backend=backend)
    try:
        for is_ours in (was_on, not was_on):
            launches.clear()
            compiled(torch.ones(8))
            assert len(launches) == is_ours
    finally:
        for handle in handles:
            handle.undo()


def test_a_graph_follows_the_choice_for_attention(kernel_calls):
    def attend(x, restricted):
        with sdpa_kernel(SDPBackend.MATH) if restricted else nullcontext():
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for attention, restricted in [(True, False), (False, False), (True, True)] * 2:
        kernel_calls.clear()
        with dx.patch(attention=attention):
            compiled(torch.ones(2, 2, 4, 4), restricted)
        assert any(name == "attention" for _, name, _ in kernel_calls) == (attention and not restricted)


class Attention(nn.Module):
    def __init__(self, rewritable):
        super().__init__()
        self.drop, self.rewritable = nn.Dropout(0.25), rewritable

    def forward(self, query, key, value):
        weights = self.drop((query @ key.transpose(-2, -1)).div(4.0).softmax(-1))
        return weights @ value if self.rewritable else weights.abs() @ value


@pytest.mark.parametrize(("way", "rewritable"), [("convert", True), ("patch", True), ("convert", False)])
def test_inductor_still_fuses_attention_and_we_draw_its_mask(way, rewritable, kernel_calls):
    model = Attention(rewritable)
    # A smaller mask would be inlined, with no kernel to show for it.
    query, key = (torch.randn(12, 12, 16, 16, requires_grad=True) for _ in range(2))
    value = torch.eye(16).repeat(12, 12, 1, 1).requires_grad_()  # which makes the output the dropped weights
    counters.clear()
    with dx.patch() if way == "patch" else nullcontext():
        out = torch.compile(dx.convert(model) if way == "convert" else model, fullgraph=True)(query, key, value)
    assert bool(counters["inductor"]["fuse_attention"]) == rewritable
    assert len(kernel_calls) == 1
    assert 0.2 < (out == 0).float().mean() < 0.3
    wanted = (query @ key.mT / 4).softmax(-1) * (out != 0) / 0.75 @ value
    results = [(y, torch.autograd.grad(y.square().sum(), (query, key, value))) for y in (out, wanted)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
