"""Puts our kernels in the place of PyTorch's dropout and attention operators, and takes them out when that is safe.

An operator's kernel also gets the calls inside RNNs. While it is in place, each call costs some microseconds more.
"""

import itertools
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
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
_compiled_without_us = False  # whether there may be compiled code that has no guard on the patch


@cache
def _check_possible() -> None:
    """Raises `ChangedPyTorch` now, before any kernel of PyTorch's has been replaced."""
    checks = torch_private.inside_backward, torch_private.may_be_checkpointed, compiler.running_compilation
    for needed in (*checks, torch_private.running_node_number, torch_private.next_node_number):
        torch_private.unobserved(needed)


def _put_in() -> None:
    global _library
    _check_possible()
    library, ours = torch.library.Library("aten", "IMPL"), kernels.dispatcher_kernels(_on_idle_call)
    # PyTorch warns of an override once in a process.
    with nullcontext() if _installed else warnings.catch_warnings(action="ignore"):
        for name, kernel in ours.items():
            # Not an autograd key, which inference mode would skip.
            library.impl(name, kernel, "CompositeImplicitAutograd", with_keyset=True, allow_override=True)
    if len(sys._current_frames()) == 1:  # then only this thread can be inside a kernel, and only one of the latest
        del _installed[: -len(ours)]
    _installed.extend(torch.library.get_kernel(f"aten::{name}", "CPU") for name in ours)
    compiler.replace_compiler_kernels(torch.ops.aten.dropout.default, kernels.CompilerKernel)
    _library = library


def _take_out() -> None:
    global _library
    _library = None  # a library's kernels go with its last reference
    compiler.replace_compiler_kernels(
        torch.ops.aten.dropout.default, lambda kernel: getattr(kernel, "original", kernel)
    )


def install() -> None:
    """Call it under the lock."""
    global _idle_calls, _compiled_without_us
    _idle_calls = itertools.count(1)
    if _library is not None and not _compiled_without_us:
        return
    # A graph that Dynamo has traced without our kernels must not reach the caches with them.
    with compiler.no_compilation_meanwhile():
        if _library is None:
            _put_in()
        if compiler.has_compiled_code():
            compiler.discard_compiled_code()
        _compiled_without_us = False


def _on_idle_call() -> None:
    """Removal could crash another thread that is being dispatched, and compiled code and replays need our kernels."""
    if next(_idle_calls) % _IDLE_CALLS_BEFORE_REMOVAL or history.may_be_replayed():
        return
    if len(sys._current_frames()) == 1 and not (compiler.has_compiled_code() or compiler.running_compilation()):
        _take_out()
        history.forget_all()


# The next two are for timing. They leave the kernels as they found them, and discard no compiled code. No other thread
# may run dropout meanwhile.


@contextmanager
def removed() -> Iterator[None]:
    """PyTorch's kernels, with nothing of ours in front."""
    global _compiled_without_us
    if _library is None:
        yield
        return
    compilations = compiler.count_compilations()
    _take_out()
    try:
        yield
    finally:
        _compiled_without_us |= compiler.count_compilations() != compilations
        if _library is None:
            _put_in()


@contextmanager
def patched() -> Iterator[None]:
    """A patch that does not reach code that was compiled without our kernels."""
    with ExitStack() as stack:
        if _library is None:
            _put_in()
            stack.callback(_take_out)
        history.begin(stack, True)
        stack.callback(history.end, stack)
        yield
