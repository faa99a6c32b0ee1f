"""Swaps in the builds that test_sanitizers.py makes: the CPU kernels, and the CUDA kernels run on the host."""

import importlib.util
import os
import sys
from pathlib import Path

from dropout_ext import backends

VARIABLE = "DROPOUT_EXT_TEST_MODULES"


def _load(name):
    for path in Path(os.environ[VARIABLE]).glob(f"dropout_ext/{name}.*so"):
        spec = importlib.util.spec_from_file_location(f"dropout_ext.{name}", path)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    return None


def install_if_asked():
    if VARIABLE not in os.environ:
        return
    _load("_cpu")
    if on_host := _load("_cuda"):
        load = backends.load
        backends.load = lambda name, device: on_host if name == "cuda" else load(name, device)
