"""Copies a nest of containers, objects and modules, and leaves it to the caller what becomes of each tensor.

``copy.deepcopy`` would copy every storage, fail on a lock or a file, and leave closures pointing at the originals.
"""

import copy
import dis
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from operator import is_, setitem
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .._core.entry import check_storage
from .._core.torch_private import FORWARD_HOOKS
from .generators import is_python_generator
from .operators import storage_of

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_PLAIN_CONTAINERS = frozenset({dict, OrderedDict, list, set})
# Objects of classes from here are resources or constants. A model that holds one expects that very object.
_SHARED = (
    *("asyncio", "concurrent", "enum", "logging", "multiprocessing", "queue", "subprocess", "threading", "weakref"),
    *("torch.distributed.", "torch.utils.data."),
)
_by_class: Any = lru_cache(maxsize=1024)


@_by_class
def _kind_of(cls: Any) -> str:
    kinds: dict[str, Any] = {
        "leaf": (Tensor, torch.Generator),
        "script": torch.jit.ScriptModule,
        "module": nn.Module,
        "tuple": tuple,
        "container": (dict, list, deque, set, bytearray, SimpleNamespace),
    }
    if kind := next((kind for kind, bases in kinds.items() if issubclass(cls, bases)), None):
        return kind
    if (cls.__module__, cls.__name__) == ("numpy", "ndarray"):
        return "container"
    if is_python_generator(cls):
        return "generator"
    homes = [f"{base.__module__}." for base in cls.__mro__]
    is_shared = any(home.startswith(name.rstrip(".") + ".") for home in homes for name in _SHARED)
    # A copy would release again whatever `__del__` releases.
    return "shared" if is_shared or cls is object or hasattr(cls, "__del__") or issubclass(cls, partial) else "object"


