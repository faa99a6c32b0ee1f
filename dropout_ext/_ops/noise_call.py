"""How a public function's call reaches the noise operator: in place or not, compiled or not, or not at all."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from .._core.checks import DTYPES, check_storage, check_supported, sum_dtype, why_unsupported
from .._core.keys import checked_source, draw_key, draw_key_tensor, key_beside
from .._core.layout import Dims, Walk, choose_walk, fits, in_order, layout_of, order_of, walk_for
from .._core.noise_kinds import gradient_kind, noise_of
from .._core.primitive import is_compiled, is_exported, kept_whole, key_tensor
from .._core.torch_private import inside_torch_func, is_plain, is_plain_tensor
from .attention_rewrite import is_attention_weights, left_for_inductor
from .noise import NOISE, write_noise
from .sharded_noise import sharded_noise
from .shards import is_dtensor, share_a_mesh

# PyTorch's function for the same noise, called as (input, p, training, inplace).
Stock = Callable[[Tensor, float, bool, bool], Tensor]


@kept_whole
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


class _MarkOverwritten(Function):
    """Records noise in place. The kernel runs afterwards, so that autograd can refuse while the data is whole."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rest: tuple) -> Tensor:
        ctx.rest = rest
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        return *NOISE.vjp(None, None, (grad_out,), *ctx.rest), None


def _in_place(x: Tensor, source: Any, kind: str, p: float, walk: Walk) -> Tensor:
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("an inference tensor cannot be updated in place outside inference mode")
    check_storage(x)
    layout = layout_of(x.shape, *walk)
    if not fits(x, layout.strides):
        return x.copy_(NOISE(x, source, kind, p, *walk))
    key = key_beside(x, source.clone()) if isinstance(source, Tensor) else draw_key(x, source)
    if x.requires_grad and torch.is_grad_enabled():
        _MarkOverwritten.apply(x, (key, kind, p, *walk))
    else:
        torch.autograd.graph.increment_version(x)
    return write_noise(x, key, noise_of(kind, p), layout, x)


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


@kept_whole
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
    """Noise on ``x``, for a checked ``p`` and ``shared``. If ``sampled``, dimension 0 counts samples."""
    keyed = key is not None
    source = checked_source(key, generator) if keyed or generator is not None else None
    if is_dynamo_compiling() or not (is_plain(x) and x.dtype in DTYPES and (key is None or is_plain_tensor(key))):
        return _when_not_plain(x, source, kind, p, shared, inplace, stock and stock.__name__, sampled, is_compiled())
    if not x.numel():
        return x
    walk, restore = walk_for(x.shape, x.stride(), shared, sampled, keyed, False)
    if inplace:
        return _in_place(x, source, kind, float(p), walk)
    if not keyed:
        return NOISE.directly(x, draw_key(x, generator), kind, float(p), *walk)
    out = NOISE(x, key, kind, float(p), *walk)
    return out if restore is None else in_order(out, restore)
