"""Loads the backends, and finds the kernel for an operator on a device.

A backend is a module whose functions are kernels: ``_cpu``, ``_cuda`` or ``kernels`` (Triton). It need not have all
of them. The ``reference`` backend has none, and where there is no kernel an operator computes with plain PyTorch.
"""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from .._core.entry import forget_plans

NAMES = ("cpu", "cuda", "triton", "reference")

_PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
_INSTRUCTION_SETS = ("baseline", "neon", "avx2", "avx512")
_FORKED_WITHOUT_EXEC = 0x40  # a flag of a Linux process

# The open `use_backend` blocks. They hold for the whole process, because backward has threads of its own.
forced: dict[object, str] = {}


class Kernel(NamedTuple):
    backend: str
    run: Callable[..., None]


@cache
def cpu_module() -> ModuleType:
    """It raises ImportError on a PyTorch whose tensors it cannot read."""
    module = importlib.import_module("dropout_ext._cpu")
    if cap := os.environ.get("DROPOUT_EXT_ISA"):
        if cap not in _INSTRUCTION_SETS:
            raise ValueError(f"DROPOUT_EXT_ISA has to be one of {_INSTRUCTION_SETS}, but is {cap!r}")
        allowed = _INSTRUCTION_SETS[: _INSTRUCTION_SETS.index(cap) + 1]
        module.select_instruction_set([name for name in module.supported_instruction_sets() if name in allowed][-1])
    os.register_at_fork(after_in_child=module.note_fork)
    if int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
        module.note_fork()
    return module


def _cuda_module(device: torch.device) -> ModuleType:
    if torch.version.hip:
        raise RuntimeError("this is a ROCm build of PyTorch")
    try:
        module = importlib.import_module("dropout_ext._cuda")
    except ModuleNotFoundError:
        raise RuntimeError("it was not built, since nvcc was not found at install time") from None
    module.check_device(device.index)
    return module


@cache
def load(name: str, device: torch.device) -> ModuleType | None:
    """The backend's module, or an ImportError or RuntimeError that says why it cannot serve this device."""
    if name == "reference":
        return None
    if name == "triton":
        from .. import kernels  # imports Triton, which is slow to load and may be absent

        kernels.check_device(device)
        return kernels
    if name != device.type:
        raise RuntimeError(f"it takes {name} tensors, not {device.type} ones")
    return cpu_module() if name == "cpu" else _cuda_module(device)


def why_unavailable(name: str, device: torch.device) -> str | None:
    try:
        load(name, device)
    except ModuleNotFoundError as error:
        if name == "cpu":  # a broken install must not pass as a slow one
            raise
        return str(error)
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None


def _usable(device: torch.device) -> Iterator[str]:
    return (name for name in _PREFERRED.get(device.type, ()) if why_unavailable(name, device) is None)


def default_name(device: torch.device) -> str:
    """The backend that is asked first for this device."""
    return next(_usable(device), "reference")


@cache
def _find(operator: str, device: torch.device, only: str | None) -> Kernel | None:
    if only and (reason := why_unavailable(only, device)):
        raise RuntimeError(f"the {only} backend cannot run on {device}: {reason}")
    for name in [only] if only else _usable(device):
        if run := getattr(load(name, device), operator, None):
            return Kernel(name, run)
    return None


def _forced_name() -> str | None:
    return next(reversed(forced.copy().values()), None) if forced else None


def kernel_for(operator: str, device: torch.device) -> Kernel | None:
    """The first kernel of this name among the device's backends, or in the forced one."""
    return _find(operator, device, _forced_name())


def kernel_for_keys(operator: str, device: torch.device) -> Kernel | None:
    """`kernel_for`, but not an error where the forced backend cannot run: a key serves tensors on any device."""
    only = _forced_name()
    return _find(operator, device, None if only and why_unavailable(only, device) else only)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Makes every thread use one backend within the block. A tensor that it cannot take is then an error.

    Args:
        name: ``"cpu"``, ``"cuda"``, ``"triton"``, or ``"reference"`` for plain PyTorch.

    Example:
        >>> with dx.use_backend("reference"):
        ...     y = DF.dropout(torch.ones(8))
    """
    if name not in NAMES:
        raise ValueError(f"backend has to be one of {NAMES}, but got {name!r}")
    token = object()
    forced[token] = name
    try:
        forget_plans()  # each holds the kernel of the backend that served it
        yield
    finally:
        del forced[token]
        forget_plans()