@_by_class
def _slots_of(cls: type) -> list[str]:
    members = (x for base in cls.__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    return [x.__name__ for x in members if type(x) is MemberDescriptorType]


@_by_class
def _without_finalizer(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__del__": lambda _: None}) if hasattr(cls, "__del__") else cls


@lru_cache(maxsize=4096)
def _globals_read_by(code: CodeType) -> set[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return names.union(*(_globals_read_by(x) for x in code.co_consts if type(x) is CodeType))


class Copier:
    """`add` copies all that attributes and containers lead to. `link` then makes the copies point at each other.

    Functions and hooks are not followed, so what only they hold stays shared, such as a list that a hook fills. Where
    they hold something that was copied, `counterpart` gives a function that holds the copy.
    """

    def __init__(self, copies_modules: bool) -> None:
        self.copies: dict[int, Any] = {}  # by the id of the original
        self.python_generators: list[Any] = []  # which are shared, and so advance from pass to pass
        self._copies_modules = copies_modules
        self._originals: list[Any] = []  # keeps their ids valid
        self._links: list[tuple[Callable[[Any, Any, Any], None], Any, Any, Any]] = []  # setter, holder, key, original
        self._keyed_by_objects: list[Any] = []

    def add(self, root: Any, on_leaf: Callable[[Any], Any]) -> None:
        """``on_leaf`` gives the copy of each tensor and ``torch.Generator``, in depth-first order."""
        copies, stack = self.copies, [root]
        while stack:
            if id(value := stack.pop()) in copies:
                continue
            kind, new = _kind_of(type(value)), value
            found: list[Any] = []
            if kind == "leaf":
                new = on_leaf(value)
            elif kind == "tuple":
                found = [x for x in value if type(x) not in _ATOMS]
            elif kind == "container":
                new = value.copy() if type(value) in _PLAIN_CONTAINERS else copy.copy(value)
                self._add_items(new, found)
            elif kind == "module" and self._copies_modules:
                new = object.__new__(_without_finalizer(type(value)))
            elif kind == "script" and self._copies_modules:
                new = copy.deepcopy(value)  # its state is in C++
            elif kind == "object":
                with suppress(TypeError):  # a class that is written in C
                    new = object.__new__(type(value))
            if new is not value:
                copies[id(value)] = new
                self._originals.append(value)
                if kind != "leaf" and kind != "script" and type(value) not in _PLAIN_CONTAINERS:
                    self._add_attributes(value, new, found)
            stack += reversed(found)

    def _add_items(self, new: Any, found: list[Any]) -> None:
        if isinstance(new, (dict, set)) and not _ATOMS.issuperset(map(type, new)):
            self._keyed_by_objects.append(new)
        if isinstance(new, dict):
            self._add_entries(new, found)
        elif isinstance(new, (list, deque)) and not _ATOMS.issuperset(map(type, new)):
            self._links += [(setitem, new, index, value) for index, value in enumerate(new)]
            found += new

    def _add_entries(self, table: dict, found: list[Any]) -> None:
        copy_of, put = self.copies.setdefault, dict.__setitem__
        self._originals.append(entries := list(dict.items(table)))
        for key, value in entries:
            if (cls := type(value)) in _ATOMS:
                continue
            if cls in _PLAIN_CONTAINERS and not value:  # a module has a dozen of these
                put(table, key, copy_of(id(value), cls()))
                continue
            self._links.append((put, table, key, value))
            if type(key) is str and key in FORWARD_HOOKS:
                self._add_items(copy_of(id(value), value.copy()), [])
            else:
                found.append(value)

    def _add_attributes(self, value: Any, new: Any, found: list[Any]) -> None:
        with suppress(AttributeError):
            table = object.__getattribute__(new, "__dict__")
            table.update(object.__getattribute__(value, "__dict__"))
            self._add_entries(table, found)
        for name in _slots_of(type(value)):
            with suppress(AttributeError):
                found.append(item := object.__getattribute__(value, name))
                self._links.append((object.__setattr__, new, name, item))

    def link(self) -> None:
        for put, holder, key, value in self._links:
            put(holder, key, self.counterpart(value))
        for new in self._keyed_by_objects:
            keys = [self.counterpart(key) for key in new]
            items = list(zip(keys, new.values(), strict=True)) if isinstance(new, dict) else keys
            if not all(map(is_, keys, new)):
                new.clear()
                new.update(dict(items) if isinstance(new, dict) else items)

    def counterpart(self, value: Any) -> Any:
        """The copy of a value, or the value itself if it holds nothing that was copied."""
        if (new := self.copies.get(id(value))) is not None:
            return new
        if type(value) in _ATOMS:
            return value
        self._originals.append(value)
        self.copies[id(value)] = value  # in case it holds itself
        new = self.copies[id(value)] = self._rebuilt(value)
        return new

    def _changed(self, parts: Any) -> list[Any] | None:
        new = [self.counterpart(part) for part in parts]
        return None if all(map(is_, new, parts)) else new

    def _rebuilt(self, value: Any) -> Any:
        cls = type(value)
        if cls is FunctionType:
            return self._rebuilt_function(value)
        if isinstance(value, tuple) or cls is list:
            if new := self._changed(tuple(value)):
                return tuple.__new__(cls, new) if hasattr(value, "_fields") else cls(new)
        elif cls is dict:
            if new := self._changed(list(value.items())):
                return dict(new)
        elif cls is CellType:
            with suppress(ValueError):  # an empty cell
                return CellType(*new) if (new := self._changed([value.cell_contents])) else value
        elif cls is MethodType:
            return MethodType(*new) if (new := self._changed([value.__func__, value.__self__])) else value
        elif cls is weakref.ref:
            return weakref.ref(*new) if (new := self._changed([value()])) else value
        elif cls is partial:
            if new := self._changed([value.func, value.args, value.keywords, vars(value)]):
                vars(result := partial(new[0], *new[1], **new[2])).update(new[3])
                return result
        elif _kind_of(cls) == "generator":
            self.python_generators.append(value)
        elif cls is type([].append) and (new := self._changed([value.__self__])):
            return getattr(new[0], value.__name__)
        return value

    def _rebuilt_function(self, function: FunctionType) -> FunctionType:
        scope = function.__globals__
        named = {name: scope[name] for name in _globals_read_by(function.__code__) if name in scope}
        moved = {name: new for name, x in named.items() if (new := self.copies.get(id(x), x)) is not x}
        parts: list[Any] = [function.__defaults__, function.__closure__, function.__kwdefaults__]
        if not ((new := self._changed(parts)) or moved):
            return function
        defaults, closure, keywords = new or parts
        result = FunctionType(function.__code__, scope | moved if moved else scope, None, defaults, closure)
        result.__kwdefaults__, result.__dict__ = keywords, vars(function).copy()
        return result


def check_readable(x: Tensor) -> None:
    """PyTorch crashes on a tensor whose storage was freed."""
    if storage_of(x) is not None and (x.is_cpu or x.is_cuda) and not (x.is_nested or x.is_quantized):
        check_storage(x)


def copy_of_tensor(x: Tensor) -> Tensor:
    """It costs the size of ``x``, not of its storage. An expanded dimension stays expanded."""
    check_readable(x)
    if x.layout == torch.strided and not x.is_nested and 0 in x.stride() and x.numel():
        return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())].clone().expand_as(x)
    return x.clone()


def map_inputs(value: Any, on_tensor: Callable[[Tensor], Any]) -> Any:
    """A copy of a model's inputs, with ``on_tensor`` applied once to each tensor. Modules among them are shared."""
    copier = Copier(copies_modules=False)
    copier.add(value, lambda x: on_tensor(x) if isinstance(x, Tensor) else x)
    copier.link()
    return copier.counterpart(value)


def tensors_among(value: Any) -> list[Tensor]:
    found: dict[int, Any] = {}
    Copier(copies_modules=False).add(value, lambda x: found.setdefault(id(x), x))
    return [x for x in found.values() if isinstance(x, Tensor)]
