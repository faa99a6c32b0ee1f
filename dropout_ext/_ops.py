"""The registered operators, through which compilers, tracers and dispatch modes see our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _stream
from ._launch import launch
from ._layout import Dims, Walk, layout_of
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


def _output(x: Tensor, order: Dims) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)


def _run(x: Tensor, key: Tensor, kind: str, p: float, walk: Walk, fusion: Fusion | None = None) -> Tensor:
    # These operators are public, and what they pass on becomes raw pointers.
    if key.dtype != torch.int64 or key.shape not in ((2,), (*x.shape[: walk.sampled], 2)):
        raise ValueError(f"a key of {key.dtype} {tuple(key.shape)} does not suit x of shape {tuple(x.shape)}")
    if walk.sampled and walk.order[:1] != (0,):
        raise ValueError(f"samples have to be outermost, but the order is {walk.order}")
    if x.dtype not in DTYPES:
        raise ValueError(f"x has to be one of {list(DTYPES)}, but is {x.dtype}")
    check_strength(kind, p)
    out = _output(x, walk.order)
    return launch(x, key, noise_of(kind, p), layout_of(x.shape, walk), out, fusion) if x.numel() else out


def _noise(x: Tensor, key: Tensor, kind: str, p: float, order: list, shared: list, sampled: bool) -> Tensor:
    return _run(x, key, kind, p, Walk(tuple(order), tuple(shared), sampled))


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
    return _run(x, key, "bernoulli", p, Walk(tuple(order), (), False), Fusion(bias, other, activation, backward))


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
