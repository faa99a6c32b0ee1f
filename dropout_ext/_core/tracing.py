"""Whether a call is being compiled or exported, in a form that Dynamo can trace."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

OPAQUE_FUNCTIONS: list[Callable[..., Any]] = []


def opaque_to_dynamo[Function: Callable[..., Any]](function: Function) -> Function:
    """Makes Dynamo put calls of the function in its graph without looking inside. Call `prepare_dynamo` before each."""
    OPAQUE_FUNCTIONS.append(function)
    return function


def is_recorded_for_export() -> bool:
    # Dynamo runs this function instead of tracing it. In torch 2.11 it would trace `is_exporting` as always true.
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def prepare_dynamo() -> None:
    if is_dynamo_compiling():
        from .._compile import dynamo  # noqa: F401 (Dynamo runs the import as it traces)


def is_exported() -> bool:
    """Whether the call is being recorded for a program that should run where this library is not installed."""
    prepare_dynamo()
    return is_recorded_for_export()


def is_compiled() -> bool:
    """Whether ``torch.compile`` is tracing the call."""
    return is_dynamo_compiling() and not is_exported()
