"""Where a training step drops something, and how to switch that off."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import nn

from .._convert import can_convert
from .._core.torch_private import inside_backward
from .._watch import Choice, ModelCall, Visit, copy_of_tensor, dropout_switches, map_inputs, training_visits
from .._watch.recurrent import RECURRENT
from ..modules._held_rates import parts_of

YES, OURS = "yes", "ours already"

# The name of a module in the model, and a call of it.
Calls = list[tuple[str, ModelCall]]


class Site(NamedTuple):
    """A place where a training step drops something."""

    name: str
    kind: str
    rate: float | None  # None for a hand-written mask
    elements: int  # over all its calls in one forward pass
    convert: str  # "yes", "ours already", or why `convert` does not reach it
    patch: str  # the same for `patch`


def call_of(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> ModelCall:
    return ModelCall(module, args, kwargs, Choice(stochastic_depth=True))


def outermost_calls(model: nn.Module, step: Callable[[], object]) -> Calls:
    """The calls that the step itself makes of the model or of its parts, with copies of their inputs."""
    calls: Calls = []
    names, running = {module: name for name, module in model.named_modules()}, list[nn.Module]()

    def enter(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if not (running or inside_backward()):
            calls.append(
                (names[module], call_of(module, *map_inputs((args, kwargs), lambda x: copy_of_tensor(x.detach()))))
            )
        running.append(module)

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))
        step()
    return calls


def _reach(visit: Visit, owner: nn.Module) -> tuple[str, str]:
    """Whether `convert` and `patch` reach the site, or why not."""
    if visit.operator == "dropout_ext":
        return OURS, OURS
    if visit.rate is None:
        return ("no: a hand-written mask",) * 2
    by_convert = YES if can_convert(owner) else "no: not a plain dropout module"
    if visit.operator == "native_dropout":
        return by_convert, "no: it calls a kernel directly"
    if visit.device != "cpu" and visit.kind == "attention":
        return by_convert, "no: fused into GPU attention"
    if visit.device != "cpu" and visit.kind in RECURRENT:
        return by_convert, "no: inside cuDNN"
    return by_convert, YES


def sites_of(calls: Calls) -> tuple[Site, ...]:
    sites: dict[str, Site] = {}
    for prefix, call in calls:
        for visit in training_visits(call):
            name = f"{prefix}.{visit.site}".replace(".:", ":").strip(".") or "the model"
            if prefix and visit.site == f":{visit.kind}" and not parts_of(call.model):
                name = prefix  # as it is named when its parent is called
            elements = visit.elements + (sites[name].elements if name in sites else 0)
            reach = _reach(visit, call.model.get_submodule(visit.path[-1]))
            sites[name] = Site(name, visit.kind, visit.rate, elements, *reach)
    return tuple(sites.values())


def settings_without_dropout(model: nn.Module, calls: Calls) -> Iterable[tuple[nn.Module, str, Any]]:
    """Attributes and their values. A rate goes before a flag, which may control more."""
    rates = {nn.Dropout: "p", nn.AlphaDropout: "p", nn.RNNBase: "dropout", nn.MultiheadAttention: "dropout"}
    switches = {module for _, call in calls for module in dropout_switches(call) or ()}
    for module in model.modules():
        if rate := next((rate for kind, rate in rates.items() if isinstance(module, kind)), None):
            yield module, rate, 0.0
        if module in switches and not isinstance(module, nn.RNNBase):  # cuDNN has a backward only in training mode
            yield module, "training", False
