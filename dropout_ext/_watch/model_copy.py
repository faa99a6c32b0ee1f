"""The model that one pass runs: a copy of the user's, which shares each tensor's memory until it writes to it."""

import copy
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from itertools import count
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._core import torch_private
from .call import Exported, ModelCall
from .copies import Copier, copy_of_tensor
from .generators import PythonGenerators, is_default_generator
from .memory import was_written
from .operators import ORDINARY, storage_of

_SET_ATTRIBUTE = nn.Module.__setattr__.__code__
_BUFFERS, _ALL = 1, 2


class RunAgain(BaseException):
    """The pass has to start again on a new copy. A model's ``except Exception`` must not catch this."""


def _memory_id(x: Tensor) -> int:
    return id(x if (storage := storage_of(x)) is None else storage)


class ModelTensors:
    """Gives the copy an alias of each of the model's tensors, and a clone before it writes to one.

    A tensor can move to a clone only while it has no views. Otherwise ``call.cloned_tensors`` is raised, to the buffers
    or to all tensors, and the pass starts again with those cloned from the beginning.
    """

    def __init__(self, call: ModelCall) -> None:
        self.clones: list[Tensor] = []
        self._call = call
        self._pairs: list[tuple[Tensor, Tensor]] = []  # each original, and what the copy holds
        self._memo: dict[Any, Any] = {}  # so that the clones of two views share their memory too

    def copy_of(self, x: Tensor) -> Tensor:
        if self._call.cloned_tensors and self._call.cloned_tensors >= self._level_of(x):
            self.clones.append(new := copy.deepcopy(x.detach() if x.grad_fn else x, self._memo))
        elif type(x) in ORDINARY:
            new = torch_private.alias_of(x)
            new.__dict__ = x.__dict__.copy()
        else:
            new = x
        self._pairs.append((x, new))
        return new

    @staticmethod
    def _level_of(x: Tensor) -> int:
        return _ALL if isinstance(x, nn.Parameter) else _BUFFERS

    @cached_property
    def _by_memory(self) -> dict[int, list[tuple[Tensor, Tensor]]]:
        groups: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for pair in self._pairs:
            groups.setdefault(_memory_id(pair[0]), []).append(pair)
        return groups

    @property
    def level_for_unseen_writes(self) -> int:
        """What a pass has to clone if nobody will watch it, after this one has shown what the model writes."""
        return max([_BUFFERS, self._call.cloned_tensors, *map(self._level_of, self.clones)])

    def before_write(self, x: Tensor) -> bool:
        """For a tensor that is older than the pass. False if it is no part of the model."""
        if not (pairs := self._by_memory.get(_memory_id(x))):
            return False
        (original, alias), storage = pairs[0], storage_of(x)
        if x is alias and x is not original and storage is not None and torch_private.tensors_on(storage) == 2:
            x.data = x.clone()
            self.clones.append(x)
            return True
        level = max(self._level_of(original) for original, _ in pairs)
        if level <= self._call.cloned_tensors:
            raise RuntimeError(f"the model writes to one of its tensors {_FROM_OUTSIDE}")
        self._call.cloned_tensors = level
        raise RunAgain

    @property
    def originals(self) -> list[Tensor]:
        return [x for x, _ in self._pairs if storage_of(x) is not None]

    @property
    def written(self) -> set[int] | None:
        """The ids of the originals that the pass wrote to. None if two share memory, or one got new ``.data``."""
        clones, written = set(map(id, self.clones)), set()
        for x, new in self._pairs:
            if id(new) in clones and was_written(new):
                written.add(id(x))
                if len(self._by_memory[_memory_id(x)]) > 1:
                    return None
            elif (x.is_cpu or x.is_cuda) and _memory_id(x) != _memory_id(new) and id(new) not in clones:
                return None
        return written


_FROM_OUTSIDE = (
    "through a global variable or an object that is no part of it. A pass runs on a copy of the model, which that "
    "reference does not lead to: reach it from `self`"
)


