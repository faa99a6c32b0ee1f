"""The registered operators, through which compilers, tracers and dispatch modes see our kernels."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from . import _stream
from ._launch import launch
from ._layout import Dims, Layout, Walk, layout_of
from ._noise import check_strength, noise_of
from ._plain import DTYPES, is_plain, is_plain_tensor, is_transformed
from .backends import Fusion

library = torch.library.Library("dropout_ext", "DEF")
_KERNELS: dict[str, Callable[..., Any]] = {}
_TAGS = (torch.Tag.pt2_compliant_tag,)

library.define(
    "noise(Tensor x, Tensor key, str kind, float p, int[] order, int[] shared, bool sampled) -> Tensor",
    tags=_TAGS,
)
library.define(
    "fused(Tensor x, Tensor? bias, Tensor? other, Tensor key, float p, int[] order, str? activation, "
    "bool backward) -> Tensor",
    tags=_TAGS,
)
library.define("fold_in(Tensor key, Tensor n) -> Tensor", tags=_TAGS)


def _output(x: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)


@lru_cache(maxsize=1024)
def _checked_layout(shape: Dims, key_shape: Dims, order: Dims, shared: Dims, sampled: bool) -> Layout:
    if key_shape not in ((2,), (*shape[:sampled], 2)):
        raise ValueError(f"a key of shape {tuple(key_shape)} does not suit x of shape {tuple(shape)}")
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"the order {order} does not suit x of shape {tuple(shape)}")
    if sampled and order[:1] != (0,):
        raise ValueError(f"samples have to be outermost, but the order is {order}")
    return layout_of(shape, Walk(order, shared, sampled))


def _noise(
    x: Tensor, key: Tensor, kind: str, p: float, order: list, shared: list, sampled: bool, fusion: Fusion | None = None
) -> Tensor:
    # These operators are public, and what they pass on becomes raw pointers.
    if x.dtype not in DTYPES or key.dtype != torch.int64:
        raise ValueError(f"x has to be one of {list(DTYPES)} and the key int64, but they are {x.dtype} and {key.dtype}")
    check_strength(kind, p)
    layout = _checked_layout(x.shape, key.shape, tuple(order), tuple(shared), sampled)
    return launch(x, key, noise_of(kind, p), layout, None, fusion) if x.numel() else _output(x, order)


def _fused(
    x: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    key: Tensor,
    p: float,
    order: list[int],
    activation: str | None,
    backward: bool,
) -> Tensor:
    if backward and (other is None or activation is None):
        raise ValueError("the backward pass needs grad_out and an activation")
    for part, shape in ((bias, x.shape[-1:]), (other, x.shape)):
        if part is not None and (part.shape, part.dtype, part.device) != (shape, x.dtype, x.device):
            raise ValueError(
                f"expected {x.dtype} {tuple(shape)} on {x.device}, "
                f"but got {part.dtype} {tuple(part.shape)} on {part.device}"
            )
    return _noise(x, key, "bernoulli", p, order, [], False, Fusion(bias, other, activation, backward))


def _fold_in(key: Tensor, n: Tensor) -> Tensor:
    return torch.stack(_stream.folded(key[..., 0], key[..., 1], n), -1)


def _fold_in_vmap(info: Any, in_dims: tuple, key: Tensor, n: Tensor) -> tuple[Tensor, int]:
    key, n = batch_first(key, in_dims[0], info.batch_size), batch_first(n, in_dims[1], info.batch_size)
    return torch.ops.dropout_ext.fold_in(key, n), 0


def batch_first(x: Tensor, dim: int | None, batch_size: int) -> Tensor:
    """For vmap rules: ``x`` with its batch dimension in front, expanded if it has none."""
    return x.expand(batch_size, *x.shape) if dim is None else x.movedim(dim, 0)


def register_kernel(name: str, kernel: Callable[..., Any]) -> None:
    _KERNELS[name] = kernel
    library.impl(name, kernel, "CompositeExplicitAutograd")


def register_differentiable(name: str, differentiable: Callable[..., Any]) -> None:
    """Lets a graph that was recorded with the bare operator in it be differentiated.

    Compiled graphs come this way too, with nothing to differentiate. They skip the Function, and if they can
    also the second trip through the dispatcher.
    """
    operator, direct = getattr(torch.ops.dropout_ext, name).default, _KERNELS[name]

    def kernel(*arguments: Any) -> Any:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if is_transformed() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return differentiable(*arguments)
        if is_plain(tensors[0]) and all(map(is_plain_tensor, tensors[1:])):
            return direct(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    library.impl(name, kernel, "Autograd")


register_kernel("noise", _noise)
register_kernel("fused", _fused)
register_kernel("fold_in", _fold_in)
torch.library.register_fake("dropout_ext::noise", lambda x, key, kind, p, order, *_: _output(x, order))
torch.library.register_fake("dropout_ext::fused", lambda x, bias, other, key, p, order, *_: _output(x, order))
torch.library.register_fake("dropout_ext::fold_in", lambda key, n: key.new_empty(key.shape))
torch.library.register_vmap("dropout_ext::fold_in", _fold_in_vmap)
