"""Runs a differentiable computation a chunk at a time, in the memory of one chunk in both passes.

A checkpoint for each chunk would bound the live tensors too. But it records a graph, whose small nodes land between
the chunks' large tensors, and the C allocator then cannot reuse the gaps: the process grows as if nothing were freed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

from .._core.torch_private import inside_transform

# Takes a chunk's number, its rows of the first tensor, and the other tensors whole.
Work = Callable[..., tuple[Tensor, ...]]


class _UsesOtherTensors(Exception):
    """The work depends on a tensor that needs a gradient but is not among its arguments."""


def _added(totals: list[Tensor], parts: Sequence[Tensor], rows: slice, length: int) -> list[Tensor]:
    totals = totals or [part.new_zeros((length, *part.shape[1:])) for part in parts]
    for total, part in zip(totals, parts, strict=True):
        total[rows] += part
    return totals


def _total(work: Work, chunks: Sequence[slice], first: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    totals: list[Tensor] = []
    for number, rows in enumerate(chunks):
        totals = _added(totals, work(number, first[rows], *others), rows, len(first))
    return tuple(totals)


class _Surroundings:
    """The autocast setting and the random state of the forward pass, which backward has to repeat."""

    def __init__(self, x: Tensor) -> None:
        self.kind = "cpu" if x.is_meta else x.device.type
        self.autocast = torch.get_autocast_dtype(self.kind), torch.is_autocast_enabled(self.kind)
        self.cpu_state, (self.devices, self.device_states) = torch.get_rng_state(), get_device_states(x)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with torch.random.fork_rng(self.devices, device_type=self.kind):
            torch.set_rng_state(self.cpu_state)
            if self.devices:
                set_device_states(self.devices, self.device_states, device_type=self.kind)
            yield


class _Recomputed(Function):
    @staticmethod
    def forward(ctx: Any, work: Work, chunks: Sequence[slice], *tensors: Tensor) -> tuple[Tensor, ...]:
        def checked(*arguments: Any) -> tuple[Tensor, ...]:
            with torch.enable_grad():
                parts = work(*arguments)
            if any(part.requires_grad for part in parts):
                raise _UsesOtherTensors
            return parts

        ctx.work, ctx.chunks, ctx.surroundings = work, chunks, _Surroundings(tensors[0])
        ctx.save_for_backward(*tensors)
        return _total(checked, chunks, *(tensor.detach() for tensor in tensors))

    @staticmethod
    def backward(ctx: Any, *grad_outs: Tensor) -> tuple[Tensor | None, ...]:
        first, *others = ctx.saved_tensors
        wanted = [index for index, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        totals: dict[int, list[Tensor]] = {}
        again, surroundings = torch.is_grad_enabled(), ctx.surroundings
        with surroundings.restored():
            for number, rows in enumerate(ctx.chunks):
                with torch.enable_grad(), torch.autocast(surroundings.kind, *surroundings.autocast):
                    # Views keep each input's gradient apart, even if one input was computed from another.
                    inputs = [first[rows], *(tensor.view_as(tensor) for tensor in others)]
                    parts = ctx.work(number, *inputs)
                used = [index for index, part in enumerate(parts) if part.requires_grad]
                gradients = torch.autograd.grad(
                    [parts[index] for index in used],
                    [inputs[index] for index in wanted],
                    [grad_outs[index][rows] for index in used],
                    create_graph=again,
                    allow_unused=True,
                )
                for index, gradient in zip(wanted, gradients, strict=True):
                    if gradient is not None and index == 0:
                        totals[0] = _added(totals.get(0, []), [gradient], rows, len(first))
                    elif gradient is not None:
                        totals[index] = [totals[index][0].add_(gradient) if index in totals else gradient.clone()]
        return None, None, *(totals[index][0] if index in totals else None for index in range(1 + len(others)))


def in_chunks(work: Work, chunks: Sequence[slice], first: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """Calls ``work(number, first[rows], *others)`` for each chunk, and adds its results to those rows of the totals.

    Backward calls ``work`` again, so it has to give the same result for the same state of the default generator.
    """
    if len(chunks) == 1:
        return work(0, first[chunks[0]], *others)
    if not torch.is_grad_enabled() or inside_transform() or is_compiling():
        return _total(work, chunks, first, *others)
    try:
        return _Recomputed.apply(work, chunks, first, *others)
    except _UsesOtherTensors:  # only a recorded graph can reach those
        return _total(lambda *arguments: checkpoint(work, *arguments, use_reentrant=False), chunks, first, *others)
