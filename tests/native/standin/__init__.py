"""A stand-in CUDA runtime, which makes PyTorch, Triton and this library believe in two H100s.

``python -m tests.native.standin ARGUMENTS`` runs Python under it. docs/gpu.md says what it can and cannot show. This
file holds what a test may ask of it.
"""

import ctypes
import os
import sys
import traceback
from contextlib import contextmanager
from typing import NamedTuple

IS_ACTIVE = "STANDIN_BUILD" in os.environ
runtime = ctypes.CDLL("libcuda.so.1") if IS_ACTIVE else None

_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_LaunchHook = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_size_t)
_captured = []  # a graph may be replayed at any time


class Launch(NamedTuple):
    name: str
    device: int
    stream: int


def variable(name):
    """One of the integers in machine.h, such as the count of `launches`, `copies` or `waits`."""
    return ctypes.c_long.in_dll(runtime, f"standin_{name}")


def set_hook(name, hook):
    ctypes.c_void_p.in_dll(runtime, f"standin_{name}").value = hook and ctypes.cast(hook, ctypes.c_void_p).value


@contextmanager
def launches():
    """Gives a list that fills with every launch in the block."""
    found = []
    hook = _LaunchHook(lambda name, *place: found.append(Launch(name.decode(), *place)))
    set_hook("on_launch", hook)
    try:
        yield found
    finally:
        set_hook("on_launch", None)


def exits_on_error(callback):
    """ctypes would swallow the callback's exception."""

    def call(*arguments):
        try:
            callback(*arguments)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(70)

    return call


def is_capturing(stream):
    status = ctypes.c_int()
    runtime.cudaStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
    return bool(status.value)


def enqueue(stream, work):
    """Runs `work` now, or at each replay if the stream is being captured."""
    if is_capturing(stream):
        _captured.append(_HostFunction(exits_on_error(lambda _: work())))
        runtime.cudaLaunchHostFunc(ctypes.c_void_p(stream), _captured[-1], None)
    else:
        work()
