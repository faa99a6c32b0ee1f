"""Rewrites a record so that it runs faster at the same precision.

Every sample meets the same weights, so work on them is done once.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from ..._ops.attention import ATTENTION, Options
from ..._ops.noise import NOISE
from ..._watch.operators import operator_of, storage_of, tensors_in
from .batching import Instruction, Slot

aten = torch.ops.aten

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
# Their results are always new memory.
_ALLOCATING = {
    *_CONVOLUTIONS,
    *("conv_transpose2d", "linear", "packed_linear", "batch_norm", "layer_norm", "max_pool2d", "matmul"),
    *("relu", "gelu", "silu", "tanh", "sigmoid", "add", "mul", "softmax", "noise"),
}
_HAVE_A_FORM_IN_PLACE = ("relu", "gelu", "silu", "tanh", "sigmoid", "add", "mul")
# Smaller weights do not repay the higher fixed cost of a packed call, and fewer rows do not repay the packing.
_LEAST_WEIGHTS, _LEAST_ROWS = 2**15, 128
# oneDNN keeps up to a megabyte for each number of rows that it has met, so it gets blocks of these sizes only.
_BLOCK_ROWS = (*(2**power for power in range(12, 3, -1)), *range(15, 0, -1))


class Weights:
    """Does the work on weights, for records that will meet this many samples."""

    def __init__(self, samples: float, model: Iterable[Tensor] = ()) -> None:
        """Results for the tensors of ``model`` are kept, so that records share them. Those must not change."""
        self.samples, self._results = samples, dict[tuple, Tensor]()
        self.storages = {storage_of(x) for x in model} - {None}

    def derived(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if not (self.storages and all(storage_of(x) in self.storages for x in tensors_in(arguments))):
            return function(*arguments)
        facts = [(x.data_ptr(), x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in arguments]
        if (name := (function, *facts)) not in self._results:
            result = self._results[name] = function(*arguments)
            self.storages |= {storage_of(result)} - {None}
        return self._results[name]

    def holds(self, x: Tensor) -> bool:
        return storage_of(x) in self.storages or (x.is_mkldnn and any(x is y for y in self._results.values()))


def needed(steps: list[Instruction], outputs: list[Slot]) -> list[Instruction]:
    """The steps that reach an output, or whose results Python may have looked at."""
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if step.writes or step.line is not None or not wanted.isdisjoint(step.results):
            wanted.update(step.reads)
            kept.append(step)
    return kept[::-1]


def _scale(variance: Tensor, eps: float, gain: Tensor | None) -> Tensor:
    return (variance + eps).rsqrt() * (1 if gain is None else gain)


def _scaled(weight: Tensor, scale: Tensor) -> Tensor:
    return weight * scale.view(-1, *[1] * (weight.dim() - 1))


def _channels_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def _folded_norm(layer: Instruction, norm: Instruction, weights: Weights) -> Instruction | None:
    """A convolution or a linear layer with the batch norm that follows it in its weights."""
    if norm.name != "batch_norm" or layer.name not in (*_CONVOLUTIONS, "linear"):
        return None
    named = operator_of(norm.op).bind(tuple(norm.args), norm.kwargs)
    if named["training"] or len(layer.reads) != 1 or len(norm.reads) != 1 or type(layer.args[0]) is not Slot:
        return None
    x, weight, bias, *rest = layer.args + [None] * (3 - len(layer.args))
    gain, shift, mean, variance = (named[name] for name in ("weight", "bias", "running_mean", "running_var"))
    is_batched = len(x.shape) == weight.dim()  # or else dimension 1 does not hold the channels
    # 16-bit weights would be rounded a second time.
    if not is_batched or weight.itemsize < 4 or weight.layout != torch.strided or variance.dtype != weight.dtype:
        return None
    scale = weights.derived(_scale, variance, named["eps"], gain)
    bias = ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)
    return replace(layer, args=[x, weights.derived(_scaled, weight, scale), bias, *rest], results=norm.results)


def _with_constant_inputs_done(layer: Instruction, cat: Instruction | None) -> list[Instruction]:
    """A layer on a sampled tensor that is joined to constants, as in a U-Net, takes the constants' share once."""
    if cat is None or layer.name not in (*_CONVOLUTIONS, "linear") or len(layer.reads) != 1 or len(cat.reads) != 1:
        return [layer]
    joined, weight, bias, *rest = layer.args + [None] * (3 - len(layer.args))
    (x,), (result,), parts, dim = cat.reads, layer.results, cat.args[0], (*cat.args[1:], 0)[0] % len(joined.shape)
    is_linear, has_groups = (
        layer.name == "linear",
        operator_of(layer.op).bind(tuple(layer.args), {}).get("groups", 1) != 1,
    )
    if dim != (len(x.shape) - 1 if is_linear else len(x.shape) - weight.dim() + 1) or has_groups or weight.dim() < 2:
        return [layer]
    # 16-bit results would be rounded a second time.
    is_plain = weight.itemsize >= 4 and weight.layout == torch.strided and result is not None
    if not is_plain or len(parts) < 2 or any(part.dtype != weight.dtype or 0 in part.shape for part in parts):
        return [layer]
    weights = list(weight.split([part.shape[dim] for part in parts], 1))
    own = weights.pop(next(index for index, part in enumerate(parts) if part is x)).contiguous()
    constant = layer.op(torch.cat([part for part in parts if part is not x], dim), torch.cat(weights, 1), bias, *rest)
    if layer.name == "conv2d" and constant.dim() == 4:
        constant = constant.contiguous(memory_format=torch.channels_last)
    share = Slot(result.shape, result.nbytes, result.dtype)  # type: ignore[union-attr]
    return [
        replace(layer, args=[x, own, None, *rest], results=[share]),
        Instruction(aten.add_.Tensor, [share, constant], {}, [result]),
    ]


