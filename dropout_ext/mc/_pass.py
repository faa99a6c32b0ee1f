"""One forward pass of a model, with every source of noise noted and either keyed or switched off."""

import hashlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Container
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily
from torch.utils._pytree import tree_flatten, tree_map_only

from .. import _stream
from .. import functional as DF
from .._keys import check_key
from .._layout import memory_order
from .._noise import check_p
from .._patch import OPERATORS
from .._plain import why_unsupported
from . import _keyed
from ._operators import Operator, operator_of
from ._state import SavedState
from ._tape import Slot, Tape

_OUR_FUNCTIONS = {function for function in map(vars(DF).get, DF.__all__) if inspect.isfunction(function)}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_NOISE = torch.ops.dropout_ext.noise.default
# These hand a tensor's values to Python with no operator call.
_ESCAPES = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__}
# Autocast reaches these only through the operators inside them, where a dispatch mode has switched it off.
_CAST_INSIDE = {
    *(getattr(torch, name + suffix) for name in _RECURRENT for suffix in ("", "_cell")),
    *(torch.einsum, torch.tensordot, torch.inner, torch.linalg.matmul, torch.linalg.multi_dot),
}
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__

_signature = cache(inspect.signature)


class Inputs(NamedTuple):
    """A call of a model."""

    model: nn.Module
    modules: dict[str, nn.Module]
    args: tuple
    kwargs: dict[str, Any]
    select: Callable[[Any], Any]  # picks from the model's output


@dataclass
class Switches:
    training: Container[str] = frozenset()  # the modules whose flag is set
    forced: Container[str] = frozenset()  # the sites that take their `training` argument as true
    sampled: Callable[[str, int], bool] = field(default=lambda site, turn: False)  # for each call of a live site


class Visit(NamedTuple):
    """One call of a site."""

    site: str
    turn: int  # counts the calls of this site
    path: tuple[str, ...]  # the modules that were running, outermost first
    repeat: int  # counts the calls of this site along this path
    kind: str
    rate: float | None  # None for a random operator that is not dropout
    training: bool
    sampled: bool

    @property
    def live(self) -> bool:
        return self.training and self.rate != 0

    @property
    def is_dropout(self) -> bool:
        return self.rate is not None

    @property
    def owner(self) -> str:
        return self.path[-1]

    @property
    def place(self) -> tuple:
        """The same for this call in any pass."""
        return self.site, self.path, self.repeat


@lru_cache(maxsize=4096)
def _number(site: str) -> int:
    """Keys follow names, so that a site's masks do not depend on which other sites are on."""
    return int.from_bytes(hashlib.blake2b(site.encode(), digest_size=8).digest(), "little") >> 2


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def _autocast(x: Tensor) -> Tensor:
    eligible = x.is_floating_point() and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if eligible else x


