"""Derives an independent key from a key and a number. Its kernels are called as ``fold_in(keys, n, out)``."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import stream
from .._core.entry import check_storage
from .._core.keys import check_key, checked_integer, folded_key, moved
from .._core.plain import is_plain
from .._core.primitive import Primitive, Run, batch_first
from ..backends import kernel_for_keys


def _with_torch(key: Tensor, n: Tensor | int) -> Tensor:
    if key.is_cpu and key.dim() == 1:
        seed, offset = key.tolist()
        return torch.tensor(folded_key(seed, offset, int(n)), device="cpu")
    return torch.stack(stream.folded(key[..., 0], key[..., 1], moved(n, key.device).expand(key.shape[:-1])), -1)


class FoldIn(Primitive):
    """For keys of shape (..., 2), with one ``n`` for all or one for each. A plain call may pass it as an integer."""

    schema = "fold_in(Tensor key, Tensor n) -> Tensor"

    def plan(self, key: Tensor, n: Tensor | int) -> Run:
        check_key(key, key.shape[:-1])
        if isinstance(n, Tensor) and n.dtype != torch.int64:
            raise ValueError(f"n has to be int64, but got {n.dtype}")
        if not key.numel() or (kernel := kernel_for_keys("fold_in", key.device)) is None:
            return _with_torch

        def run(key: Tensor, n: Tensor | int) -> Tensor:
            n = moved(n, key.device).expand(key.shape[:-1]).contiguous() if isinstance(n, Tensor) else n
            kernel.run(key.contiguous(), n, out := key.new_empty(key.shape))
            return out

        return run

    def fake(self, key: Tensor, n: Tensor | int) -> Tensor:
        return key.new_empty(key.shape)

    def batch(self, size: int, dims: Sequence[int | None], key: Tensor, n: Tensor) -> Tensor:
        key, n = batch_first(key, dims[0], size), batch_first(n, dims[1], size)
        return self(key, n.reshape(n.shape + (1,) * (key.dim() - 1 - n.dim())))


FOLD_IN = FoldIn()


def fold_in(key: Tensor, n: int | Tensor) -> Tensor:
    """An independent key for each ``n``, such as the number of a layer, batch or step.

    Args:
        key: From `make_key`, or from this function.
        n: An integer in [0, 2**63), or an int64 scalar tensor.

    Example:
        >>> key = dx.make_key(42)
        >>> masks = [DF.dropout(torch.ones(8), key=dx.fold_in(key, step)) for step in range(3)]
    """
    check_key(key)
    if isinstance(n, Tensor):
        if n.dtype != torch.int64 or n.dim() != 0:
            raise ValueError(f"n has to be an int64 scalar, but got {n.dtype} of shape {tuple(n.shape)}")
        return FOLD_IN(key, n)
    n = checked_integer("n", n, 63)
    if not is_plain(key):
        return FOLD_IN(key, key.new_full((), n))
    check_storage(key)
    return FOLD_IN.plan(key, n)(key, n)  # an entry would keep a plan for each n
