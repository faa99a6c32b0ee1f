"""What a prepared predictor keeps between calls: the answers of its searches, and records by the inputs' shapes."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .._core.entry import check_storage
from .._core.torch_private import alias_of, tables_of, version_of
from .._watch import ModelCall, Runner, map_inputs, search, tensors_among
from .._watch.operators import ORDINARY
from ._draws import Draws, Options
from ._replay.kept import KeptReplay, lock_among
from ._replay.optimiser import Weights
from ._replay.tape import CannotTape

_MOST_SIGNATURES, _MOST_RECORDS_EACH = 64, 4
# Records may hold this much, or twice as much as the model if that is more.
_BYTES = 256 << 20
# After this many records in a row that no later call could use, the model reads a value that every call changes.
_MOST_MISSES = 8


class _ModelState:
    """Tells whether a module, parameter or buffer has been replaced or written since."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._tables = [table for module in modules for table in tables_of(module) if len(table)]
        self._model, self._members = model, list(chain.from_iterable(table.values() for table in self._tables))
        attributes = (x for module in modules for x in vars(module).values())
        self.tensors = [x for x in (*self._members, *attributes) if isinstance(x, Tensor)]
        # Only such tensors count their writes, and have an address that `.data = ...` changes.
        self.is_sure = all(type(table) is dict for table in self._tables) and all(
            type(x) in ORDINARY and x.layout is torch.strided and not x.is_inference() for x in self.tensors
        )
        self._versioned = [x for x in self.tensors if not (nn.parameter.is_lazy(x) or x.is_inference())]
        self._values = dict.values if self.is_sure else lambda table: table.values()
        self._state = self._now()

    def _now(self) -> tuple[list[int], ...]:
        members = list(map(id, chain.from_iterable(map(self._values, self._tables))))
        addresses = list(map(Tensor.data_ptr, self.tensors)) if self.is_sure else []
        return members, list(map(version_of, self._versioned)), addresses

    def is_that_of(self, model: nn.Module) -> bool:
        return model is self._model and self._now() == self._state


def _flatten(value: Any, tensors: dict[int, Tensor], kind: list, sizes: list) -> bool:
    """Adds what a record depends on to ``kind`` and ``sizes``. False for an input that a record cannot describe."""
    kind.append(cls := type(value))
    if cls in ORDINARY and value.layout is torch.strided and not (value.is_nested or value.is_quantized):
        kind += value.dtype, value.device, value.requires_grad, len(shape := value.shape)
        sizes += shape, value.stride(), list(tensors).index(id(value)) if id(value) in tensors else None
        tensors[id(value)] = value
    elif cls is dict or cls is list or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
        kind.append(tuple(value) if cls is dict else len(value))
        return all([_flatten(x, tensors, kind, sizes) for x in (value.values() if cls is dict else value)])  # noqa: C419
    elif cls in (int, float):
        sizes.append(repr(value))
    elif value is None or cls in (bool, str, torch.dtype, torch.device):
        kind.append(value)
    else:
        return False
    return True


def _is_blank(call: ModelCall) -> bool:
    """An input such as the zeros of a warm-up could hide what else a ``training`` flag does."""
    floats = [x for x in tensors_among((call.args, call.kwargs)) if x.is_floating_point()]
    return any(x.layout is torch.strided and not x.is_nested and not x.any() for x in floats)


@dataclass
class _Kind:
    """For calls that differ only in sizes and numbers."""

    known: Runner
    is_provisional: bool
    one_batch: Draws | None = None  # once it has been needed, all such calls run as one larger batch


@dataclass
class _Signature:
    records: list[tuple[KeptReplay, Draws]] = field(default_factory=list)
    misses: int = 0
    why_watched: str | None = None


def _remember(table: OrderedDict, name: Hashable, value: Any) -> Any:
    table[name] = value
    if len(table) > _MOST_SIGNATURES:
        table.popitem(last=False)
    return value


