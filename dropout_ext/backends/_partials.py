"""The buffers that DropConnect's kernels write their sums to."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._interface import Connections, Gradients

# A GPU thread draws four masks at a time, and 2^16 threads fill a large card.
_MASKS_IN_FLIGHT = 4 * 2**16
_LEAST_STEPS = 4


class Partials(NamedTuple):
    """dx::Partials: a result as ``slices`` terms, one after another along dimension 0."""

    terms: Tensor
    slices: int

    def total(self, dtype: torch.dtype) -> Tensor:
        out = self.terms if self.slices == 1 else self.terms.unflatten(0, (self.slices, -1)).sum(0)
        return out if out.dtype == dtype else out.to(dtype)


GradientPartials = tuple[Partials | None, Partials | None, Partials | None]


def gpu_slices(sums: int, steps: int) -> int:
    """Into how many slices to cut each of ``sums`` sums, to keep a GPU busy. It depends on the shapes alone."""
    return max(1, min(_MASKS_IN_FLIGHT // sums, steps // _LEAST_STEPS))


def new_partials(like: Tensor, slices: int, length: int, *shape: int) -> Partials:
    wide = torch.float64 if like.dtype == torch.float64 else torch.float32
    return Partials(like.new_empty((slices * length, *shape), dtype=wide), slices)


def gradient_partials(call: Connections, grad_out: Tensor, sliced: bool) -> GradientPartials:
    rows, columns, outputs = call.rows, call.in_features, call.out_features
    for_x = for_weight = for_bias = None
    if call.weight is not None:
        for_x = new_partials(grad_out, gpu_slices(rows * call.row_blocks, outputs) if sliced else 1, rows, columns)
    if call.x is not None:
        slices = gpu_slices(outputs * call.row_blocks, rows) if sliced else 1
        for_weight, for_bias = new_partials(grad_out, slices, outputs, columns), new_partials(grad_out, slices, outputs)
    return for_x, for_weight, for_bias


def totals(partials: GradientPartials, dtype: torch.dtype) -> Gradients:
    for_x, for_weight, for_bias = partials
    return for_x and for_x.total(dtype), for_weight and for_weight.total(dtype), for_bias and for_bias.total(dtype)
