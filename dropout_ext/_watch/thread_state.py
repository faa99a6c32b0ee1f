"""Puts one thread into the state in which a pass runs, and takes it out again from any point."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache, partial, reduce
from operator import or_
from types import FrameType
from typing import Any

import torch

from .._core import torch_private as private
from .generators import ENTROPY, SEEDING

_TOOL = "dropout_ext"
# Under a dispatch mode, Dynamo runs a compiled function eagerly. Before torch 2.14 it would do so ever after.
_SKIPS_FOR_GOOD = torch.__version__ < "2.14"


@cache
def _mode_class() -> type:
    def __torch_dispatch__(self: Any, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self.handler(op, args, kwargs or {})

    private.require(*private.NEEDED_TO_END_A_PASS)
    private.skip_in_dynamo(__torch_dispatch__.__code__)
    members = {"__torch_dispatch__": __torch_dispatch__, "supports_higher_order_operators": True}
    return type("Watcher", (private.TorchDispatchMode,), members | private.MODE_NEEDS_NO_DYNAMO)


def mode_for(handler: Callable[[Any, tuple, dict], Any]) -> Any:
    mode = _mode_class()()
    mode.handler = handler
    return mode


# Python looks for Ctrl-C only as a call ends or a Python function starts. So in these two, it cannot come before the
# builtin that opens `try`, or the one in `finally`. A mode's own `with` block would set flags that all threads share.


def with_mode(mode: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        private.push_mode(mode)
        return function(*args, **kwargs)
    finally:
        private.pop_mode(None)


def without_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode = private.mode_at(private.count_dispatch_modes() - 1)
    try:
        private.pop_mode(None)
        return function(*args, **kwargs)
    finally:
        private.push_mode(mode)


def autocast_dtypes() -> dict[str, torch.dtype]:
    """For a mode's handler, in which autocast always looks off: the dtype for each device type that has it on."""
    with private.state_outside_mode():
        devices = [name for name in ("cpu", "cuda") if torch.is_autocast_enabled(name)]
    return {name: torch.get_autocast_dtype(name) for name in devices}


class ThreadState:
    """This thread's state before a pass. `restore` may be called at any point, and again."""

    def __init__(self, on_seeding: Callable[[FrameType], None]) -> None:
        """``on_seeding`` gets the frame of each call that this thread makes of a function in `SEEDING` or `ENTROPY`."""
        self.thread, self.on_seeding = threading.get_ident(), on_seeding
        self._keys, self._modes = (private.keys_of_thread(), private.excluded_keys()), private.count_dispatch_modes()
        self._grad, self._caches_casts = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
        self._is_in_compiled_call = True

    def watch(self, mode: Any, function: Callable[[], Any]) -> Any:
        """Runs the function below autograd, where dropout, attention and RNNs reach a mode whole, and uncompiled."""
        torch.set_grad_enabled(False)
        torch.set_autocast_cache_enabled(False)  # autocast turns autograd on for the casts that it keeps
        private.tell_guards_of_mode(True)
        # A function with fullgraph=True raises if nothing was compiled, unless it is nested in another.
        self._is_in_compiled_call = private.set_compiled_frame_count(1) >= 0
        _running.add(self)
        with private.below_autograd(), private.exclude_keys(torch.DispatchKeySet(torch.DispatchKey.ADInplaceOrView)):
            return with_mode(mode, function)

    def with_autograd(self, *more: torch.DispatchKeySet) -> AbstractContextManager:
        """A context with the dispatch keys from before the pass, so that autograd records and the mode sees nothing."""
        return private.force_keys(reduce(or_, more, self._keys[0]), self._keys[1])

    def restore(self) -> None:
        while private.count_dispatch_modes() > self._modes:
            private.pop_mode(None)
        private.tell_guards_of_mode(self._modes > 0)
        if not self._is_in_compiled_call:
            private.set_compiled_frame_count(-1)
        torch.set_autocast_cache_enabled(self._caches_casts)
        torch.set_grad_enabled(self._grad)
        _running.remove(self)


class _RunningPasses:
    """Holds what has no setting for one thread alone, for as long as any pass runs."""

    def __init__(self) -> None:
        self._lock, self._states = threading.RLock(), list[ThreadState]()
        self._tool: int | None = None
        self._resume_compiling: Callable[[], object] | None = None
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._lock, self._states = threading.RLock(), [x for x in self._states if x.thread == threading.get_ident()]
        self.remove(None)

    def _on_start(self, *_: Any) -> None:
        if own := [state for state in self._states.copy() if state.thread == threading.get_ident()]:
            own[-1].on_seeding(sys._getframe(1))

    def _monitor(self, tool: int, events: int) -> None:
        sys.monitoring.register_callback(tool, sys.monitoring.events.PY_START, self._on_start if events else None)
        for code in (*SEEDING, *ENTROPY):
            sys.monitoring.set_local_events(tool, code, events)

    def add(self, state: ThreadState) -> None:
        with self._lock:
            self._states.append(state)
            if self._tool is None:
                self._tool = next((tool for tool in (4, 3, 5, 2, 1, 0) if sys.monitoring.get_tool(tool) is None), None)
                if self._tool is None:
                    raise RuntimeError("watching a model needs a tool id of sys.monitoring, but all six are in use")
                sys.monitoring.use_tool_id(self._tool, _TOOL)
                self._monitor(self._tool, sys.monitoring.events.PY_START)
            if _SKIPS_FOR_GOOD and self._resume_compiling is None and (stance := private.stance()):
                self._resume_compiling = partial(private.set_stance, stance)
                torch.compiler.set_stance("force_eager")

    def remove(self, state: ThreadState | None) -> None:
        with suppress(RuntimeError):  # Ctrl-C at the start of a `with` block leaves its lock held
            self._lock.release()
        with self._lock:
            self._states = [other for other in self._states if other is not state]
            if self._states:
                return
            if self._tool is not None and sys.monitoring.get_tool(self._tool) == _TOOL:
                self._monitor(self._tool, 0)
                sys.monitoring.free_tool_id(self._tool)
            if self._resume_compiling:
                self._resume_compiling()
            self._tool = self._resume_compiling = None


_running = _RunningPasses()