class _TrainingKey(str):
    """Stands for the key ``"training"`` in a module's ``__dict__``. Python calls `__eq__` on every lookup of it.

    A property would need a subclass, and models test the types of their modules.
    """

    __slots__ = ("flags", "module")
    __hash__ = str.__hash__
    flags: "TrainingFlags"
    module: str

    def __eq__(self, other: object) -> bool:
        if other != "training":
            return False
        self.flags.on_lookup(self, sys._getframe(1))
        return True

    def __reduce__(self) -> tuple:
        return str, ("training",)


class TrainingFlags:
    """Decides each read of a copied module's ``training`` flag as it happens."""

    def __init__(self, answer: Callable[[str, FrameType], bool]) -> None:
        self._answer, self._thread = answer, threading.get_ident()
        self._tables: dict[str, dict] = {}

    def take_over(self, name: str, table: dict[str, Any]) -> None:
        key = _TrainingKey("training")
        key.flags, key.module = self, name
        del table["training"]
        table[key], self._tables[name] = False, table

    def on_lookup(self, key: _TrainingKey, frame: FrameType) -> None:
        if key.module not in self._tables or threading.get_ident() != self._thread:
            return
        if frame.f_code is _SET_ATTRIBUTE:  # a model that sets a flag as it runs keeps that value
            del self._tables[key.module]
        else:
            self._tables[key.module][key] = self._answer(key.module, frame)

    def release(self) -> None:
        vars(self).update(_tables={}, _answer=None)


class ModelCopy:
    """The model, the inputs and the function that picks the output, all copied for one sample."""

    def __init__(self, call: ModelCall, sample: int, exported: Exported | None) -> None:
        self.tensors, self.inputs = ModelTensors(call), dict[int, Tensor]()
        copier, generators = Copier(copies_modules=True), count()

        def own_generator(generator: torch.Generator) -> torch.Generator:
            if is_default_generator(generator):
                return generator
            return call.stream.folded(next(generators)).generator(sample, generator.device)

        def own_state(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return own_generator(x)
            return exported.state.get(id(x), x) if exported else self.tensors.copy_of(x)

        def own_input(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return own_generator(x)
            new = self.inputs[id(x)] = copy_of_tensor(x.detach() if x.requires_grad else x)
            return new.requires_grad_() if x.requires_grad and not exported else new

        copier.add(call.model, own_state)
        copier.add(inputs := (call.args, call.kwargs), own_input)
        copier.link()
        self.model, self.select = copier.counterpart(call.model), copier.counterpart(call.select)
        self.args, self.kwargs = copier.counterpart(inputs)
        self.modules: dict[str, nn.Module] = dict(self.model.named_modules())
        self._copies = copier.copies

        forwards, scopes = dict[type, Any](), {}
        for name, module in self.modules.items():
            cls, table = type(module), vars(module)
            if torch_private.is_uninitialised(table):
                raise RuntimeError(f"{name or 'the model'} is a lazy module with no weights yet: run the model first")
            if cls not in forwards:
                forwards[cls] = None
                if issubclass(cls, torch.jit.ScriptModule):
                    continue
                if not cls.__module__.startswith("torch.") and (scope := getattr(cls.forward, "__globals__", None)):
                    scopes[id(scope)] = scope
                    if (forward := copier.counterpart(cls.forward)) is not cls.forward:
                        forwards[cls] = forward
            if forwards[cls]:  # the class's forward names a part of the model in a closure or a global variable
                table.setdefault("forward", MethodType(forwards[cls], module))
        self.python_generators = PythonGenerators(copier.python_generators, scopes.values())

    def check_caller(self) -> None:
        """Raises if the innermost module that is running is one of the originals, whose flags we do not decide."""
        frame: Any = sys._getframe(1)
        while frame and frame.f_code is not torch_private.MODULE_CALL:
            frame = frame.f_back
        if frame and self._copies.get(id(module := frame.f_locals["self"]), module) is not module:
            raise RuntimeError(f"the model calls its {type(module).__name__} {_FROM_OUTSIDE}")
