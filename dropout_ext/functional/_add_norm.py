from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from .._core.checks import check_p
from .._core.keys import checked_source
from .._core.layout import checked_dims
from .._ops.add_norm import Options, branch, check_eps, check_parts, result_dtypes, torch_norm
from .._ops.add_norm_call import add_norm, is_worth_a_kernel
from ._overridable import overridable
from ._standard import dropout

NORMS = ("layer", "rms")


def check_norm(norm: str) -> None:
    if norm not in NORMS:
        raise ValueError(f"norm has to be one of {NORMS}, but got {norm!r}")


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # the test is quicker than a conversion that does nothing


@overridable
def dropout_add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None = None,
    p: float = 0.5,
    training: bool = True,
    *,
    norm: str = "layer",
    eps: float = 1e-5,
    x_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shared_dims: Sequence[int] = (),
    return_sum: bool = False,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Any:
    """The norm of ``sum = residual + dropout((x + x_bias) * scale)`` over its last dimension, in one pass each way.

    Args:
        x: The output of a sublayer.
        residual: A tensor of the same shape, or None. The sum has the wider of the two dtypes.
        weight: The norm's weight, or None. Like ``bias``, ``x_bias`` and ``scale``, it has the size of a row.
        bias: The norm's bias.
        p: The drop probability.
        training: If False, nothing is dropped.
        norm: ``"layer"`` for LayerNorm or ``"rms"`` for RMSNorm.
        eps: Added to the variance, or to the mean square.
        x_bias: The bias of the linear layer that made ``x``.
        scale: LayerScale's factors.
        shared_dims: The mask repeats along these. All but the first give DropPath.
        return_sum: Whether to return the sum too, which is the next residual of a pre-norm model.
        key: Fixes the mask, which is the one that `dropout` draws for this key.
        generator: Stands in for PyTorch's default generator.

    Returns:
        The normalised sum, or that and the sum. It has the sum's dtype, except that it keeps a 16-bit dtype that ``x``
        and ``weight`` share beside a float32 sum.

    Example:
        >>> x, residual, norm = torch.randn(8, 64), torch.randn(8, 64), torch.nn.LayerNorm(64)
        >>> y = DF.dropout_add_norm(x, residual, norm.weight, norm.bias, 0.1)
    """
    check_p(p)
    check_norm(norm)
    check_eps(eps)
    parameters, rms = (weight, bias, x_bias, scale), norm == "rms"
    shared = () if shared_dims == () else checked_dims(shared_dims, x.dim())
    if not x.is_nested:
        check_parts(x, residual, parameters)
    if training and p != 0 and not x.is_nested and x.numel() != 0:
        options = Options(float(p), shared, rms, float(eps), x.dtype, ())
        results = add_norm(x, residual, parameters, checked_source(key, generator), options, return_sum)
    elif is_worth_a_kernel(x, rms):
        options = Options(0.0, (), rms, float(eps), x.dtype, ())
        results = add_norm(x, residual, parameters, [0, 0], options, return_sum)
    else:
        results = None
    if results is None:
        out_dtype, dtype = result_dtypes(x, residual, weight)
        total = branch(x, x_bias, scale)
        if training and p != 0:
            total = dropout(total, p, key=key, generator=generator, shared_dims=shared)
        total = _as(total if residual is None else residual + total, dtype)
        results = _as(torch_norm(total, weight, bias, rms, eps), out_dtype), total
    return results if return_sum else results[0]
