"""The route for calls that are not plain. Dynamo puts these functions in its graph without looking inside."""

from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, peek_interpreter_stack

from ._activations import activate
from ._autograd import TracedNoise
from ._compiled import BroadcastNoise, has_small_mask
from ._fused_autograd import Fused
from ._keys import draw_key_tensor
from ._layout import Dims, choose_walk, in_order, order_of
from ._plain import is_transformed


def _noise(*arguments: Any) -> Tensor:
    transform = peek_interpreter_stack()
    if transform is not None and transform.key() == TransformType.Functionalize:  # which refuses any Function
        return torch.ops.dropout_ext.noise(*arguments)
    return TracedNoise.apply(*arguments)


def traced_noise(
    x: Tensor, key: Tensor | None, keyed: bool, kind: str, p: float, shared: Dims, sampled: bool, compiled: bool
) -> Tensor:
    walk, restore = choose_walk(x.shape, order_of(x), tuple(shared), sampled, keyed, False)
    key = draw_key_tensor(x.device) if key is None else key
    if compiled and has_small_mask(x, walk) and not is_transformed():
        return BroadcastNoise.apply(x, key, kind, float(p), walk)
    out = _noise(x, key, kind, float(p), *walk)
    return out if restore is None else in_order(out, restore)


def traced_fused(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    key: Tensor | None,
    keyed: bool,
    p: float,
    activation: str | None,
) -> Tensor:
    walk, restore = choose_walk(x.shape, order_of(x), (), False, keyed, bias is not None)
    key = draw_key_tensor(x.device) if key is None else key
    if is_transformed():  # each part has its own rules for vmap and jvp
        out = _noise(activate(x, bias, activation), key, "bernoulli", float(p), *walk)
        out = out if residual is None else out + residual
    else:
        out = Fused.apply(x, bias, residual, (key, float(p), walk, None, activation))
    return out if restore is None else in_order(out, restore)
