"""Swaps in the builds that test_sanitizers.py makes: the CPU kernels, and the CUDA kernels run on the host."""

import importlib.util
import os
import sys
from pathlib import Path

from dropout_ext.backends import _choice, _native

VARIABLE = "DROPOUT_EXT_TEST_MODULES"


def _load(name):
    for path in Path(os.environ[VARIABLE]).glob(f"dropout_ext/{name}.*so"):
        spec = importlib.util.spec_from_file_location(f"dropout_ext.{name}", path)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    return None


class CudaOnHost(_native.Cuda):
    """The stream argument is the first block to run; see host_launch.h."""

    first_block = 0

    def __init__(self, module):
        self.module = module

    def place(self, x):
        return 0, self.first_block


def install_if_asked():
    if VARIABLE not in os.environ:
        return
    _load("_cpu")
    if module := _load("_cuda"):
        load, on_host = _choice.load, CudaOnHost(module)
        _choice.load = lambda name, device: on_host if name == "cuda" else load(name, device)
