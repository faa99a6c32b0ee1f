"""Our stream inside Inductor's kernels: its values, when it is used, and how Inductor comes to know it."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._compile import inlining, lowering

from ..composition.operations import value_and_gradient

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KEY = dx.make_key(2**64 - 5, 2**63 - 2, device=DEVICE)  # its samples count past the sign bit
pytestmark = [pytest.mark.gpu, pytest.mark.slow]

noise = torch.ops.dropout_ext.noise.default


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


@pytest.fixture
def uncached():
    """For tests that change the lowering without changing its source."""
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def forward_calls(x, key):
    last, keys = x.contiguous(memory_format=torch.channels_last), torch.stack([key, key + 1, key * 3])
    return [
        DF.alpha_dropout(x, 0.3, True, key=key),
        DF.dropout(x.double(), 0.001, key=key),
        DF.feature_alpha_dropout(last.bfloat16(), 0.3, True, key=key),
        DF.mc_dropout(x, 0.7, 3, shared_dims=(0, 2), key=key),
        noise(x, keys, "unscaled", 0.3, (0, 3, 1, 2), (), True),
        noise(x, key, "uniform", 0.3, (0, 1, 2, 3), (), False, (9, 9, 9, 9, 1, 2, 3, 0)),
        noise(x, key, "bernoulli", 0.3, (0, 1, 2, 3), (1,), False, (2**30, 5, 2**20, 11, 2**29, 0, 5, 1)),
    ]


@pytest.mark.usefixtures("uncached")
@pytest.mark.parametrize("way", ["as here", "as on a GPU"][: 2 if DEVICE == "cpu" else 1])
def test_it_equals_eager_bit_for_bit(way, monkeypatch, kernel_calls):
    def fused(x, key=KEY):
        return DF.fused_dropout(x, 0.3, bias=bias, activation="relu", residual=residual, key=key)

    if way == "as on a GPU":
        monkeypatch.setattr(lowering, "way_to_draw", lambda *_: lowering._drawn_by_each)
    x, residual = torch.randn(2, 3, 5, 4, 9, device=DEVICE).bfloat16().float()
    bias = torch.randn(9, device=DEVICE)
    results = torch.compile(forward_calls, fullgraph=True)(x, KEY), value_and_gradient(torch.compile(fused), x)
    assert not kernel_calls
    wanted = forward_calls(x, KEY), value_and_gradient(fused, x)
    torch.testing.assert_close(results, wanted, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("activation", ["gelu_tanh", "silu"])
def test_smooth_activations_agree_to_rounding(activation, kernel_calls):
    def fused(x):
        return DF.fused_dropout(x, 0.3, activation=activation, key=KEY)

    x = torch.linspace(-9, 9, 200, device=DEVICE)
    results = value_and_gradient(torch.compile(fused, fullgraph=True), x)
    assert not kernel_calls
    torch.testing.assert_close(results, value_and_gradient(fused, x))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU inlines them all")
def test_the_cpu_inlines_only_small_masks(launches):
    def block(x):
        return DF.dropout(x), DF.dropout1d(x), DF.dropout(x, shared_dims=(0,)), DF.gaussian_dropout(x[0, :64])

    torch.compile(block, fullgraph=True)(torch.ones(2, 2**15, 64))
    assert sorted((geometry.size, geometry.repeat) for geometry in launches) == [(4096, 1), (2**22, 1), (2**22, 2)]


@pytest.mark.usefixtures("uncached")
def test_where_inductor_has_changed_our_kernel_runs(monkeypatch, launches, caplog):
    monkeypatch.setattr(lowering, "ops", None)
    x = torch.ones(8, 4, 16, device=DEVICE)
    out = torch.compile(lambda x: DF.dropout1d(x + 1, key=KEY), fullgraph=True)(x)
    assert len(launches) == 1
    assert torch.equal(out, DF.dropout1d(x + 1, key=KEY))
    assert "Inductor has changed" in caplog.text


def test_the_disk_caches_notice_a_changed_lowering(monkeypatch, tmp_path):
    def is_compiled_afresh(version):
        monkeypatch.setattr(inlining, "source_version", lambda: f"{tmp_path} {version}")
        torch.compiler.reset()
        counters.clear()
        torch.compile(lambda x: noise(x, KEY, "bernoulli", 0.5, (0,), (), False))(torch.ones(8, device=DEVICE))
        assert counters["aot_autograd"]["autograd_cache_miss"] == counters["inductor"]["fxgraph_cache_miss"]
        return counters["inductor"]["fxgraph_cache_miss"] == 1

    salt = torch.Generator().seed()  # the caches outlive this run
    assert [is_compiled_afresh(salt + step) for step in (0, 0, 1)] == [True, False, True]


def test_importing_loads_no_compiler_yet_an_exported_program_is_inlined(tmp_path):
    x = torch.ones(8, 8, device=DEVICE)
    torch.export.save(torch.export.export(dx.UniformDropout(), (x,)), tmp_path / "program.pt2")
    program = f"""
import sys, torch, dropout_ext
x = torch.ones(8, 8, device="{DEVICE}")
dropout_ext.Dropout()(x), dropout_ext.Dropout()(x.to("meta")), dropout_ext.DropoutAddNorm(8).to(x)(x, x)
assert not {{"torch._dynamo", "torch._inductor", "torch.distributed.tensor"}} & set(sys.modules)
compiled = torch.compile(torch.export.load("{tmp_path}/program.pt2").module(), fullgraph=True)
dropout_ext.backends._find = None
assert compiled(x).std() > 0.1
"""
    subprocess.run([sys.executable, "-c", program], check=True)
