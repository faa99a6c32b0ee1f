"""Sees every function and operator that a model calls. Noise is keyed or switched off, and the rest goes on tape."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily
from torch.utils._pytree import tree_map_only

from .. import functional as DF
from .._core import stream as _stream
from .._core.checks import check_p, why_unsupported
from .._core.keys import check_key, signed
from .._core.layout import order_of
from .._patch.overrides import DROPOUTS as OPERATORS
from . import _keyed
from ._operators import Operator, operator_of
from ._state import SavedState
from ._tape import Tape
from ._trail import Trail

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


@lru_cache(maxsize=4096)
def _number(site: str) -> int:
    """Keys follow names, so that a site's masks do not depend on which other sites are on."""
    return int.from_bytes(hashlib.blake2b(site.encode(), digest_size=8).digest(), "little") >> 2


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


class Interception:
    def __init__(self, trail: Trail, tape: Tape, state: SavedState, key: list[int], sample: int) -> None:
        self._trail, self._tape, self._state, self._key, self._sample = trail, tape, state, key, sample
        self._within_site = False

    @contextmanager
    def active(self) -> Iterator[None]:
        # Below autograd, dropout, attention and RNNs reach a dispatch mode whole.
        below_autograd = torch._C._AutoDispatchBelowAutograd
        with torch.no_grad(), below_autograd(), _Functions(self._function), _Operators(self._operator):
            yield

    def _visit(self, kind: str, rate: float | None, training: bool) -> Callable[[int], Tensor] | None:
        """If this call of a site is to be sampled, the function that makes a key for each of its masks."""
        visit = self._trail.visit(kind, rate, training)
        if not visit.sampled:
            return None
        return lambda part: self._derived(self._key, _number(visit.site) + (visit.turn << 16) + part)

    def _derived(self, key: list[int], n: int) -> Tensor:
        """This sample's key in the stream ``fold_in(key, n)``."""
        seed, offset = _stream.folded(key[0], key[1], n)
        return self._tape.key([signed(seed), signed(offset + self._sample)])

    def _function(self, func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if func in _OUR_FUNCTIONS:
            return self._our_function(func, args, kwargs)
        if func in _ESCAPES and self._tape.is_sampled(args[0]):
            self._tape.refuse(f"the model calls {func.__name__}() on a sampled tensor")
        elif func in _CAST_INSIDE and torch._C._is_any_autocast_enabled():
            args = tree_map_only(Tensor, _autocast, args)
        elif func == _SET_DATA:
            self._state.before_rebinding(args[0])
            if self._tape.keys:
                self._tape.refuse("the model assigns to a tensor's .data")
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
                elif not self._tape.is_sampled(own):
                    # Calls that the model gives one key still share a mask, but a new one for each sample.
                    check_key(own)
                    call["key"] = self._derived(own.tolist(), (self._key[0] ^ self._key[1]) % 2**63)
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
            self._trail.seen.add((self._trail.path[-1], name))
        written = operator.written(args, kwargs)
        for x in written:
            self._state.before_write(x, operator.reshapes_in_place)
        if op is _NOISE and self._tape.is_key(args[1]) and not args[6]:
            return self._tape.call(_keyed.noise, (*args[:4], tuple(args[4]), tuple(args[5])), {})
        if operator.is_random(args, kwargs) and (key := self._visit(name, None, True)):
            return self._tape.call(_keyed.seeded, (key(0), op, *args), kwargs, written)
        return self._tape.call(op, args, kwargs, written)

    def _noise(self, x: Tensor, key: Tensor, kind: str, p: float, shared: tuple[int, ...] = ()) -> Tensor:
        check_p(p)
        if reason := why_unsupported(x):
            raise RuntimeError(f"cannot sample the dropout of {reason} in {self._trail.path[-1] or 'the model'}")
        return self._tape.call(_keyed.noise, (x, key, kind, p, order_of(x), shared), {})

    def _dropout(self, name: str, x: Tensor, p: float, training: bool) -> Tensor:
        base = name.removesuffix("_")
        if not (key := self._visit(base, p, training)):
            return x
        kind, shared = OPERATORS[base]
        out = self._noise(x, key(0), kind, p, shared(x.dim()) or ())
        if name == base:
            return out
        self._state.before_write(x)
        return self._tape.call(torch.ops.aten.copy_.default, (x, out), {}, [x])

    def _composite(self, operator: Operator, call: dict[str, Any]) -> Any:
        """Attention or an RNN, which have their dropout inside."""
        if operator.name in _RECURRENT:
            p = call["dropout"] if call["num_layers"] > 1 else 0.0
            key = self._visit(operator.name, p, call["train"])
        else:
            p = call["dropout_p"]
            if not (key := self._visit("attention", p, True)):
                return self._tape.call(operator.op, (), call | {"dropout_p": 0.0})
        parts = count()

        def drop(x: Tensor) -> Tensor:
            with _pop_mode_temporarily():
                return self._noise(x, key(next(parts)), "bernoulli", p) if key else x

        def run(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with _pop_mode_temporarily():
                return self._tape.call(layer, args, kwargs)

        self._within_site = True
        try:
            with _Operators(self._operator):
                if operator.name in _RECURRENT:
                    return _keyed.recurrent(operator.op, call, drop, run)
                return _keyed.attention(call, drop)
        finally:
            self._within_site = False