class _Store:
    """All that holds for one state of the model."""

    def __init__(self, model: nn.Module) -> None:
        self.state, self._locks = _ModelState(model), dict[int, Any]()
        self._weights = Weights(math.inf, self.state.tensors if self.state.is_sure else ())
        self._budget = max(_BYTES, 2 * sum(storage.nbytes() for storage in self._weights.storages))
        self._kinds, self._signatures = OrderedDict[tuple, _Kind](), OrderedDict[tuple, _Signature]()

    def draws(self, call: ModelCall, options: Options, purpose: str) -> Draws:
        tensors: dict[int, Tensor] = {}
        autocast = [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")]
        facts, sizes = [purpose, options[1:], torch.get_default_dtype(), *autocast], list[Any]()
        is_described = _flatten(call.args, tensors, facts, sizes) & _flatten(call.kwargs, tensors, facts, sizes)
        kind = self._kind(call, name := tuple(facts))
        if kind.one_batch:
            return kind.one_batch.on(call)
        why = None if is_described else "an input is no tensor, number, string, tuple, list or dict"
        why = why if self.state.is_sure else "it is scripted, or has a tensor that does not count its writes"
        if not why:
            signature = self._signature((name, *sizes))
            check_storage(*(inputs := list(tensors.values())))
            draws = self._replayed(signature, call, inputs) or self._recorded(signature, kind, call, options, inputs)
            why = signature.why_watched
        if why or not draws:
            draws = Draws(call, options, kind.known)
            draws.why_watched = why
        if draws.why_not_replayed and draws.may_be_one_batch:
            kind.one_batch = draws
        return draws

    def _kind(self, call: ModelCall, name: tuple) -> _Kind:
        kind = self._kinds.get(name)
        if kind is None or (kind.is_provisional and not _is_blank(call)):
            known, _ = search(call)
            with lock_among(self._locks):
                for stale in [each for each in self._signatures if each[0] == name]:
                    del self._signatures[stale]
                kind = _remember(self._kinds, name, _Kind(known, bool(known.answers) and _is_blank(call)))
        return kind

    def _signature(self, name: tuple) -> _Signature:
        with lock_among(self._locks):
            return _remember(self._signatures, name, self._signatures.pop(name, None) or _Signature())

    def _replayed(self, signature: _Signature, call: ModelCall, inputs: list[Tensor]) -> Draws | None:
        for kept, draws in signature.records:
            if not kept.replay.has_diverged and (run := kept.on(call.stream, inputs)):
                signature.misses = 0
                return draws.on(call, run)
        return None

    def _recorded(
        self, signature: _Signature, kind: _Kind, call: ModelCall, options: Options, inputs: list[Tensor]
    ) -> Draws | None:
        signature.misses += 1
        if signature.misses > _MOST_MISSES:
            signature.why_watched = "its Python reads a value that differs in every call"
        if signature.why_watched:
            return None
        # The model may also hold an input, or reach it as a global variable. There it has to stay a constant.
        made, aliases = list[KeptReplay](), {id(x): alias_of(x) for x in inputs}
        args, kwargs = map_inputs((call.args, call.kwargs), lambda x: aliases[id(x)])

        def keep(recorder: Any) -> Any:
            made.append(KeptReplay(recorder, list(aliases.values()), self._weights))
            return made[0].replay

        try:
            draws = Draws(replace(call, args=args, kwargs=kwargs), options, kind.known, keep)
        except CannotTape:
            signature.why_watched = "its record would not serve other inputs"
            return None
        if not made or draws.why_not_replayed:
            signature.why_watched = draws.why_not_replayed
            return None
        draws.forget_record()
        with lock_among(self._locks):
            signature.records = [(made[0], draws), *signature.records[: _MOST_RECORDS_EACH - 1]]
            while len(self._signatures) > 1 and self._nbytes() > self._budget:
                self._signatures.popitem(last=False)
        return draws.on(call, made[0].on_first_inputs(call.stream))

    def _nbytes(self) -> int:
        return sum(kept.nbytes + draws.nbytes for each in self._signatures.values() for kept, draws in each.records)


class Prepared:
    def __init__(self) -> None:
        self._store: _Store | None = None

    def __reduce__(self) -> tuple[Callable[[], "Prepared"], tuple]:
        return Prepared, ()  # a copy watches its model again

    def draws(self, call: ModelCall, options: Options, purpose: str) -> Draws:
        """``purpose`` names the function that picks from the output."""
        if (store := self._store) is None or not store.state.is_that_of(call.model):
            store = self._store = _Store(call.model)
        call.serves_other_inputs = True
        return store.draws(call, options, purpose)
