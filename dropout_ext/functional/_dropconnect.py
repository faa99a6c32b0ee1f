from math import prod

import torch.nn.functional as F
from torch import Generator, Tensor

from .._core.checks import autocast, check_p
from .._core.keys import checked_source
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

    Each row of ``x`` has its own mask over the weight and the bias. With ``per_example=False`` the call equals
    ``F.linear(x, dropout(weight, p), bias)``. Neither keeps a mask or a masked weight for backward.
    """
    check_p(p)
    if not training or p == 0:
        return F.linear(x, weight, bias)
    x, weight, bias = autocast(x), autocast(weight), bias if bias is None else autocast(bias)
    check_operands(x, weight, bias)
    rows = x if x.dim() == 2 else x.reshape(prod(x.shape[:-1]), x.shape[-1])
    out = DROPCONNECT(rows, weight, bias, checked_source(key, generator), float(p), bool(per_example))
    return out if x.dim() == 2 else out.view(*x.shape[:-1], weight.shape[0])
