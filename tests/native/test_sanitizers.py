"""Runs the kernel tests again under AddressSanitizer and UBSan: the CPU kernels, and the CUDA kernels on the host."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest

from .sanitized import VARIABLE

ROOT = Path(__file__).parents[2]
# Kept between runs, so that ninja rebuilds only what changed.
FOLDER = ROOT / "build/sanitized"
FLAGS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FLAGS += ["--param=asan-instrumentation-with-call-threshold=0"]  # the same checks, compiled in half the time
TESTS = [
    "tests/test_stream.py",
    "tests/test_kernels.py",
    "tests/test_fused.py",
    "tests/test_add_norm.py",
    "tests/mc/test_statistics.py",
    "tests/test_attention.py",
    "tests/native/test_far_blocks.py",
    "tests/dropconnect/test_kernels.py",
    "tests/dropconnect/test_far_rows.py",
]


def run_tests(modules, backend):
    # libstdc++ too, or ASan cannot find __cxa_throw in a program that starts without C++.
    runtimes = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    environment = os.environ | {
        VARIABLE: str(modules),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", "-k", backend, *TESTS]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[:4000]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 100


def test_cpu_kernels():
    build = ["build_ext", "--build-lib", FOLDER / "cpu", "--build-temp", FOLDER / "objects"]
    environment = os.environ | {"CXX": "g++", "CXXFLAGS": " ".join(FLAGS), "NVCC": ""}
    subprocess.run([sys.executable, "setup.py", "-q", *build], cwd=ROOT, env=environment, check=True)
    run_tests(FOLDER / "cpu", "cpu-")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="the kernels need the headers that come with nvcc")
def test_cuda_kernels_on_the_host():
    settings = subprocess.getoutput("nvcc --dryrun -c any.cu")
    toolkit = re.search(r'INCLUDES="-I([^"]+)"', settings)[1]
    includes = [f"-isystem{path}" for path in (toolkit, pybind11.get_include(), sysconfig.get_path("include"))]
    launch = f'-DDX_HOST_LAUNCH="{Path(__file__).parent}/host_launch.h"'
    compiler = ["g++", "-std=c++17", "-fPIC", "-fno-strict-aliasing", *includes, launch]
    (FOLDER / "cuda/dropout_ext").mkdir(parents=True, exist_ok=True)
    binding, module = FOLDER / "cuda/binding.o", FOLDER / "cuda/dropout_ext/_cuda.so"
    subprocess.run([*compiler, "-c", ROOT / "csrc/cuda/module.cpp", "-o", binding], check=True)
    sources = ROOT.glob("csrc/cuda/*.cu")
    subprocess.run([*compiler, *FLAGS, "-shared", binding, "-xc++", *sources, "-o", module], check=True)
    run_tests(FOLDER / "cuda", "cuda")
