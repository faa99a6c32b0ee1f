"""Puts another build of a native module in the place of the installed one."""

import importlib.util
import sys
from pathlib import Path

# Names the build of the CPU kernels that test_sanitizers.py has made.
VARIABLE = "DROPOUT_EXT_TEST_CPU_MODULE"


def load_module(path):
    """Call it before the library loads that module."""
    spec = importlib.util.spec_from_file_location(f"dropout_ext.{Path(path).name.partition('.')[0]}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
