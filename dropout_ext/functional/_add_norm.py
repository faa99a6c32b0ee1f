from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.compiler import is_dynamo_compiling

from .._core.checks import check_p, sum_dtype
from .._core.entry import defer
from .._core.keys import Source, checked_source
from .._core.layout import Dims, checked_dims
from .._core.plain import is_plain
from .._core.tracing import opaque_to_dynamo
from .._ops.add_norm import ADD_NORM, NORM_ALONE, Options, branch, check_eps, check_parts, result_dtypes, torch_norm
from .._ops.fused import dtype_of_sum
from .._shards.dtensors import is_dtensor, key_for, on_shards, whole_key
from ._noise_call import can_fuse
from ._overridable import overridable
from ._standard import dropout

NORMS = ("layer", "rms")
LAYER_NORM_EPS = 1e-5


def check_norm(norm: str) -> None:
    if norm not in NORMS:
        raise ValueError(f"norm has to be one of {NORMS}, but got {norm!r}")


@opaque_to_dynamo
def _when_not_plain(x: Tensor, *arguments: Any) -> tuple:
    """It takes the operator's arguments."""
    if not is_dtensor(x):
        return ADD_NORM(x, *arguments)
    (residual, *parameters), key, options = arguments[:5], whole_key(arguments[5]), Options(*arguments[6:])

    def on_shard(window: Dims, *tensors: Any) -> tuple:
        # On a rank outside the mesh, a shard has one dimension.
        shared = options.shared if tensors[0].numel() else ()
        return ADD_NORM(*tensors, key, *options._replace(shared=shared, window=window))

    return tuple(on_shards(on_shard, x, residual, parameters, tuple(range(x.dim())), whole_rows=True))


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
    eps: float | None = None,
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
        eps: Added to the variance, or to the mean square. The default is that of ``nn.LayerNorm`` or ``nn.RMSNorm``.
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
    parameters, rms = (weight, bias, x_bias, scale), norm == "rms"
    shared = () if shared_dims == () else checked_dims(shared_dims, x.dim())
    if not x.is_nested:
        check_parts(x, residual, parameters)
    if eps is None:
        eps = torch.finfo(sum_dtype(dtype_of_sum(x, residual))).eps if rms else LAYER_NORM_EPS
    check_eps(eps)
    drops, tensors = training and p != 0, (x, residual, *parameters)
    # Where nothing is dropped, all that a kernel saves is passes over memory. A compiler saves those too.
    if not x.is_nested and x.numel() != 0 and (drops or not is_dynamo_compiling()):
        source: Source = checked_source(key, generator) if drops else [0, 0]
        dtypes = {part.dtype for part in parameters if part is not None}
        rate, common_dtype = float(p) if drops else 0.0, dtypes.pop() if len(dtypes) == 1 else None
        options = Options(rate, shared if drops else (), rms, float(eps), x.dtype, (), common_dtype)
        if is_plain(*tensors, source):
            entry = ADD_NORM.direct if return_sum or ADD_NORM.is_tracked(tensors) else NORM_ALONE
            return defer(entry, *tensors, source, *options, output=None if return_sum else 0)
        if can_fuse(*tensors):
            results = _when_not_plain(*tensors, key_for(x, source), *options)
            return results if return_sum else results[0]
    out_dtype, dtype = result_dtypes(x, residual, weight)
    total = branch(x, x_bias, scale)
    if drops:
        total = dropout(total, p, key=key, generator=generator, shared_dims=shared)
    total = (total if residual is None else residual + total).to(dtype)
    out = torch_norm(total, weight, bias, rms, eps).to(out_dtype)
    return (out, total) if return_sum else out
