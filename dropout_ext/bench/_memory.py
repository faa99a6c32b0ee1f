"""Measures what autograd keeps."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def _storage_of(x: Tensor) -> dict[int, int]:
    return {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes()} if x.layout == torch.strided else {}


def saved_bytes(forward: Callable[[], object], without: Iterable[Tensor] = ()) -> int:
    """The bytes of the distinct storages that autograd keeps for the backward pass, apart from those of ``without``."""
    storages: dict[int, int] = {}

    def pack(tensor: Tensor) -> Tensor:
        storages.update(_storage_of(tensor))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    known = {address for x in without for address in _storage_of(x)}
    return sum(size for address, size in storages.items() if address not in known)
