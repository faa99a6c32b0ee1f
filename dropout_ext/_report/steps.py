"""Times a training step in each way: stock, converted, patched and with no dropout."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._compile.private import compiled_apart
from .._convert import can_convert, converted
from .._core.torch_private import pytree, stance
from .._patch import overrides
from .._watch import copy_of_tensor, map_inputs
from ..bench import Timing, saved_bytes, time_interleaved
from .sites import Calls, settings_without_dropout

# For more rounds, as a multiple of the time that the first ones were given for each way.
_PATIENCE = 20

Context = Callable[[], AbstractContextManager]


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Through containers, and through the attributes of objects such as distributions."""
    for leaf in pytree.tree_leaves(value):
        if id(leaf) not in seen:
            seen.add(id(leaf))
            if isinstance(leaf, Tensor):
                yield leaf
            elif not (callable(leaf) or isinstance(leaf, type(sys))):
                yield from _tensors_in(object.__getstate__(leaf), seen)


def training_step(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    """Forward and backward, on copies of the inputs."""
    learns = any(parameter.requires_grad for parameter in model.parameters())

    def own_copy(x: Tensor) -> Tensor:
        needs_grad = x.requires_grad or (not learns and x.is_floating_point())
        return copy_of_tensor(copy_of_tensor(x.detach()).requires_grad_()) if needs_grad else copy_of_tensor(x)

    model.zero_grad()
    torch.clear_autocast_cache()
    args, kwargs = map_inputs((args, kwargs), own_copy)
    out = model(*args, **kwargs)
    loss = out.get("loss") if isinstance(out, Mapping) else None
    if not (ends := [x for x in _tensors_in(out if loss is None else loss, set()) if x.requires_grad]):
        raise ValueError(f"the model returns a {type(out).__name__} in which no tensor requires grad")
    torch.autograd.backward(ends, [torch.ones_like(x) for x in ends])


@contextmanager
def _changed(settings: Iterable[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, name, value in settings:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def _module_calls(model: nn.Module, step: Callable[[], object]) -> int:
    calls: list[None] = []
    with ExitStack() as stack:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                stack.enter_context(module.register_forward_pre_hook(lambda *_: calls.append(None)))
        step()
    return len(calls)


def eager_code() -> AbstractContextManager:
    """Whatever is compiled in the model or in the step runs eagerly, and keeps its code."""
    return torch.compiler.set_stance("force_eager") if stance() else nullcontext()


def _ways(model: nn.Module, step: Callable[[nn.Module], object], calls: Calls) -> dict[str, Context]:
    ways: dict[str, Context] = {"stock": nullcontext, "converted": partial(converted, model)}
    ways["patched"] = overrides.patched
    with eager_code(), suppress(RuntimeError):  # the flag that runs some dropout does more besides
        off = partial(_changed, list(settings_without_dropout(model, calls)))
        count = _module_calls(model, partial(step, model))
        with off():
            # With fewer calls, checkpointing has been switched off too.
            ways |= {"no dropout": off} if _module_calls(model, partial(step, model)) >= count else {}
    return ways


def time_steps(
    model: nn.Module,
    step: Callable[[nn.Module], object],
    calls: Calls,
    device: torch.device,
    seconds: float,
    compile: bool,
) -> tuple[dict[str, Timing], dict[str, int]]:
    """The timing of each way, and the bytes that it saves for backward. Our kernels have to be out of the way."""
    names = list(ways := _ways(model, step, calls))
    if not any(map(can_convert, model.modules())):
        del ways["converted"]  # it is the stock model, so any difference would be noise
    steps = {name: partial(step, compiled_apart(model) if compile else model) for name in ways}
    with nullcontext() if compile else eager_code():
        timings, saved = time_interleaved(steps, device, seconds, ways, _PATIENCE * seconds), {}
        for name, way in ways.items():
            with way():
                saved[name] = saved_bytes(steps[name], without=model.parameters())
    timed_as = {name: name if name in ways else "stock" for name in names}
    return {name: timings[way] for name, way in timed_as.items()}, {name: saved[way] for name, way in timed_as.items()}
