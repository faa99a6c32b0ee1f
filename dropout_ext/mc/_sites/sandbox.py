"""Lets a model run once without being changed, and decides each read of a ``training`` flag as it happens.

For the length of a pass, each module gets a copy of its ``__dict__``. Whatever the pass assigns lands in the copy. In
the copy the key ``"training"`` is a `_Flag`, which Python has to compare on every lookup. That sets the value.
"""

import random
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from operator import is_
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import torch_private
from .operators import ORDINARY

_CONTAINERS = {dict, OrderedDict, list, set, deque}
_SET_ATTRIBUTE = nn.Module.__setattr__.__code__

_turns = threading.Condition()
_in_use: dict[int, "Sandbox"] = {}  # by the id of each module


class _Flag(str):
    __slots__ = ("is_decided_here", "module", "name", "original", "sandbox")
    __hash__ = str.__hash__
    is_decided_here: bool
    module: nn.Module
    name: str
    original: bool
    sandbox: "Sandbox"

    def __eq__(self, other: object) -> bool:
        if other != "training":
            return False
        sandbox, frame = self.sandbox, sys._getframe(1)
        if threading.get_ident() != sandbox.thread:
            vars(self.module)[self] = self.original
        elif frame.f_code is _SET_ATTRIBUTE:
            self.is_decided_here = not sandbox.is_running  # a model that sets a flag as it runs keeps that value
        elif self.is_decided_here and sandbox.is_running:
            vars(self.module)[self] = sandbox.answer(self.name, frame)
        return True

    def __reduce__(self) -> tuple:
        return str, ("training",)


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _generator_states(generators: list[Any]) -> list[Any]:
    states = []
    for generator in generators:
        if hasattr(generator, "getstate"):
            states.append(type(generator) is not random.SystemRandom and generator.getstate())
        else:
            state = (
                generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state
            )
            states.append([x.tobytes() if hasattr(x, "tobytes") else x for x in state["state"].values()])
    return states


class Sandbox:
    """`open` it, run the model, and `close` it. `close` may be called at any point, and again."""

    def __init__(self, modules: Mapping[str, nn.Module], answer: Callable[[str, FrameType], bool]) -> None:
        self.answer, self.thread, self.is_running = answer, threading.get_ident(), False
        self._modules = modules
        self._tables: list[tuple[nn.Module, dict]] = []
        self._empty: list[Any] = []
        self._filled: list[tuple[Any, Any]] = []
        self._data: list[tuple[Tensor, Tensor]] = []
        self._overwritten: dict[tuple, tuple[Tensor, Tensor, bool]] = {}
        self.scripted: dict[str, bool] = {}  # TorchScript keeps flags where no read can be seen

    def open(self, wrap_call: Callable[[str, Callable[..., Any]], Callable[..., Any]] | None = None) -> None:
        """Waits until no other thread's pass uses these modules. ``wrap_call`` wraps each module's call."""
        ids = dict.fromkeys(map(id, self._modules.values()), self)
        with _turns:
            while others := {_in_use[key].thread for key in _in_use.keys() & ids}:
                if self.thread in others:
                    raise RuntimeError("a model cannot run a Monte Carlo prediction of its own modules inside another")
                _turns.wait()
            _in_use.update(ids)

        values: list[Any] = []
        for name, module in self._modules.items():
            original = vars(module)
            if torch_private.is_uninitialised(original):
                raise RuntimeError(f"{name or 'the model'} is a lazy module with no weights yet: run the model first")
            table = original.copy()
            values += table.values()
            if "training" in table:
                flag = _Flag("training")
                flag.sandbox, flag.module, flag.name, flag.is_decided_here = self, module, name, True
                table[flag] = flag.original = table.pop("training")
            else:
                self.scripted[name] = module.training
            if wrap_call and name:
                torch_private.route_calls(table, wrap_call(name, torch_private.eager_call(module)))
            self._tables.append((module, original))
            object.__setattr__(module, "__dict__", table)

        # Containers stay the same objects, since hooks may hold them too, and get their contents back afterwards.
        containers = [value for value in values if type(value) in _CONTAINERS]
        self._empty = [container for container in containers if not container]
        self._filled = [(container, container.copy()) for container in containers if container]
        values += [item for container, _ in self._filled for item in _items(container)]
        self._data = [(x, x.data) for x in values if type(x) in ORDINARY and x.layout is torch.strided]

        numpy = sys.modules.get("numpy.random")
        kinds = {random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ())}
        self._generators = [random, *([numpy] if numpy else ()), *(x for x in values if type(x) in kinds)]
        self._generator_states = _generator_states(self._generators)

    def has_drawn_in_python(self) -> bool:
        """Whether Python's or NumPy's generators, or one that a module holds, have moved."""
        return _generator_states(self._generators) != self._generator_states

    def before_write(self, x: Tensor) -> None:
        """For a tensor that is older than the pass."""
        place = (x.data_ptr(), x.shape, x.stride()) if type(x) in ORDINARY and x.layout is torch.strided else (id(x),)
        if place not in self._overwritten:
            self._overwritten[place] = x.detach(), x.clone(), len(place) > 1 and x.is_shared()

    @property
    def has_written(self) -> bool:
        return bool(self._overwritten)

    def close(self) -> None:
        self.is_running = False
        for x, data in self._data:
            if x.data_ptr() != data.data_ptr() or x.shape != data.shape:
                x.data = data
        for x, saved, was_shared in reversed(self._overwritten.values()):
            # `share_memory_` writes to a new shared storage, and then takes its memory away.
            if not was_shared or x.is_shared():
                x.data.copy_(saved)
        for container in filter(None, self._empty):
            container.clear()
        for container, saved in self._filled:
            if len(container) != len(saved) or not all(map(is_, _items(container), _items(saved))):
                container.clear()
                container.extend(saved) if hasattr(container, "extend") else container.update(saved)
        for module, original in self._tables:
            object.__setattr__(module, "__dict__", original)
        for name, training in self.scripted.items():
            self._modules[name].training = training
        self._data, self._overwritten, self._empty, self._filled, self._tables, self.scripted = [], {}, [], [], [], {}
        with _turns:
            for key in [key for key, owner in _in_use.items() if owner is self]:
                del _in_use[key]
            _turns.notify_all()
