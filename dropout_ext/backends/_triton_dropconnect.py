"""Launches the Triton kernels for DropConnect."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..kernels.dropconnect import dropconnect_gradient_kernel, dropconnect_kernel
from ..kernels.masked_matmul import masked_matmul_kernel, masked_outer_kernel
from ._interface import Connections, Gradients
from ._partials import gradient_partials, new_partials, totals
from ._triton_launch import key_arguments, start

# A tile is 16 masks by 32 blocks: four runs of Philox in flight for each of 128 threads.
_MASKS, _BLOCKS = 16, 32
# Narrow tiles spread few rows over more multiprocessors. Tensor cores take no side below 16.
_LEAST_SIDE, _STEP_BYTES, _OUTER_TILE = 16, 256, 64


def _noise(call: Connections) -> tuple:
    return *key_arguments(call.key)[:3], call.threshold, call.gain


def _dot_options(call: Connections, like: Tensor) -> dict[str, Any]:
    tf32 = like.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return {"TF32": tf32, "ROWS": max(_LEAST_SIDE, next_power_of_2(call.rows))}


class TritonDropConnect:
    def dropconnect(self, call: Connections) -> Tensor:
        assert call.x is not None
        out = new_partials(call.x, 1, call.rows, call.out_features)
        rows = 4 if call.rows >= 4 else 1
        programs = cdiv(call.rows, rows) * cdiv(call.out_features, _MASKS // rows)
        sizes = call.rows, call.out_features, call.in_features
        arguments = call.x, call.weight, call.bias, out.terms, *_noise(call), *sizes
        tile = {"ROWS": rows, "OUTPUTS": _MASKS // rows, "BLOCKS": _BLOCKS}
        start(dropconnect_kernel, (programs,), *arguments, **tile, num_warps=out.terms.element_size())  # 8 for float64
        return out.total(call.x.dtype)

    def dropconnect_backward(self, call: Connections, grad_out: Tensor) -> Gradients:
        partials = for_x, for_weight, for_bias = gradient_partials(call, grad_out, sliced=True)
        rows, outputs = call.rows, call.out_features
        for factors, out, last_column, axes in (
            (call.weight, for_x, None, (rows, outputs, outputs, 1)),
            (call.x, for_weight, for_bias and for_bias.terms, (outputs, rows, 1, outputs)),
        ):
            if out is not None:
                grid = cdiv(axes[0], _MASKS) * cdiv(call.row_blocks, _BLOCKS), out.slices
                arguments = grad_out, factors, out.terms, last_column, *_noise(call), *axes, call.in_features
                start(dropconnect_gradient_kernel, grid, *arguments, OWNERS=_MASKS, BLOCKS=_BLOCKS)
        return totals(partials, grad_out.dtype)

    def masked_matmul(self, call: Connections) -> Tensor:
        assert call.x is not None
        return self._through_weight(call, call.x, call.out_features, backward=False)

    def masked_matmul_backward(self, call: Connections, grad_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        grad_x = None if call.weight is None else self._through_weight(call, grad_out, call.in_features, backward=True)
        if call.x is None:
            return grad_x, None
        outputs, columns = call.out_features, call.in_features
        out = grad_out.new_empty(outputs, columns)
        programs = cdiv(outputs, _OUTER_TILE) * cdiv(columns, _OUTER_TILE)
        arguments = grad_out, call.x, out, *_noise(call), call.rows, outputs, columns
        start(masked_outer_kernel, (programs,), *arguments, **_dot_options(call, out), TILE=_OUTER_TILE)
        return grad_x, out

    def _through_weight(self, call: Connections, x: Tensor, width: int, backward: bool) -> Tensor:
        out = x.new_empty(call.rows, width)
        arguments = x, call.weight, call.bias, out, *_noise(call), call.rows, call.out_features, call.in_features
        options = _dot_options(call, x) | {
            "BACKWARD": backward,
            "TILE": _LEAST_SIDE,
            "STEP": _STEP_BYTES // x.element_size(),
        }
        start(masked_matmul_kernel, (cdiv(width, _LEAST_SIDE),), *arguments, **options)
        return out
