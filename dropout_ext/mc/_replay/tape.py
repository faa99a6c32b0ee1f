"""Runs some code once, and writes the operators that it calls into a Python function with nothing else in it.

``make_fx`` does the same, but cannot leave a step to be decided as the function runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..._core import torch_private
from ..._core.entry import Entry
from ..._core.primitive import OPERATORS
from ..._ops.attention import ATTENTION, ATTENTION_ALONE
from ..._ops.noise import NOISE, NOISE_IN_PLACE
from ..._watch.generators import Stream, key_at
from ..._watch.operators import Operator, operator_of, results_of, storage_of, tensors_in
from ..._watch.thread_state import mode_for, with_mode, without_mode

aten = torch.ops.aten

# Python's bindings cost less to call than operators do. These take them as the schemas do.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(aten, name).default: getattr(torch, name)
        for name in ("relu", "relu_", "tanh", "tanh_", "sigmoid", "sigmoid_", "matmul", "cat", "stack", "layer_norm")
    },
    **{getattr(aten, name).default: getattr(Tensor, name) for name in ("permute", "unsqueeze", "clone", "expand")},
    **{getattr(aten, name).Tensor: getattr(Tensor, name) for name in ("add", "add_", "mul", "mul_")},
    **{getattr(aten, name).int: getattr(Tensor, name) for name in ("transpose", "select")},
    aten.linear.default: F.linear,
    aten.gelu.default: F.gelu,
    aten.conv2d.default: torch.conv2d,
}
_RESHAPES = aten.view.default, aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int
# These often change nothing.
_VIEWS = {*_RESHAPES, aten.permute.default, aten.transpose.int, aten.movedim.int, aten.expand.default}


def _is_same(view: Tensor, x: Tensor) -> bool:
    return (view.shape, view.stride(), storage_of(view)) == (x.shape, x.stride(), storage_of(x))


class CannotTape(Exception):
    """The code has a way from the inputs to its results that the function would lack."""


class _Line(NamedTuple):
    targets: list[str]
    pattern: str  # the targets, as the left side of an assignment
    call: str
    reads: list[str]
    is_pure: bool = False


class Tape:
    """The function takes the prediction's stream, the number of the first sample, and then the tensors.

    What depends on none of these is computed now, and becomes a constant of the function.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.may_overwrite = False  # whether the noise operator's input is of no further use
        self.constants: list[Tensor] = []
        self._scope: dict[str, Any] = {"key_at": key_at}
        self._names, self._count = WeakTensorKeyDictionary(), 0
        self._lines: list[_Line] = []
        self._mark = object()  # on the memory of each result, which no constant may share
        self._bases: dict[str, tuple[str, torch.Size]] = {}  # for a reshaped contiguous variable: the original
        self._keys: set[str] = set()  # the variables that hold a key by value
        self._parameters = [self._variable(x) for x in tensors]

    def follows(self, x: Tensor) -> bool:
        return x in self._names

    def run(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Calls the function with its operators written down. The methods below are for use inside it."""
        with torch_private.below_autograd():
            return with_mode(mode_for(self._dispatch), function, *args)

    def key(self, root: Stream, path: tuple[int, ...], first: int) -> Tensor:
        key = without_mode(torch.tensor, key_at(root, path, first), device="cpu")
        self._keys.add(name := self._variable(key))
        self._lines.append(_Line([name], name, f"key_at(root, {path}, first)", []))
        return key

    def call(self, function: Callable[..., Sequence[Any]], root: Stream, first: int, tensors: list[Tensor]) -> Any:
        """``function(root, first, *tensors)``, which the written function will call too."""
        values = without_mode(function, root, first, *tensors)
        self._note(function, tensors, {}, values, "root, first, ")
        return values

    def _variable(self, x: Any) -> str:
        self._count += 1
        name = f"v{self._count}"
        if isinstance(x, Tensor):
            self._names[x] = name
        return name

    def _text(self, value: Any, reads: list[str], takes_keys: bool = False) -> str:
        if isinstance(value, Tensor):
            if name := self._names.get(value):
                reads.append(name)
                is_converted = name in self._keys and not takes_keys
                return f"{self._text(torch.tensor, reads)}({name}, device='cpu')" if is_converted else name
            if getattr(storage_of(value), "dropout_ext_tape", None) is self._mark:
                raise CannotTape
            self.constants.append(value)
        elif type(value) in (list, tuple) and tensors_in(value):
            return f"[{', '.join([self._text(item, reads) for item in value])}]"
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _note(self, function: Any, args: Sequence[Any], kwargs: dict, out: Any, before: str = "") -> None:
        reads: list[str] = []
        takes_keys = type(function) is Entry
        parts = [self._text(x, reads, takes_keys) for x in args]
        parts += [f"{name}={self._text(x, reads)}" for name, x in kwargs.items()]
        self._mark_memory(results_of(out), (*args, *kwargs.values()))
        call = f"{self._text(function.enter if takes_keys else function, reads)}({before}{', '.join(parts)})"
        targets = [self._variable(x) for x in results_of(out)]
        self._lines.append(
            _Line(targets, f"[{', '.join(targets)}]" if results_of(out) is out else targets[0], call, reads)
        )

    def _dispatch(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        operator, out = operator_of(op), op(*args, **kwargs)
        if not all(map(self.follows, operator.written(args, kwargs) if operator.may_write else ())):
            raise CannotTape
        is_new_memory = operator.is_factory or operator.name.startswith(("empty", "zeros", "new_empty"))
        if op in _VIEWS and self.follows(args[0]) and _is_same(out, args[0]):
            self._names[out] = self._names[args[0]]
        elif op in _RESHAPES and self.follows(args[0]):
            self._note_reshape(args[0], out)
        elif is_new_memory or any(map(self.follows, tensors_in((*args, *kwargs.values())))):
            self._note(*self._quickest(operator, args, out), kwargs, out)
        return out

    def _note_reshape(self, x: Tensor, out: Tensor) -> None:
        """A chain of reshapes of a contiguous tensor becomes one, or none. No view is insisted on."""
        name = self._names[x]
        source, shape = self._bases.get(name, (name, x.shape))
        if x.is_contiguous() and out.shape == shape:
            self._names[out] = source
        elif name in self._keys:
            self._note(Tensor.reshape, (x, out.shape), {}, out)
        else:
            new = self._variable(out)
            self._lines.append(_Line([new], new, f"{source}.reshape({self._text(out.shape, [])})", [source], True))
            if x.is_contiguous():
                self._bases[new] = source, shape
            else:
                self._mark_memory([out], [x])

    def _mark_memory(self, results: Sequence[Any], inputs: Sequence[Any]) -> None:
        for storage in {storage_of(x) for x in tensors_in(results)} - {None, *map(storage_of, tensors_in(inputs))}:
            storage.dropout_ext_tape = self._mark

    def _quickest(self, operator: Operator, args: tuple, out: Any) -> tuple[Any, Sequence[Any]]:
        """A function and its arguments that do the same as the call."""
        if (primitive := OPERATORS.get(operator.op)) is None:
            return _BINDINGS.get(operator.op, operator.run), args
        entry = ATTENTION_ALONE if primitive is ATTENTION else primitive.direct
        if primitive is NOISE and self.may_overwrite and out.stride() == args[0].stride():
            entry = NOISE_IN_PLACE
        return entry, primitive.complete(args)

    def function(self, results: list[Tensor]) -> Callable[..., list[Tensor]]:
        """Each variable is deleted after its last use, which frees its memory."""
        later: list[str] = []
        body = [f"return [{', '.join([self._text(x, later) for x in results])}]"]
        alive = set(later)
        for targets, pattern, call, reads, is_pure in reversed(self._lines):
            if is_pure and alive.isdisjoint(targets):
                continue
            if done := {*targets, *reads} - alive:
                body.append(f"del {', '.join(done)}")
            body.append(f"{pattern} = {call}")
            alive.update(reads)
        scope = self._scope.copy()
        exec("\n    ".join([f"def taped(root, first, {', '.join(self._parameters)}):", *reversed(body)]), scope)
        return scope.pop("taped")
