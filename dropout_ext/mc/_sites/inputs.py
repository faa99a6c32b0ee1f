"""Copies a model's inputs, so that each pass sees them as they were given."""

import copy
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# These are settings, code or resources rather than data, and a model that is given one expects that very object.
_SHARED = (
    type(None),
    int,
    float,
    str,
    bytes,
    type,
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    types.ModuleType,
    nn.Module,
)


def copy_of_tensor(x: Tensor) -> Tensor:
    """It costs the size of ``x``, not of its storage. An expanded dimension stays expanded."""
    if x.layout == torch.strided and not x.is_nested and 0 in x.stride() and x.numel():
        return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())].clone().expand_as(x)
    return x.clone()


def map_inputs(value: Any, on_tensor: Callable[[Tensor], Any], done: dict[int, Any] | None = None) -> Any:
    """A copy of any nest of containers and objects, with ``on_tensor`` applied once to each tensor in it.

    ``copy.deepcopy`` would copy whole storages, and fail on an object that holds a lock or a file.
    """
    if isinstance(value, _SHARED):
        return value
    done = {} if done is None else done
    if id(value) in done:
        return done[id(value)]
    if isinstance(value, Tensor):
        result = done[id(value)] = on_tensor(value)
        return result
    if isinstance(value, tuple):
        items = [map_inputs(item, on_tensor, done) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return tuple.__new__(type(value), items) if hasattr(value, "_fields") else type(value)(items)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, (numpy.random.Generator, numpy.random.RandomState)):
        return value  # a copy would draw the same numbers in each pass
    if isinstance(value, (torch.Generator, sys.modules["random"].Random)):
        return value
    try:
        result = done[id(value)] = copy.copy(value)
    except (TypeError, RuntimeError):  # a lock, a file or a process group
        return value
    if result is value:
        return value
    if isinstance(value, dict):
        for name, item in value.items():
            dict.__setitem__(result, name, map_inputs(item, on_tensor, done))
    elif isinstance(value, (list, deque)):
        for index, item in enumerate(value):
            result[index] = map_inputs(item, on_tensor, done)
    if hasattr(value, "__dict__"):
        vars(result).update({name: map_inputs(item, on_tensor, done) for name, item in vars(value).items()})
    for slot in (
        x for base in type(value).__mro__ for x in vars(base).values() if type(x) is types.MemberDescriptorType
    ):
        if "__slots__" in vars(slot.__objclass__) and hasattr(value, slot.__name__):
            slot.__set__(result, map_inputs(slot.__get__(value), on_tensor, done))
    return result


def tensors_among(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_inputs(value, lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
    return found
