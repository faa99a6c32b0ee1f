"""Hands Inductor our lowerings when it first meets one of our operators, however the operator got into its graph."""

import hashlib
import logging
from functools import cache
from pathlib import Path

from .._core import torch_private
from .._core.primitive import ON_FAKE
from .._core.tracing import OPAQUE_FUNCTIONS
from . import private

# What a release of PyTorch raises if it has renamed something that we use, or changed its arguments.
CHANGES = (torch_private.ChangedPyTorch, AttributeError, KeyError, NotImplementedError, TypeError)


def report_change(error: Exception) -> None:
    logging.getLogger("dropout_ext").warning("Inductor has changed, so compiled dropout is not fused: %r", error)


@cache
def source_version() -> str:
    """A hash of our Python, which decides what the compiler generates. Its caches see only the graph."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@cache
def _register() -> None:
    try:
        from .lowering import register

        register()
    except CHANGES as error:
        report_change(error)


def _prepare_inductor() -> None:
    try:
        private.make_cacheable([*OPAQUE_FUNCTIONS, private.depends_on], source_version())
    except CHANGES as error:  # then no inlined code may reach the caches
        report_change(error)
        ON_FAKE.remove(_prepare_inductor)
        return
    if private.inductor_is_loaded():
        _register()


ON_FAKE.extend([private.keep_forward_ad_visible, _prepare_inductor])
