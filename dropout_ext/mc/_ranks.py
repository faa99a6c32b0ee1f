"""The processes that share a prediction."""

import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._watch.copies import check_readable, tensors_among


def fingerprint(inputs: Any) -> str:
    """A digest of the tensors in ``inputs``."""
    digest = hashlib.sha256()
    for x in tensors_among(inputs):
        check_readable(x)
        values = x.detach().cpu() if x.layout == torch.strided else x.detach().to_sparse().coalesce().values().cpu()
        digest.update(repr((x.shape, x.dtype)).encode())
        digest.update(values.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Ranks:
    """A process group, or with None this process alone."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self._group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def share(self, samples: int) -> range:
        return range(samples * self.rank // self.size, samples * (self.rank + 1) // self.size)

    def gathered(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def total(self, x: Tensor) -> Tensor:
        if self.size > 1:
            x = x.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(x, group=self._group)
        return x

    def check_same(self, value: Any, what: str) -> None:
        """Raises on every rank unless all have the same value."""
        values = self.gathered(value)
        if others := [rank for rank, other in enumerate(values) if other != values[0]]:
            raise ValueError(f"every rank needs the same {what}, but those of ranks {others} differ from rank 0's")


ALONE = Ranks(None)
