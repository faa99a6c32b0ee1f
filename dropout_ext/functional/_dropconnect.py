from math import prod

import torch.nn.functional as F
from torch import Generator, Tensor

from .._core.checks import autocast, check_p, is_autocast_on
from .._core.entry import defer
from .._core.keys import checked_source
from .._core.plain import is_plain
from .._ops.dropconnect import DROPCONNECT, check_operands
from ._overridable import overridable


@overridable
def dropconnect_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    p: float = 0.5,
    training: bool = True,
    *,
    per_example: bool = True,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """``F.linear`` with each connection dropped with probability ``p``, and the rest divided by ``1 - p``.

    No mask or masked weight is kept for backward.

    Args:
        x, weight, bias: As for ``F.linear``.
        p, training, key, generator: As for `dropout`.
        per_example: Whether each row of ``x`` has its own mask over the weight and the bias. If not, the call equals
            ``F.linear(x, dropout(weight, p), bias)``.

    Example:
        >>> DF.dropconnect_linear(torch.randn(8, 64), torch.randn(32, 64), p=0.2).shape
        torch.Size([8, 32])
    """
    check_p(p)
    if not training or p == 0:
        return F.linear(x, weight, bias)
    x, weight, bias = autocast(x), autocast(weight), bias if bias is None else autocast(bias)
    check_operands(x, weight, bias)
    options = checked_source(key, generator), float(p), bool(per_example)
    if x.dim() == 2 and is_plain(x, weight, bias, key) and not is_autocast_on(x):  # no signature holds autocast's dtype
        return defer(DROPCONNECT.direct, x, weight, bias, *options)
    out = DROPCONNECT(x if x.dim() == 2 else x.reshape(prod(x.shape[:-1]), x.shape[-1]), weight, bias, *options)
    return out if x.dim() == 2 else out.view(*x.shape[:-1], weight.shape[0])
