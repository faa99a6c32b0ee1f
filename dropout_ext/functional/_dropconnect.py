from math import prod

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from .._dropconnect._autograd import PlainDropConnect, traced_dropconnect
from .._dropconnect._ops import check_operands
from .._keys import check_source, plain_key
from .._noise import check_p
from .._plain import is_plain, is_plain_tensor, is_transformed
from .._route import traced_key
from ._overridable import overridable
from ._standard import dropout


def _autocast(part: Tensor, dtype: torch.dtype) -> Tensor:
    """As autocast treats the arguments of ``F.linear``. Anything else is left for the checks."""
    eligible = isinstance(part, Tensor) and part.is_floating_point() and part.dtype != torch.float64
    return part.to(dtype) if eligible else part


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
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight = _autocast(x, dtype), _autocast(weight, dtype)
        bias = None if bias is None else _autocast(bias, dtype)
    check_operands(x, weight, bias)
    check_source(key, generator)

    rows = x if x.dim() == 2 else x.reshape(prod(x.shape[:-1]), x.shape[-1])
    if is_plain(rows) and all(part is None or is_plain_tensor(part) for part in (weight, bias, key)):
        out = PlainDropConnect.apply(rows, weight, bias, (plain_key(x, key, generator), float(p), per_example))
    elif not per_example and is_transformed():  # each part has a batched kernel
        out = F.linear(rows, dropout(weight, p, key=key, generator=generator), bias)
    else:
        out = traced_dropconnect(rows, weight, bias, traced_key(x, key, generator), p, per_example)
    return out if x.dim() == 2 else out.view(*x.shape[:-1], weight.shape[0])
