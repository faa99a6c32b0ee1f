"""Lets a model run at its own speed, while the dispatch mode still gets its random operators and its norms.

A dispatch mode cannot be limited to some operators. So this thread switches off the mode's dispatch keys, and switches
on a spare key that all other operators fall through. No other thread has that key.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet

from .._core import torch_private as private
from .operators import NORMS
from .thread_state import ThreadState

_OF_A_MODE = DispatchKeySet(DispatchKey.Python) | DispatchKeySet(DispatchKey.PythonTLSSnapshot)


@cache
def _spare_key() -> tuple[DispatchKeySet, torch.library.Library, torch.library.Library]:
    """The key, and the libraries that keep its kernels alive."""
    others, ours = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, private.SPARE_KEY)
    for op in private.aten_operators():
        if torch.Tag.nondeterministic_seeded in op.tags or op.overloadpacket.__name__ in NORMS:
            ours.impl(op, partial(watched, op), private.SPARE_KEY)
    return DispatchKeySet(private.parse_key(private.SPARE_KEY)), others, ours


def unwatched(state: ThreadState, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with state.with_autograd(_spare_key()[0]):
        return function(*args, **kwargs)


def watched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Inside `unwatched`, makes one call as a watched pass would."""
    keys = (private.keys_of_thread() - _spare_key()[0]) | _OF_A_MODE
    with private.force_keys(keys, private.excluded_keys()), private.below_autograd():
        return function(*args, **kwargs)
