"""The code that Inductor generates for an H100, with our stream inlined."""

import json
import os
import re
import runpy
import subprocess
import sys

import pytest
import torch

import dropout_ext as dx
import dropout_ext.functional as DF

from ..native import sass

pytestmark = pytest.mark.slow

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inductor")
    command = [sys.executable, "-m", "tests.compile.inductor_code", folder, "block", "fused", "alpha", "channels"]
    return folder, json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))


@pytest.mark.parametrize("case", ["block", "fused"])
def test_a_transformer_block_has_no_pass_or_mask_for_dropout(generated, case):
    figures = generated[1][case]
    assert figures["MiB"] <= 520
    assert figures["launches"] <= 10
    assert figures["saved masks"] == figures["opaque calls"] == 0


def test_a_broadcast_mask_fuses_with_a_sum(generated):
    figures, tensor = generated[1]["channels"], 32  # MiB
    assert 5 * tensor < figures["MiB"] < 5 * tensor + 1
    assert figures["saved MiB"] < 0.001
    assert figures["opaque calls"] == 0


@pytest.mark.parametrize("case", ["block", "fused", "alpha"])
def test_eight_elements_share_one_philox(generated, case):
    """Philox takes about 18 wide multiplications. Inductor also tries smaller tiles, with one block for each thread."""
    binaries = {path: int(path.stem.rpartition("-")[2]) for path in generated[0].glob(f"{case}-*.cubin")}
    assert sum(elements >= 8 for elements in binaries.values()) >= (2 if case == "alpha" else 3)
    for path, elements in binaries.items():
        (kernel,) = sass.kernels_in(path)
        assert 16 <= kernel.count(r"IMAD\.WIDE\.U32") / max(1, elements // 8) < 2 * 16, path.name
        if case == "alpha" and elements == 8:
            assert len(kernel.code) / elements <= 28


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, test_inlining.py runs the real thing")
def test_the_generated_kernel_draws_our_mask_in_the_interpreter(generated, tmp_path):
    source = sorted(generated[0].glob("alpha-*.py"))[0].read_text()
    (tmp_path / "bare.py").write_text(re.sub(r"from torch.*?(?=@triton.jit)", "", source, count=1, flags=re.DOTALL))
    kernel = runpy.run_path(tmp_path / "bare.py")[re.search(r"def (\w+)", source)[1]]
    key, x, out = dx.make_key(2**64 - 3, 2**63 + 7), torch.randn(1024), torch.zeros(1024)
    kernel[(2,)](key, x, out, 1024, XBLOCK=512)
    torch.testing.assert_close(out, DF.alpha_dropout(x, 0.1, True, key=key))
