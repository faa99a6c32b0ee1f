"""`report`: where a model has dropout, and what this library would gain on it."""

import copy
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._convert import can_convert, converted, unconverted
from ._core.text import aligned
from ._core.torch_private import pytree
from ._patch import history, patch
from ._watch import (
    Choice,
    ModelCall,
    Visit,
    copy_of_tensor,
    dropout_switches,
    map_inputs,
    tensors_among,
    training_visits,
    unwrapped,
)
from .bench._memory import saved_bytes
from .bench._table import duration
from .bench._timing import Timing, time_interleaved

YES, OURS = "yes", "ours already"


class Site(NamedTuple):
    """A place where a training step drops something."""

    name: str
    kind: str
    rate: float | None  # None for a hand-written mask
    elements: int  # over all its calls in one forward pass
    convert: str  # "yes", "ours already", or why `convert` does not reach it
    patch: str  # the same for `patch`


class Step(NamedTuple):
    """One forward and backward pass."""

    seconds: float
    saved_bytes: int  # for backward, without the parameters


@dataclass(frozen=True, repr=False)
class Report:
    sites: tuple[Site, ...]
    steps: Mapping[str, Step]  # "stock", "converted", "patched" and, if it can be switched off alone, "no dropout"

    def reach(self, way: str) -> float:
        """The share of the dropped elements that run on our kernels under ``"convert"`` or ``"patch"``."""
        reached = sum(site.elements for site in self.sites if getattr(site, way) in (YES, OURS))
        return reached / max(1, sum(site.elements for site in self.sites))

    def __repr__(self) -> str:
        if not self.sites:
            return "No dropout runs in a training step of this model on these inputs."
        sites = [
            (name, kind, "" if rate is None else f"{rate:g}", f"{elements:,}", *reach)
            for name, kind, rate, elements, *reach in self.sites
        ]
        total = "all", "", "", f"{sum(site.elements for site in self.sites):,}"
        sites.append((*total, f"{self.reach('convert'):.0%}", f"{self.reach('patch'):.0%}"))
        steps = [
            (name, duration(seconds), f"{self.steps['stock'].seconds / seconds:.2f}x", f"{saved / 1e6:,.2f} MB")
            for name, (seconds, saved) in self.steps.items()
        ]
        return "\n\n".join(
            [
                aligned([("site", "kind", "rate", "elements", "convert", "patch"), *sites]),
                aligned([("training step", "time", "speed-up", "saved for backward"), *steps]),
            ]
        )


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
    if visit.device != "cpu" and visit.kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return by_convert, "no: inside cuDNN"
    return by_convert, YES


