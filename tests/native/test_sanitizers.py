"""Runs the kernel tests again under AddressSanitizer and UBSan: the CPU's, and CUDA's on the stand-in."""

import os
import subprocess
import sys
import sysconfig

import pytest

from .sanitized import VARIABLE
from .standin import launch
from .standin.launch import ROOT
from .test_standin import needs_standin, passed_tests

pytestmark = pytest.mark.slow

# Kept between runs, so that ninja rebuilds only what changed.
FOLDER = ROOT / "build/sanitized"
FLAGS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FLAGS += ["--param=asan-instrumentation-with-call-threshold=0"]  # the same checks, compiled in half the time
TESTS = [
    "tests/core/test_stream.py",
    "tests/ops/test_noise.py",
    "tests/functional/test_fused.py",
    "tests/functional/test_add_norm.py",
    "tests/mc/test_statistics.py",
    "tests/functional/test_attention.py",
    "tests/native/test_far_blocks.py",
    "tests/ops/dropconnect/test_kernels.py",
    "tests/ops/dropconnect/test_far_rows.py",
]


def run_tests(environment, selection):
    # libstdc++ too, or ASan cannot find __cxa_throw in a program that starts without C++.
    runtimes = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    environment = environment | {
        "LD_PRELOAD": " ".join([*runtimes, environment.get("LD_PRELOAD", "")]),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    assert passed_tests(environment, "-s", "-k", selection, *TESTS) > 100


def test_cpu_kernels():
    build = ["build_ext", "--build-lib", FOLDER / "cpu", "--build-temp", FOLDER / "objects"]
    environment = os.environ | {"CXX": "g++", "CXXFLAGS": " ".join(FLAGS), "NVCC": ""}
    subprocess.run([sys.executable, "setup.py", "-q", *build], cwd=ROOT, env=environment, check=True)
    module = FOLDER / f"cpu/dropout_ext/_cpu{sysconfig.get_config_var('EXT_SUFFIX')}"
    run_tests(os.environ | {VARIABLE: str(module), "CUDA_VISIBLE_DEVICES": ""}, "cpu-")


@needs_standin
def test_cuda_kernels_on_the_standin():
    # Without the caching allocator each tensor is an allocation of its own, so overruns are seen.
    run_tests(launch.environment(sanitize=FLAGS) | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, "cuda")
