"""Puts our kernels in the place of PyTorch's dropout and attention operators, and takes them out when that is safe.

An operator's kernel also gets the calls inside RNNs. While it is in place, each call costs some microseconds more.
"""

import itertools
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._compile import private as compiler
from .._core import torch_private
from . import history, kernels

# This many calls through our kernels take about as long as removing and installing them does.
_IDLE_CALLS_BEFORE_REMOVAL = 100

lock = threading.RLock()
_library: torch.library.Library | None = None
_installed: list[Any] = []  # keeps each kernel alive after its removal, since that happens inside a call of it
_idle_calls = itertools.count(1)
_is_first_time = True


def _check_possible() -> None:
    """Raises `ChangedPyTorch` now, before any kernel of PyTorch's has been replaced."""
    checks = torch_private.inside_backward, torch_private.may_be_checkpointed, compiler.running_compilation
    for needed in (*checks, torch_private.running_node_number, torch_private.next_node_number):
        torch_private.unobserved(needed)


def _register() -> torch.library.Library:
    library, ours = torch.library.Library("aten", "IMPL"), kernels.dispatcher_kernels(_on_idle_call)
    for name, kernel in ours.items():
        # Not an autograd key, which inference mode would skip.
        library.impl(name, kernel, "CompositeImplicitAutograd", with_keyset=True, allow_override=True)
    _installed[:] = [*_installed[-len(ours) :], *(torch.library.get_kernel(f"aten::{name}", "CPU") for name in ours)]
    return library


def install() -> None:
    """Call it under the lock."""
    global _library, _is_first_time, _idle_calls
    _idle_calls = itertools.count(1)
    if _library is not None:
        return
    # A graph that Dynamo has traced without our kernels must not reach the caches with them.
    with compiler.no_compilation_meanwhile():
        if _is_first_time:
            _check_possible()
            with warnings.catch_warnings():  # PyTorch warns once in a process
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                _library = _register()
            compiler.wrap_compiler_kernels(torch.ops.aten.dropout.default, kernels.compiler_kernel)
            _is_first_time = False
        else:
            _library = _register()
        if compiler.has_compiled_code():  # which has no guard on the patch
            compiler.discard_compiled_code()


def _on_idle_call() -> None:
    """Removal would crash another thread that is being dispatched, and compiled code and replays need our kernels."""
    global _library
    if next(_idle_calls) % _IDLE_CALLS_BEFORE_REMOVAL or history.may_be_replayed():
        return
    if len(sys._current_frames()) == 1 and not (compiler.has_compiled_code() or compiler.running_compilation()):
        _library = None  # a library's kernels go with its last reference
        history.forget_all()


@contextmanager
def removed() -> Iterator[None]:
    """For benchmarks, which have to time PyTorch's kernels with nothing of ours in front. No other thread may run."""
    global _library
    was_installed, _library = _library is not None, None
    try:
        yield
    finally:
        if was_installed and _library is None:
            _library = _register()