def _sites(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[Site, ...]:
    sites: dict[str, Site] = {}
    for visit in training_visits(ModelCall(model, args, kwargs, Choice(stochastic_depth=True))):
        elements = visit.elements + (sites[visit.site].elements if visit.site in sites else 0)
        reach = _reach(visit, model.get_submodule(visit.path[-1]))
        sites[visit.site] = Site(visit.site or "the model", visit.kind, visit.rate, elements, *reach)
    return tuple(sites.values())


def _copy_of(model: nn.Module) -> nn.Module:
    # deepcopy refuses the weights that weight_norm and pruning compute, which the next call computes again anyway.
    values = (x for module in model.modules() for x in vars(module).values())
    return copy.deepcopy(model, {id(x): x.detach() for x in values if isinstance(x, Tensor) and x.grad_fn})


@contextmanager
def _generators_put_back(tensors: Iterable[Tensor]) -> Iterator[None]:
    with torch.random.fork_rng({x.device for x in tensors if x.is_cuda}), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            stack.callback(numpy.set_state, numpy.get_state(legacy=False))
        yield


@contextmanager
def _changed(settings: Iterable[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, name, value in settings:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def _without_dropout(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> list[tuple[nn.Module, str, Any]]:
    """The settings that switch dropout off. A rate goes before a flag, which may control more."""
    rates = {nn.Dropout: "p", nn.AlphaDropout: "p", nn.RNNBase: "dropout", nn.MultiheadAttention: "dropout"}
    switches = dropout_switches(ModelCall(model, args, kwargs, Choice(stochastic_depth=True))) or ()
    settings = []
    for module in model.modules():
        if rate := next((rate for kind, rate in rates.items() if isinstance(module, kind)), None):
            settings.append((module, rate, 0.0))
        if module in switches and not isinstance(module, nn.RNNBase):  # cuDNN has a backward only in training mode
            settings.append((module, "training", False))
    return settings


def _module_calls(model: nn.Module, step: Callable[[], object]) -> int:
    calls: list[None] = []
    with ExitStack() as stack:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                stack.enter_context(module.register_forward_pre_hook(lambda *_: calls.append(None)))
        step()
    return len(calls)


def _forward(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    learns = any(parameter.requires_grad for parameter in model.parameters())

    def own_copy(x: Tensor) -> Tensor:
        needs_grad = x.requires_grad or (not learns and x.is_floating_point())
        return copy_of_tensor(copy_of_tensor(x.detach()).requires_grad_()) if needs_grad else copy_of_tensor(x)

    torch.clear_autocast_cache()
    args, kwargs = map_inputs((args, kwargs), own_copy)
    return model(*args, **kwargs)


def training_step(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    model.zero_grad()
    out = _forward(model, args, kwargs)
    loss = out.get("loss") if isinstance(out, Mapping) else None
    ends = [x for x in pytree.tree_leaves(out if loss is None else loss) if getattr(x, "requires_grad", False)]
    if not ends:
        raise ValueError(f"the model returns a {type(out).__name__} in which no tensor requires grad")
    torch.autograd.backward(ends, [torch.ones_like(x) for x in ends])


def _steps(
    model: nn.Module, args: tuple, kwargs: dict[str, Any], seconds: float
) -> tuple[dict[str, Step], dict[str, Timing]]:
    forward, step = partial(_forward, model, args, kwargs), partial(training_step, model, args, kwargs)
    contexts: dict[str, Callable[[], AbstractContextManager]] = {"stock": nullcontext}
    contexts |= {"converted": partial(converted, model), "patched": patch}
    with suppress(RuntimeError):  # the flag that runs some dropout does more besides
        off = partial(_changed, _without_dropout(model, args, kwargs))
        calls = _module_calls(model, step)
        with off():
            # With fewer calls, checkpointing has been switched off too.
            contexts |= {"no dropout": off} if _module_calls(model, step) >= calls else {}

    device = next(chain(model.parameters(), tensors_among((args, kwargs)), [torch.empty(0)])).device
    steps, timings = {}, time_interleaved(dict.fromkeys(contexts, step), device, seconds, contexts)
    for name, timing in timings.items():
        with contexts[name]():
            steps[name] = Step(timing.seconds, saved_bytes(forward, without=model.parameters()))
    return steps, timings


def measured(model: nn.Module, args: tuple, kwargs: dict[str, Any], seconds: float) -> tuple[Report, dict[str, Timing]]:
    """`report`, with about this long for the timing of each kind of step."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has to be an nn.Module, but got {type(model).__name__}")
    if history.open_patches:
        raise RuntimeError(
            "report times PyTorch's own dropout too, so call it before dx.patch() or after the patch ends"
        )
    tensors = [*model.parameters(), *tensors_among((args, kwargs))]
    with _generators_put_back(tensors), torch.inference_mode(False), torch.enable_grad():
        own = unconverted(_copy_of(unwrapped(model))).train()
        sites = _sites(own, args, kwargs)
        steps, timings = _steps(own, args, kwargs, seconds) if sites else ({}, {})
        return Report(sites, steps), timings


def report(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Says whether this library is worth it for a model: print the result.

    It lists each dropout site, and whether `convert` and `patch` reach it. Then it times a training step: stock,
    converted, patched and with no dropout. All of that runs on a copy of the model, for a few dozen steps. The model,
    its gradients, the inputs and the generators stay as they were.

    Args:
        model: Any module. Backward starts from its output's ``loss`` if there is one, and else from the whole output.
        args, kwargs: One batch of inputs, of the size that you train on.

    Returns:
        A report with ``sites`` (each has a name, kind, rate and number of elements) and ``steps``.

    Example:
        >>> report = dx.report(torch.nn.TransformerEncoderLayer(16, 2, 32), torch.randn(10, 2, 16))
        >>> [site.name for site in report.sites]
        ['self_attn:attention', 'dropout1', 'dropout', 'dropout2']
    """
    return measured(model, args, kwargs, 0.25)[0]
