"""What a backend is given for DropConnect, and the buffers that its sums go to."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._keys import Key

# The gradients for x, the weight and the bias. Each is None if the factor that it needs was not given.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

# A GPU thread draws four masks at a time, and this many threads fill a large card.
_MASKS_IN_FLIGHT = 4 * 2**16
_LEAST_STEPS = 4


class Connections(NamedTuple):
    """dx::Connections. Backward takes ``x`` only for the parameters' gradients, and ``weight`` only for that of x."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    key: Key
    threshold: int
    gain: float
    rows: int
    in_features: int
    out_features: int

    @property
    def row_blocks(self) -> int:
        """The Philox blocks that mask the weights and the bias of one output for one row."""
        return self.in_features // 8 + 1


def gpu_slices(sums: int, steps: int) -> int:
    """Into how many slices to cut each of ``sums`` sums, to keep a GPU busy. It depends on the shapes alone."""
    return max(1, min(_MASKS_IN_FLIGHT // sums, steps // _LEAST_STEPS))


def new_partials(like: Tensor, slices: int, *shape: int) -> Tensor:
    return like.new_empty((slices, *shape), dtype=torch.promote_types(like.dtype, torch.float32))


def gradient_partials(call: Connections, grad_out: Tensor, sliced: bool) -> Gradients:
    def slices(owners: int, steps: int) -> int:
        return gpu_slices(owners * call.row_blocks, steps) if sliced else 1

    rows, columns, outputs = call.rows, call.in_features, call.out_features
    for_x = None if call.weight is None else new_partials(grad_out, slices(rows, outputs), rows, columns)
    if call.x is None:
        return for_x, None, None
    for_weight = new_partials(grad_out, slices(outputs, rows), outputs, columns)
    return for_x, for_weight, new_partials(grad_out, len(for_weight), outputs)


def total(partials: Tensor, dtype: torch.dtype) -> Tensor:
    # Detached, so that it is no view, which autograd would refuse to update in place.
    return (partials[0].data if len(partials) == 1 else partials.sum(0)).to(dtype)


def totals(partials: Gradients, dtype: torch.dtype) -> Gradients:
    for_x, for_weight, for_bias = (None if part is None else total(part, dtype) for part in partials)
    return for_x, for_weight, for_bias
