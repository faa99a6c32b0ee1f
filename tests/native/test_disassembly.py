"""The CUDA module, as far as it can be judged without a GPU."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from . import sass

_cuda = pytest.importorskip("dropout_ext._cuda", reason="built without nvcc", exc_type=ModuleNotFoundError)


@pytest.fixture(scope="module")
def kernels():
    return sass.kernels_in(_cuda.__file__)


@pytest.mark.skipif("DROPOUT_EXT_CUDA_ARCHS" in os.environ, reason="built for chosen architectures")
def test_architectures():
    known = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
    cuobjdump = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/cuobjdump"
    listing = subprocess.check_output([cuobjdump, "--list-elf", "--list-ptx", _cuda.__file__], text=True)
    assert set(re.findall(r"(sm_\d+)\.cubin", listing)) == {"sm_75", "sm_80", "sm_90", "sm_100", "sm_120"} & set(known)
    assert "PTX file" in listing


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_a_missing_driver_is_an_exception():
    with pytest.raises(RuntimeError, match="CUDA error"):
        _cuda.check_device(0)


def test_nothing_spills(kernels):
    assert kernels
    for kernel in kernels:
        sass.assert_stays_in_registers(kernel)


def test_noise_kernels_move_16_bytes_at_a_time(kernels):
    noise = [kernel for kernel in kernels if "NoiseKernel" in kernel.name]
    assert len(noise) == 4 * (3 * 3 + 9)  # dtypes x (distributions x mask shapes + fusions)
    for kernel in noise:
        sass.assert_moves_16_bytes(kernel)


def test_instructions_an_element(kernels):
    bf16_bernoulli_full = "bfloat16LNS_12DistributionE0ELNS0_9MaskShapeE0ENS0_10AffineStep"
    (kernel,) = [kernel for kernel in kernels if bf16_bernoulli_full in kernel.name]
    assert kernel.shortest_run(r"STG\.E\.128", 4) / 32 <= 14


def test_dropconnect_kernels_load_16_bytes_at_a_time(kernels):
    dropconnect = [kernel for kernel in kernels if "DropConnect" in kernel.name]
    assert len(dropconnect) == 4 * 2  # dtypes x (forward, gradient)
    assert all(kernel.count(r"LDG\.E\.128") for kernel in dropconnect)
