"""Whether a call is plain: on ordinary CPU or CUDA tensors, with no compiler, tracer, transform or mode active.

Whole sets of dispatch keys are compared, so any kind of tensor or mode that we do not know is not plain.
"""

from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .torch_private import ChangedPyTorch, inside_forward_ad, keys_of, keys_of_thread

_TYPES = Tensor, torch.nn.Parameter


def _bits(*names: str) -> int:
    return reduce(or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, name)).raw_repr() for name in names))


try:
    # An inference tensor has no autograd keys, and inference mode drops one key from the thread's.
    _TENSOR_KEYS = {
        _bits(device, f"Autocast{device}", *autograd)
        for device in ("CPU", "CUDA")
        for autograd in ((), (f"Autograd{device}", "ADInplaceOrView"))
    }
    _THREAD_KEYS = {_bits("BackendSelect", "ADInplaceOrView"), _bits("BackendSelect")}
    keys_of_thread().raw_repr(), keys_of(torch.empty(0)).raw_repr()
    _why_off = None
except (AttributeError, TypeError, ChangedPyTorch) as error:
    _why_off = f"PyTorch's dispatch keys cannot be read ({error})"


def is_plain(*arguments: Any) -> bool:
    """Of the arguments, only the tensors count."""
    if is_dynamo_compiling() or _why_off:
        return False
    for x in arguments:
        if isinstance(x, Tensor) and (type(x) not in _TYPES or keys_of(x).raw_repr() not in _TENSOR_KEYS):
            return False
    return keys_of_thread().raw_repr() in _THREAD_KEYS and not inside_forward_ad()


def why_direct_route_is_off() -> str | None:
    """None if an ordinary call reaches its kernel directly."""
    if _why_off or is_plain(torch.empty(0, device="cpu")):
        return _why_off
    return "an ordinary tensor has dispatch keys that this release of dropout_ext does not know"
