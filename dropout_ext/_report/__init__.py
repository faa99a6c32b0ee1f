"""`report` and `report_step`: where a model has dropout, and what this library would gain on it."""

import copy
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._convert import unconverted
from .._core.text import aligned
from .._patch import history, overrides
from .._watch import tensors_among, unwrapped
from ..bench._table import duration
from ..bench._timing import Ratio, Timing, ratio
from .sites import OURS, YES, Site, call_of, outermost_calls, sites_of
from .steps import eager_code, time_steps, training_step

# For the first seven rounds of each way, if its step is quick enough.
_SECONDS = 0.25
_ADVICE = {
    "patch": "Use dx.patch(): it is {} as fast as stock.",
    "convert": "Use dx.convert(model): it is {} as fast as stock, and dx.patch() is not clearly better.",
    "neither": "Use neither: no way was clearly faster than stock.",
}


class Step(NamedTuple):
    """One forward and backward pass."""

    seconds: float
    saved_bytes: int  # for backward, without the parameters


@dataclass(frozen=True, repr=False)
class Report:
    sites: tuple[Site, ...]
    steps: Mapping[str, Step]  # "stock", "converted", "patched" and, if it can be switched off alone, "no dropout"
    timings: Mapping[str, Timing] | None = None  # of the same steps; reports from before 0.3.0 lack them

    def reach(self, way: str) -> float:
        """The share of the dropped elements that run on our kernels under ``"convert"`` or ``"patch"``."""
        reached = sum(site.elements for site in self.sites if getattr(site, way) in (YES, OURS))
        return reached / max(1, sum(site.elements for site in self.sites))

    def speedup(self, way: str, over: str = "stock") -> Ratio:
        """For names in ``steps``: the speed-up's ``value``, and the ``low`` and ``high`` that the noise allows."""
        timings = self.timings or {name: Timing(step.seconds, 0.0) for name, step in self.steps.items()}
        return ratio(timings[over], timings[way])

    @property
    def advice(self) -> str:
        """What to use on this model and device: ``"patch"``, ``"convert"`` or ``"neither"``."""
        if not self.steps:
            return "neither"
        converted, patched = (self.speedup(way).low > 1 for way in ("converted", "patched"))
        if patched and (not converted or self.speedup("patched", "converted").low > 1):
            return "patch"
        return "convert" if converted else "neither"

    def _site_table(self) -> str:
        if not self.sites:
            return "No dropout runs in the calls that this step makes of the model."
        rows = [
            (name, kind, "" if rate is None else f"{rate:g}", f"{elements:,}", *reach)
            for name, kind, rate, elements, *reach in self.sites
        ]
        elements = f"{sum(site.elements for site in self.sites):,}"
        total = "all", "", "", elements, f"{self.reach('convert'):.0%}", f"{self.reach('patch'):.0%}"
        return aligned([("site", "kind", "rate", "elements", "convert", "patch"), *rows, total])

    def _speedup_text(self, way: str) -> str:
        if self.timings is None:
            return f"{self.speedup(way).value:.2f}x"
        if way == "stock":
            return ""
        is_stock = self.timings[way] is self.timings["stock"]
        return "no clear difference (nothing changes)" if is_stock else str(self.speedup(way))

    def __repr__(self) -> str:
        if not self.steps:
            return "No dropout runs in a training step of this model on these inputs. Use neither patch nor convert."
        rows = [
            (name, duration(seconds), self._speedup_text(name), f"{saved / 1e6:,.2f} MB")
            for name, (seconds, saved) in self.steps.items()
        ]
        gain = self.speedup("patched" if self.advice == "patch" else "converted").value
        advice = _ADVICE[self.advice].format(f"{gain:.2f} times")
        table = aligned([("training step", "time", "speed-up", "saved for backward"), *rows])
        return f"{self._site_table()}\n\n{table}" + (f"\n\n{advice}" if self.timings else "")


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


def measured(
    model: nn.Module,
    step: Callable[[nn.Module], object],
    inputs: tuple[tuple, dict[str, Any]] | None = None,
    seconds: float = _SECONDS,
    compile: bool = False,
) -> Report:
    """``inputs`` are the arguments with which the step calls the model, if they are known."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has to be an nn.Module, but got {type(model).__name__}")
    if history.open_patches:
        raise RuntimeError(
            "report times PyTorch's own dropout too, so call it before dx.patch() or after the patch ends"
        )
    tensors = [*model.parameters(), *model.buffers(), *tensors_among(inputs)]
    with (
        _generators_put_back(tensors),
        history.put_back(),
        overrides.removed(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        own = unconverted(_copy_of(unwrapped(model))).train()
        with eager_code():
            calls = [("", call_of(own, *inputs))] if inputs else outermost_calls(own, partial(step, own))
            if not calls:
                raise ValueError("the step never calls the model that it is given, or any module in it")
            sites = sites_of(calls)
        if inputs and not sites:
            return Report(sites, {})
        device = tensors[0].device if tensors else torch.empty(0).device
        timings, saved = time_steps(own, step, calls, device, seconds, compile)
        return Report(sites, {name: Step(timing.seconds, saved[name]) for name, timing in timings.items()}, timings)


def report(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Says whether this library is worth it for a model: print the result.

    It lists each dropout site, and whether `convert` and `patch` reach it. Then it times a training step: stock,
    converted, patched and with no dropout. That takes about two seconds or forty steps, and up to five seconds more
    on a noisy machine. It runs eagerly on a copy, so the model, the inputs, the generators, PyTorch's kernels and
    compiled code stay as they were. No other thread may run dropout meanwhile.

    Args:
        model: Any module. Backward starts from its output's ``loss`` if there is one, and else from the whole output.
        args, kwargs: One batch of inputs, of the size that you train on.

    Returns:
        A report with ``sites`` (each has a name, kind, rate and number of elements), ``steps``, ``speedup(way)``
        and ``advice``.

    Example:
        >>> report = dx.report(torch.nn.TransformerEncoderLayer(16, 2, 32), torch.randn(10, 2, 16))
        >>> [site.name for site in report.sites]
        ['self_attn:attention', 'dropout1', 'dropout', 'dropout2']
    """
    return measured(model, partial(training_step, args=args, kwargs=kwargs), (args, kwargs))


def report_step(model: nn.Module, step: Callable[[nn.Module], object], *, compile: bool = False) -> Report:
    """`report`, for a training step of your own.

    Args:
        model: Any module.
        step: Runs one training step on the module that it is given, which is a copy of ``model``. It is called a few
            dozen times, so it should keep to one batch, and change nothing but that copy.
        compile: Whether the step gets the copy under ``torch.compile``. Each way is then compiled once.

    Example:
        >>> def step(model):
        ...     model.zero_grad()
        ...     F.mse_loss(model(torch.ones(64, 16)), torch.zeros(64, 16)).backward()
        >>> dx.report_step(nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1)), step).sites[0].elements
        1024
    """
    if not callable(step):
        raise TypeError(f"step has to be a function of the model, but got {type(step).__name__}")
    return measured(model, step, compile=compile)
