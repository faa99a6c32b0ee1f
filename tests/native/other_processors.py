"""``make isa-check``: the NEON and AVX-512 kernels against the baseline build, on an x86-64 machine with neither.

It needs GCC 12 or later, and Debian's g++-aarch64-linux-gnu and qemu-user.
"""

import io
import subprocess
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
BUILDS = {
    "baseline": (["g++", "-O3"], []),
    "neon": (["aarch64-linux-gnu-g++", "-O3", "-DDX_NEON"], ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
    # The optimiser takes minutes over vectors that are wider than the hardware's.
    "avx512": (["g++", "-O0", "-DDX_AVX512", f"-I{HERE / 'avx512'}", "-Wno-psabi"], []),
}


def results(name, folder):
    compiler, emulator = BUILDS[name]
    flags = ["-std=c++17", "-fopenmp", "-fno-math-errno", f"-DDX_ISA={name}", f"-I{HERE.parents[1] / 'csrc'}"]
    subprocess.run([*compiler, *flags, HERE / "print_results.cpp", "-o", folder / name], check=True)
    output = io.BytesIO(subprocess.check_output([*emulator, folder / name]))
    while header := output.readline():
        kind, dtype, size = header.decode().split()
        yield kind, torch.frombuffer(bytearray(output.read(int(size))), dtype=getattr(torch, dtype))


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return list(results("baseline", tmp_path_factory.mktemp("baseline")))


@pytest.mark.parametrize("name", ["neon", "avx512"])
def test_it_matches_the_baseline(name, baseline, tmp_path):
    assert len(baseline) == 3 * 4 + 4 * (9 + 8 + 5 + 4) + 4 * 2 * 4
    for (kind, actual), (_, wanted) in zip(results(name, tmp_path), baseline, strict=True):
        assert wanted.any()
        tolerance = 0 if kind == "exact" else max(torch.finfo(wanted.dtype).eps, 1e-5)
        torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=min(tolerance, 1e-5))
