"""How a call finds its plan. The part that runs on every call is in csrc/entry/.

A *planner* is a Python function that checks a call and works out all that does not change from one such call to the
next. Its *entry* is called in its place, and keeps each `Plan` under the call's *signature*: the type, dtype, device,
shape, strides and dispatch keys of each tensor, the state of the thread, and the value of each other argument. Keys,
generators and rates strictly between 0 and 1 are left out, so a planner must not depend on their values.

For each call the entry checks the tensors' storages, makes the key ready, and runs the plan. If a planner returns
anything but a plan, that is the call's result, and nothing is kept.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _entry
from . import torch_private

RATES = ("p", "std", "dropout_p")

forget_plans = _entry.forget_plans
check_storage = _entry.check_storage


class Plan(NamedTuple):
    """What to do for calls with one signature. It must hold no tensor."""

    run: Callable[..., Any]  # takes the call's arguments, with a key that a kernel can read
    record: Callable[..., Any] | None  # if given, it is called instead, as ``record((run, key, *options), *tensors)``
    tensors: int  # how many arguments come before the key
    checked: int  # how many of the first arguments have their storage checked
    takes_key: bool


class Entry:
    """The entry of a planner that takes an operator's arguments, all by position."""

    def __init__(self, planner: Callable[..., Any], names: Sequence[str], source: int) -> None:
        self.planner, self.source, self.rate = planner, source, names.index("p") if "p" in names else -1
        self.enter = _entry.make_entry(planner, tuple(names), len(names), {}, self.rate, (source,) * (source >= 0))


class Deferred(NamedTuple):
    """A call that a function hands back as its last step, for the function's own entry to make.

    If the operands' tensors are exactly the function's own, the next call with that signature skips the function. So a
    function that warns, or reads a setting that no signature holds, has to return the `completed` call instead.
    """

    entry: Entry
    operands: tuple
    output: int | None  # picks one of several results


def defer(entry: Entry, *operands: Any, output: int | None = None) -> Any:
    return Deferred(entry, operands, output)


def completed(result: Any) -> Any:
    if type(result) is not Deferred:
        return result
    out = result.entry.enter(*result.operands)
    return out if result.output is None else out[result.output]


def entry_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """The entry of a function that may return a `Deferred` call. It takes the function's arguments."""
    parameters = inspect.signature(function).parameters.values()
    names = tuple(each.name for each in parameters)
    positional = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    rate = next(index for index, name in enumerate(names) if name in RATES)
    sources = tuple(index for index, name in enumerate(names) if name == "generator")
    return _entry.make_entry(function, names, positional, defaults, rate, sources)


def converting(run: Callable[..., Any], *converters: Callable[[Tensor], Tensor] | None) -> Callable[..., Any]:
    """``run``, with each of its first arguments passed through its converter, if it has one."""
    if not any(converters):
        return run

    def converted(*arguments: Any) -> Any:
        tensors = [x if convert is None else convert(x) for convert, x in zip(converters, arguments, strict=False)]
        return run(*tensors, *arguments[len(tensors) :])

    return converted


# What these return goes into each signature. Without one of them, no signature is complete and no plan is kept.
_state: tuple = (
    torch.is_grad_enabled,
    torch_private.count_dispatch_modes,
    torch_private.has_function_mode,
    partial(getattr, forward_ad, "_current_level", None),
)
if not torch_private.has(*_state, torch_private.TensorGuards):
    _state = (object,)
_entry.set_up_entries(Plan, Deferred, torch_private.tensor_guard, _state)