@cache
def prefers_onednn() -> bool:
    """On AMD's processors PyTorch's BLAS leaves AVX-512 unused, and oneDNN does not. Elsewhere the BLAS is as fast."""
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return is_wide and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def packed_linear(count: int, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    rest, parts = x.reshape(-1, x.shape[-1]).contiguous(), []
    while len(rest):
        rows = next(size for size in _BLOCK_ROWS if size <= len(rest))
        parts.append(torch_private.onednn_linear(rest[:rows], weight, bias))
        rest = rest[rows:]
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(*x.shape[:-1], -1)


def prepared(step: Instruction, weights: Weights) -> Instruction:
    """The step with its weight laid out for the fastest kernel."""
    if (
        step.name not in ("linear", "conv2d", "conv_transpose2d")
        or len(step.reads) != 1
        or step.args[0] != step.reads[0]
    ):
        return step
    x, weight, *rest = step.args
    if not (weight.is_cpu and weight.layout == torch.strided):
        return step
    if step.name != "linear":
        # A convolution's output follows its weight's layout, and pooling is ten times as fast with channels last.
        return replace(step, args=[x, weights.derived(_channels_last, weight), *rest])
    (bias,) = rest or [None]
    is_plain = weight.dim() == 2 and (bias is None or bias.dim() < 2) and all(x.shape)
    rows = weights.samples * prod(x.shape[:-1])
    is_worth_it = weight.numel() >= _LEAST_WEIGHTS and rows >= _LEAST_ROWS and weight.dtype == torch.float32
    if not (is_plain and is_worth_it and torch.backends.mkldnn.enabled and prefers_onednn()):
        return step
    # oneDNN ignores the strides and the size of a bias.
    bias = None if bias is None else bias.expand(len(weight)).contiguous()
    return replace(step, op=packed_linear, args=[x, weights.derived(torch_private.onednn_weight, weight), bias])


def _in_place(step: Instruction) -> Instruction:
    """For a step whose first argument nothing else reads, so that its result stays in the cache."""
    x, result = step.args[0], next(iter(step.results), None)
    if step.op is NOISE.operator and step.stream:
        return replace(step, kwargs={"overwrite": True})
    if step.name in _HAVE_A_FORM_IN_PLACE and result and (x.shape, x.dtype) == (result.shape, result.dtype):
        twin = getattr(aten, f"{step.name}_")
        if len(x.shape) and (overload := step.op.__name__.partition(".")[2]) in twin.overloads():
            return replace(step, op=getattr(twin, overload))
    return step


def _with_heads_inside(steps: list[Instruction], readers: Counter) -> list[Instruction]:
    """Attention writes its output in the order in which the model then joins the heads, which spares a copy."""
    only_reader = {slot: index for index, step in enumerate(steps) for slot in step.reads if readers[slot] == 1}
    for index, step in enumerate(steps := steps.copy()):
        if step.op is not ATTENTION.operator or (out := step.results[0]) not in only_reader or len(out.shape) != 4:
            continue
        swap = steps[only_reader[out]]
        if swap.op is aten.reshape.default and (same := swap.results[0]) in only_reader and same.shape == out.shape:
            swap = steps[only_reader[same]]
        if swap.op is aten.transpose.int and {dim % 4 for dim in swap.args[1:]} == {1, 2}:
            options = Options(*step.args[4:])._replace(order=(0, 2, 1, 3))
            steps[index] = replace(step, args=[*step.args[:4], *options])
            if (at := only_reader.get(swap.results[0])) and steps[at].op is aten.clone.default:  # type: ignore[arg-type]
                steps[at] = replace(steps[at], op=aten.alias.default, kwargs={})
    return steps


def optimised(steps: list[Instruction], outputs: list[Slot], weights: Weights) -> list[Instruction]:
    readers = Counter([*outputs, *(slot for step in steps for slot in step.reads)])
    result: list[Instruction] = []
    spare: dict[Slot, int] = {}  # new memory with one reader, and the position of the step that makes it
    for step in _with_heads_inside(steps, readers):
        maker = spare.get(step.args[0]) if step.args and type(step.args[0]) is Slot else None
        if maker is not None and (folded := _folded_norm(result[maker], step, weights)):
            result[maker] = folded
            if (made := step.results[0]) and readers[made] == 1:
                spare[made] = maker
            continue
        if step.results and step.name in _ALLOCATING and (made := step.results[0]) and readers[made] == 1:
            spare[made] = len(result)
        result.append(step if maker is None else _in_place(step))
    cats = {step.results[0]: step for step in result if step.op is aten.cat.default and readers[step.results[0]] == 1}  # type: ignore[index]
    if cats:
        inputs = (step.args[0] if step.args and type(step.args[0]) is Slot else None for step in result)
        split = map(_with_constant_inputs_done, result, map(cats.get, inputs))
        result = needed([step for steps in split for step in steps], outputs)
    return [prepared(step, weights) for step in result]
