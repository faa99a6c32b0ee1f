"""Computes only the part of a tensor that is read, such as the one token that a transformer's classifier takes."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops.noise import NOISE
from .batching import Slot, Step

aten = torch.ops.aten


class _Part(NamedTuple):
    dim: int  # counted from the end, as broadcasting does
    start: int
    length: int

    def shape_of(self, whole: Any) -> torch.Size:
        sizes = list(whole)
        sizes[self.dim] = self.length
        return torch.Size(sizes)

    def cuts(self, x: Any) -> bool:
        """False for an argument that is broadcast along the dimension."""
        return isinstance(x, (Slot, Tensor)) and len(x.shape) >= -self.dim and x.shape[self.dim] > 1


def _part_taken(step: Step) -> _Part | None:
    if step.op not in (aten.select.int, aten.slice.Tensor) or step.kwargs or len(step.args) < 3:
        return None
    x, dim, start, *rest = step.args
    positions = range(x.shape[dim])
    taken = positions[start:][:1] if step.op is aten.select.int else positions[slice(start, *(rest or [None]))]
    is_part = 0 < len(taken) < len(positions) and taken.step == 1
    return _Part(dim % len(x.shape) - len(x.shape), taken.start, len(taken)) if is_part else None


def _inputs_to_cut(step: Step, part: _Part) -> list[int]:
    """The positions of the arguments of which that part gives the same part of the result. Empty if there are none."""
    if step.writes or step.seen or any(isinstance(x, (Slot, Tensor)) for x in step.kwargs.values()):
        return []
    if step.op is NOISE.operator:
        return [0] if step.stream and not any(step.args[6:]) else []
    if step.stream:
        return []
    if step.name in ("linear", "layer_norm") and step.reads == step.args[:1]:
        return [0] if -part.dim > (1 if step.name == "linear" else len(step.args[1])) else []
    is_alias = step.op is aten.slice.Tensor and step.args[0].shape == step.results[0].shape  # type: ignore[union-attr]
    if is_alias or step.op is aten.alias.default or torch.Tag.pointwise in getattr(step.op, "tags", ()):
        return [index for index, x in enumerate(step.args) if part.cuts(x)]
    return []


def _plan(steps: list[Step], outputs: list[Slot]) -> dict[Slot, _Part]:
    """The results that need only be computed in part."""
    wanted: dict[Any, _Part | None] = dict.fromkeys(outputs)  # None is the whole
    plan: dict[Any, _Part] = {}
    for step in reversed(steps):
        part, cut = _part_taken(step), [0]
        if part is None and len(step.results) == 1 and (part := wanted.get(result := step.results[0])):
            cut = _inputs_to_cut(step, part)
            plan |= {result: part} if cut else {}
        for slot in step.reads:
            own = part if all(index in cut for index, x in enumerate(step.args) if x is slot) and cut else None
            wanted[slot] = own if wanted.get(slot, own) == own else None
    return plan


def narrowed(steps: list[Step], outputs: list[Slot]) -> list[Step]:
    if not any(map(_part_taken, steps)):
        return steps
    plan, parts, result = _plan(steps, outputs), dict[Slot, Slot](), []

    def part_of(x: Slot | Tensor, part: _Part) -> Any:
        if isinstance(x, Tensor):
            return x.narrow(*part)
        if x in parts:
            return parts[x]
        view = Slot(part.shape_of(x.shape), 0, x.dtype)
        result.append(Step(aten.slice.Tensor, [x, part.dim, part.start, part.start + part.length], {}, [view]))
        return view

    for step in steps:
        if (taken := _part_taken(step)) and step.args[0] in parts:
            step = replace(step, args=[parts[step.args[0]], taken.dim, 0])
        elif step.results and (whole := step.results[0]) in plan:
            part, cut = plan[whole], _inputs_to_cut(step, plan[whole])
            args = [part_of(x, part) if index in cut else x for index, x in enumerate(step.args)]
            if step.op is NOISE.operator:  # its mask is a window on that of the whole
                starts = part._replace(length=part.start).shape_of([0] * len(whole.shape))
                args[7] = (*whole.shape, *starts)
            parts[whole] = Slot(
                part.shape_of(whole.shape), whole.nbytes // whole.shape[part.dim] * part.length, whole.dtype
            )
            step = replace(step, args=args, results=[parts[whole]])
            if step.op is aten.slice.Tensor:
                step = replace(step, op=aten.alias.default, args=args[:1])
        result.append(step)
    return result
