"""How a public function's call reaches the noise operator: in place or not, compiled or not, or not at all."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from .._compile.attention_rewrite import is_attention_weights, left_for_inductor
from .._core.checks import DTYPES, check_supported, sum_dtype, why_unsupported
from .._core.entry import Entry, Plan, defer
from .._core.keys import checked_source, draw_key_tensor, key_tensor
from .._core.layout import Dims, choose_walk, empty_in_order, in_order, order_of
from .._core.noise_kinds import gradient_kind
from .._core.plain import is_plain
from .._core.primitive import Primitive
from .._core.torch_private import inside_torch_func
from .._core.tracing import is_compiled, is_exported, opaque_to_dynamo
from .._ops.noise import NOISE, NOISE_IN_PLACE
from .._shards.dtensors import is_dtensor, share_a_mesh
from .._shards.noise import sharded_noise

# PyTorch's function for the same noise, called as (input, p, training, inplace).
Stock = Callable[[Tensor, float, bool, bool], Tensor]


@opaque_to_dynamo
def traced_noise(
    x: Tensor, key: Tensor | None, keyed: bool, kind: str, p: float, shared: Dims, sampled: bool, compiled: bool
) -> Tensor:
    """The route for calls that are not plain. Without a key it draws one."""
    if is_dtensor(x):
        return sharded_noise(x, key, keyed, kind, p, shared, sampled, False, compiled)
    if isinstance(count := x.numel(), int) and count == 0:
        return x
    if compiled and key is None and (kind, shared, sampled) == ("bernoulli", (), False) and is_attention_weights(x):
        return left_for_inductor(x, p)
    walk, restore = choose_walk(x.shape, order_of(x), tuple(shared), sampled, keyed, False)
    key = draw_key_tensor(x.device, None, compiled) if key is None else key
    out = NOISE(x, key, kind, float(p), *walk)
    return out if restore is None else in_order(out, restore)


def _multiply_in_place(x: Tensor, key: Tensor, keyed: bool, kind: str, p: float, shared: Dims) -> Tensor:
    def noise_on(value: float, kind: str) -> Tensor:
        return traced_noise(
            torch.full_like(x, value, dtype=sum_dtype(x.dtype)), key, keyed, kind, p, shared, False, False
        )

    linear = gradient_kind(kind)
    x = x if linear is None else x.mul_(noise_on(1, linear))
    return x if linear == kind else x.add_(noise_on(0, kind))


def belongs_to_torch(x: Tensor) -> bool:
    """Whether a call on ``x`` should go to PyTorch's own function, where there is one."""
    return is_exported() or why_unsupported(x) is not None


def can_fuse(x: Tensor, *others: Tensor | None) -> bool:
    """Whether one of our operators can take these tensors together. PyTorch decides what other mixtures mean."""
    if is_exported():
        return False
    return share_a_mesh(x, *others) or all(y is None or why_unsupported(y) is None for y in (x, *others))


@opaque_to_dynamo
def _when_not_plain(
    x: Tensor,
    source: Any,
    kind: str,
    p: float,
    shared: Dims,
    inplace: bool,
    stock: str | None,
    sampled: bool,
    compiled: bool,
) -> Tensor:
    """Dynamo does not look inside, which spares each call of the compiled code some forty guards."""
    keyed = isinstance(source, Tensor)
    sharded = is_dtensor(x)
    if stock is not None and source is None and (is_exported() if sharded else belongs_to_torch(x)):
        return getattr(F, stock)(x, p, True, inplace)
    if sharded:
        return sharded_noise(x, source, keyed, kind, p, shared, sampled, inplace, compiled)
    check_supported(x)
    given = None if source is None else key_tensor(x, source)
    if inplace and inside_torch_func():  # where `copy_` lacks some derivatives
        return _multiply_in_place(x, key_tensor(x, given), keyed, kind, p, shared)
    out = traced_noise(x, given, keyed, kind, p, shared, sampled, compiled)
    return x.copy_(out) if inplace else out


@cache
def _reordering(primitive: Primitive) -> Entry:
    """It takes the operator's arguments, and then an order for the result's memory."""

    def run(*arguments: Any) -> Tensor:
        out = primitive.direct.enter(*arguments[:-1])
        return empty_in_order(out, arguments[-1]).copy_(out)

    plan = Plan(run, None, primitive.tensors, 0, False)
    return Entry(lambda *_: plan, (*primitive.argument_names, "result_order"), primitive.tensors)


def deferred_in_order(primitive: Primitive, order: Dims | None, *arguments: Any) -> Tensor:
    """A plain call of the operator, whose result is then put in this order, if one is given."""
    return defer(primitive.direct, *arguments) if order is None else defer(_reordering(primitive), *arguments, order)


def add_noise(
    x: Tensor,
    kind: str,
    p: float,
    shared: Dims,
    inplace: bool,
    key: Tensor | None,
    generator: Generator | None,
    stock: Stock | None = None,
    sampled: bool = False,
) -> Tensor:
    """Noise on ``x``, for a checked ``p`` and ``shared``. If ``sampled``, dimension 0 counts samples.

    A plain call is deferred.
    """
    source = checked_source(key, generator)
    if not (is_plain(x, key) and x.dtype in DTYPES):
        return _when_not_plain(x, source, kind, p, shared, inplace, stock and stock.__name__, sampled, is_compiled())
    if not x.numel():
        return x
    walk, restore = choose_walk(x.shape, order_of(x), shared, sampled, key is not None, False)
    if inplace:
        return defer(NOISE_IN_PLACE, x, source, kind, float(p), *walk)
    return deferred_in_order(NOISE, restore, x, source, kind, float(p), *walk)
