import torch
from torch import Generator, Tensor

from .._core.checks import check_beside, check_p, is_autocast_on, sum_dtype
from .._core.keys import checked_source
from .._core.layout import Dims, choose_walk, in_order, order_of
from .._core.plain import is_plain
from .._core.tracing import opaque_to_dynamo
from .._ops.fused import FUSED, activate, check_activation, dtype_of_sum
from .._shards.dtensors import is_dtensor, key_for, on_shards, whole_key
from ._noise_call import can_fuse, deferred_in_order
from ._overridable import overridable
from ._standard import dropout


@opaque_to_dynamo
def _when_not_plain(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, key: Tensor, keyed: bool, p: float, activation: str | None
) -> Tensor:
    """The operator on non-empty tensors, of which ``x`` and ``bias`` have one dtype. All or none are DTensors."""
    walk, restore = choose_walk(x.shape, order_of(x), (), False, keyed, bias is not None)

    def on_part(window: Dims, x: Tensor, residual: Tensor | None, bias: Tensor | None) -> list[Tensor]:
        if x.dim() != len(walk.order):  # this rank is outside the mesh
            return [x.to(dtype_of_sum(x, residual))]
        out = FUSED(x, bias, residual, key, float(p), walk.order, activation, window)
        return [out if restore is None else in_order(out, restore)]

    if is_dtensor(x):
        key = whole_key(key)
        return on_shards(on_part, x, residual, [bias], restore or walk.order, whole_rows=False)[0]
    return on_part((), x, residual, bias)[0]


def _in_one_dtype(x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Under autocast the bias follows ``x``, as it would have inside the linear layer that made ``x``."""
    if x.is_floating_point() and bias.is_floating_point():
        follows = bias.dtype != torch.float64 and is_autocast_on(x)
        if not follows:
            x = x.to(torch.float64 if torch.float64 in (x.dtype, bias.dtype) else sum_dtype(x.dtype))
        bias = bias.to(x.dtype)
    return x, bias


@overridable
def fused_dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """``residual + dropout(activation(x + bias))`` in one pass each way. Each part is optional.

    Mixed dtypes are promoted as in that expression. Under autocast the bias takes the dtype of ``x``, as it would have
    inside the linear layer.

    Args:
        x: Usually the output of a linear layer without its bias.
        p, training, key, generator: As for `dropout`.
        bias: Has the size of the last dimension of ``x``.
        activation: ``"relu"``, ``"gelu"``, ``"gelu_tanh"`` or ``"silu"``.
        residual: Has the shape of ``x``.

    Example:
        >>> x, linear = torch.randn(8, 64), nn.Linear(64, 64)
        >>> y = DF.fused_dropout(x @ linear.weight.T, 0.1, bias=linear.bias, activation="gelu", residual=x)
    """
    check_p(p)
    check_activation(activation)
    for name, part in (("bias", bias), ("residual", residual)):
        if part is not None and not x.is_nested:
            check_beside(name, part, x, x.shape if name == "residual" else x.shape[-1:] or (1,))
    if bias is not None and bias.dtype != x.dtype:
        x, bias = _in_one_dtype(x, bias)

    fusable = training and p != 0 and can_fuse(x, bias, residual)
    if not fusable or x.dim() == 0 or x.numel() == 0 or (bias is None and residual is None and activation is None):
        out = dropout(activate(x, bias, activation), p, training, key=key, generator=generator)
        return out if residual is None else residual + out
    source, keyed = checked_source(key, generator), key is not None
    if not is_plain(x, bias, residual, key):
        return _when_not_plain(x, bias, residual, key_for(x, source), keyed, p, activation)
    walk, restore = choose_walk(x.shape, order_of(x), (), False, keyed, bias is not None)
    return deferred_in_order(FUSED, restore, x, bias, residual, source, float(p), walk.order, activation, ())