class _Functions(TorchFunctionMode):
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self.handler(func, args, kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import Dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self.handler(func, args, kwargs or {})


class Pass:
    def __init__(self, inputs: Inputs, switches: Switches, key: list[int], sample: int) -> None:
        self.inputs, self._switches, self.key, self.sample = inputs, switches, key, sample
        self.tape = Tape()
        self.visits: list[Visit] = []
        self.seen: set[tuple[str, str]] = set()  # modules with the operators that they call, and sites
        self.callers: dict[str, str | None] = {"": None}  # each module that ran
        self.path = [""]  # after an exception, the modules that were running
        self.changed: set[str] = set()
        self.leaves: list[Any] = []
        self.slots: list[Slot] = []  # of the leaves that are tensors

        self._names = {id(module): name for name, module in inputs.modules.items()}
        self._ordinals: list[dict[str, int]] = [{}]
        self._turns: defaultdict[Any, count] = defaultdict(count)
        self._within_site = False
        self._state = SavedState(inputs.modules, (inputs.args, inputs.kwargs))

    def run(self, audit: bool = False) -> "Pass":
        """With ``audit``, it also notes which of the model's tensors the pass changed."""
        model, _, args, kwargs, select = self.inputs
        with ExitStack() as stack:
            stack.callback(self._state.restore)
            self._state.set_flags(self._switches.training)
            stack.enter_context(register_module_forward_pre_hook(self._enter))
            stack.enter_context(register_module_forward_hook(self._leave))
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.no_grad())
            # Below autograd, dropout, attention and RNNs reach a dispatch mode whole.
            with torch._C._AutoDispatchBelowAutograd(), _Functions(self._function), _Operators(self._operator):
                output = select(model(*args, **kwargs))
            self.leaves, self.structure = tree_flatten(output)
            self.slots = [self.tape.slot(x) for x in self.leaves if isinstance(x, Tensor)]
            if audit:
                self.changed = self._state.changed()
            if self._state.overwritten:
                self.leaves = [x.clone() if isinstance(x, Tensor) else x for x in self.leaves]
                for x, _ in self._state.overwritten.values():
                    self.tape.freeze(x)
        return self

    @property
    def outputs(self) -> list[Tensor]:
        return [x for x in self.leaves if isinstance(x, Tensor)]

    def _enter(self, module: nn.Module, args: tuple) -> None:
        if name := self._names.get(id(module)):
            self.callers.setdefault(name, self.path[-1])
            self.seen.add((name, ""))
            self.path.append(name)
            self._ordinals.append({})

    def _leave(self, module: nn.Module, args: tuple, output: Any) -> None:
        if name := self._names.get(id(module)):
            # Deeper entries remain if the module caught an exception.
            depth = len(self.path) - 1 - self.path[::-1].index(name)
            del self.path[depth:], self._ordinals[depth:]

    def _visit(self, kind: str, rate: float | None, training: bool) -> Callable[[int], Tensor] | None:
        """Notes a call of a site. If it is to be sampled, returns the function that makes its keys."""
        owner, ordinals = self.path[-1], self._ordinals[-1]
        if rate is None:
            site = f"{owner}:random"
        else:
            ordinal = ordinals[kind] = ordinals.get(kind, 0) + 1
            is_all_it_does = owner and sum(ordinals.values()) == 1 and not self.inputs.modules[owner]._modules
            site = owner if is_all_it_does else f"{owner}:{kind}" + (f"#{ordinal}" if ordinal > 1 else "")
        path = tuple(self.path)
        turn, repeat = next(self._turns[site]), next(self._turns[site, path])
        training = training or site in self._switches.forced
        sampled = rate is None or (training and rate != 0 and self._switches.sampled(site, turn))
        self.visits.append(Visit(site, turn, path, repeat, kind, rate, training, sampled))
        self.seen.add((site, "site" if rate != 0 else "site with a rate of 0"))

        if not sampled:
            return None
        return lambda part: self._derived(self.key, _number(site) + (turn << 16) + part)

    def _derived(self, key: list[int], n: int) -> Tensor:
        """This sample's key in the stream ``fold_in(key, n)``."""
        seed, offset = _stream.folded(key[0], key[1], n)
        return self.tape.key([_signed(seed), _signed(offset + self.sample)])

    def _function(self, func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if func in _OUR_FUNCTIONS:
            return self._our_function(func, args, kwargs)
        if func in _ESCAPES and self.tape.is_sampled(args[0]):
            self.tape.refuse(f"the model calls {func.__name__}() on a sampled tensor")
        elif func in _CAST_INSIDE and torch._C._is_any_autocast_enabled():
            args = tree_map_only(Tensor, _autocast, args)
        elif func == _SET_DATA:
            self._state.before_rebinding(args[0])
            if self.tape.keys:
                self.tape.refuse("the model assigns to a tensor's .data")
        return func(*args, **kwargs)

    def _our_function(self, func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        signature = _signature(func)
        call = dict(zip(signature.parameters, args, strict=False)) | kwargs
        call = {name: p.default for name, p in signature.parameters.items() if p.default is not p.empty} | call
        rate = "p" if "p" in call else "std"
        self._within_site = True
        try:
            if key := self._visit(func.__name__, call[rate], call.get("training", True)):
                if (own := call["key"]) is None:
                    call |= {"key": key(0), "generator": None}
                elif not self.tape.is_sampled(own):
                    # Calls that the model gives one key still share a mask, but a new one for each sample.
                    check_key(own)
                    call["key"] = self._derived(own.tolist(), (self.key[0] ^ self.key[1]) % 2**63)
                return func(**call | ({"training": True} if "training" in call else {}))
            return func(**call | ({"training": False} if "training" in call else {rate: 0.0}))
        finally:
            self._within_site = False

    def _operator(self, op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
        operator = operator_of(op)
        name = operator.name
        if not self._within_site:
            if name.removesuffix("_") in OPERATORS:
                return self._dropout(name, *args)
            if name == "scaled_dot_product_attention" or name in _RECURRENT:
                return self._composite(operator, operator.bind(args, kwargs))
            self.seen.add((self.path[-1], name))
        written = operator.written(args, kwargs)
        for x in written:
            self._state.before_write(x, operator.reshapes_in_place)
        if op is _NOISE and self.tape.is_key(args[1]) and not args[6]:
            return self.tape.call(_keyed.noise, (*args[:4], tuple(args[4]), tuple(args[5])), {})
        if operator.is_random(args, kwargs) and (key := self._visit(name, None, True)):
            return self.tape.call(_keyed.seeded, (key(0), op, *args), kwargs, written)
        return self.tape.call(op, args, kwargs, written)

    def _noise(self, x: Tensor, key: Tensor, kind: str, p: float, shared: tuple[int, ...] = ()) -> Tensor:
        check_p(p)
        if reason := why_unsupported(x):
            raise RuntimeError(f"cannot sample the dropout of {reason} in {self.path[-1] or 'the model'}")
        order = tuple(range(x.dim())) if x.is_contiguous() else memory_order(x.shape, x.stride())
        return self.tape.call(_keyed.noise, (x, key, kind, p, order, shared), {})

    def _dropout(self, name: str, x: Tensor, p: float, training: bool) -> Tensor:
        base = name.removesuffix("_")
        if not (key := self._visit(base, p, training)):
            return x
        kind, channels = OPERATORS[base]
        out = self._noise(x, key(0), kind, p, tuple(range(2, x.dim())) if channels else ())
        if name == base:
            return out
        self._state.before_write(x)
        return self.tape.call(torch.ops.aten.copy_.default, (x, out), {}, [x])

    def _composite(self, operator: Operator, call: dict[str, Any]) -> Any:
        """Attention or an RNN, which have their dropout inside."""
        if operator.name in _RECURRENT:
            p = call["dropout"] if call["num_layers"] > 1 else 0.0
            key = self._visit(operator.name, p, call["train"])
        else:
            p = call["dropout_p"]
            if not (key := self._visit("attention", p, True)):
                return self.tape.call(operator.op, (), call | {"dropout_p": 0.0})
        parts = count()

        def drop(x: Tensor) -> Tensor:
            with _pop_mode_temporarily():
                return self._noise(x, key(next(parts)), "bernoulli", p) if key else x

        def run(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with _pop_mode_temporarily():
                return self.tape.call(layer, args, kwargs)

        self._within_site = True
        try:
            with _Operators(self._operator):
                if operator.name in _RECURRENT:
                    return _keyed.recurrent(operator.op, call, drop, run)
                return _keyed.attention(call, drop)
        finally:
            self._within_site = False
