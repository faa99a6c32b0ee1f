"""The Triton kernels compile for each target, through the same launch code that a GPU would run."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest
import torch

from . import sass

pytest.importorskip("triton")

from .triton_compile import CASES, TARGETS

pytestmark = pytest.mark.slow

NOISE_CASES = ["dropout", "float32", "ragged", "gaussian", "gaussian_runs", "uniform", "runs", "rows", "key_tensor"]
NOISE_CASES += ["huge", "gelu", "gelu_tanh", "relu", "silu", "window"]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cubins")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.native.triton_compile", folder]
    counts = json.loads(subprocess.check_output(command, env=environment))
    kernels = {name: [k for path in folder.glob(f"{name}-*.cubin") for k in sass.kernels_in(path)] for name in CASES}
    return counts, kernels


@pytest.mark.parametrize("case", CASES)
def test_compiles_for_every_target_without_spills(compiled, case):
    counts, kernels = compiled
    assert all(counts[case][target] == len(kernels[case]) > 0 for target in TARGETS)
    for kernel in kernels[case]:
        sass.assert_stays_in_registers(kernel)


@pytest.mark.parametrize("case", NOISE_CASES)
def test_packs_move_whole_and_stay_in_their_thread(compiled, case):
    for kernel in compiled[1][case]:
        sass.assert_moves_16_bytes(kernel)
        assert kernel.count(r"\b(LDS|STS)") == 0


def test_one_kernel_serves_every_key_rate_and_size(compiled):
    assert compiled[0]["dropout"] == compiled[0]["fold_in"] == dict.fromkeys(TARGETS, 1)


def test_instructions_an_element(compiled):
    (kernel,) = compiled[1]["dropout"]
    assert kernel.shortest_run(r"STG\.E\.128", 4) / 32 <= 17


def test_dropconnect_draws_each_mask_in_one_thread(compiled):
    """A thread has four masks of about 18 multiplications each. A layout that splits blocks would double them."""
    kernels = compiled[1]["dropconnect"]
    assert len(kernels) == 3
    assert all(kernel.count(r"IMAD\.WIDE\.U32") < 2 * 4 * 18 for kernel in kernels)


def test_add_norm_moves_whole_packs_and_runs_philox_once_for_each(compiled):
    """A thread has two packs, and Philox takes about 18 multiplications. A kernel each way serves all three widths."""
    names = sorted(kernel.name for kernel in compiled[1]["add_norm"])
    assert names == ["add_norm_backward_kernel", "add_norm_kernel", "add_slices_kernel"]
    kernels = compiled[1]["add_norm"] + compiled[1]["add_norm_widest"]
    for kernel in (kernel for kernel in kernels if kernel.name.startswith("add_norm")):
        assert kernel.count(r"STG") == kernel.count(r"STG\.E\.128") >= 4
        assert kernel.count(r"LDG") - kernel.count(r"LDG\.E\.128") == 2  # the key's two words
        assert kernel.count(r"IMAD\.WIDE\.U32") < 3 * 18


@pytest.mark.parametrize("case", ["masked_matmul", "masked_matmul_float32"])
def test_masked_matmuls_use_tensor_cores(compiled, case):
    assert [kernel.count(r"\bHG?MMA") > 0 for kernel in compiled[1][case]] == [True] * 3


@pytest.mark.parametrize(
    ("lacking", "message"), [("compiler", "needs a C compiler"), ("headers", "Python's headers"), ("card", "is sm_61")]
)
def test_triton_says_what_a_machine_lacks(monkeypatch, tmp_path, lacking, message):
    from dropout_ext.kernels import launcher

    monkeypatch.setattr(launcher, "_INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1) if lacking == "card" else (7, 0))
    monkeypatch.setenv("CC", "no-such-compiler" if lacking == "compiler" else "gcc")
    if lacking == "headers":
        monkeypatch.setattr(sysconfig, "get_paths", lambda *_: {"include": tmp_path})  # where Triton looks
    with pytest.raises(RuntimeError, match=message):
        launcher.check_device(torch.device("cuda", 0))
