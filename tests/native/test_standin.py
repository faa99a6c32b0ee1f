"""Runs the tests that are marked `gpu` on the stand-in CUDA runtime, which needs a process of its own."""

import re
import subprocess
import sys

import pytest

from .standin import launch

needs_standin = pytest.mark.skipif(bool(launch.why_unavailable()), reason=launch.why_unavailable() or "")
pytestmark = [needs_standin, pytest.mark.slow]


def output_of(environment, *arguments):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=launch.ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[:4000]
    return result.stdout


def passed_tests(environment, *arguments):
    options = "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"
    return int(re.search(r"(\d+) passed", output_of(environment, "-m", "pytest", *options, *arguments))[1])


def test_the_cuda_backend():
    assert passed_tests(launch.environment(), "-m", "gpu and not download", "-k", "not triton") > 1400


def test_the_triton_backend():
    """Its kernels' edge cases run in the interpreter. These tests add the real launch, of each kernel."""
    files = "tests/composition/test_gpu.py", "tests/native/test_triton_launches.py"
    assert passed_tests(launch.environment(), "-k", "triton", *files) > 50
