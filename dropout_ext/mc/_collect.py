"""Gathers raw samples into the structure of the model's output."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._core.torch_private import pytree
from ._draws import Chunk


def _shown(leaf: Any) -> Any:
    """An object of any other kind may hold tensors of a single pass."""
    is_array = type(leaf).__module__ == "numpy"
    return leaf if is_array or isinstance(leaf, (int, float, str, list)) else None


def _leaves_of(chunk: Chunk) -> list[Any]:
    tensors = iter(chunk.outputs)
    return [next(tensors) if isinstance(x, Tensor) else _shown(x) for x in chunk.source.leaves]


def as_output(chunk: Chunk) -> Any:
    return pytree.tree_unflatten(_leaves_of(chunk), chunk.source.structure)


class _Column:
    """One leaf of the output over all samples: a tensor while their shapes agree, and else a list."""

    def __init__(self, total: int, like: Any) -> None:
        self._count = 0
        # Allocated at once, so that a request which cannot fit fails before any work.
        self.values: Any = like.new_empty(total, *like.shape[1:]) if isinstance(like, Tensor) else []

    def add(self, value: Any, count: int) -> None:
        whole = self.values
        if (
            isinstance(whole, Tensor)
            and isinstance(value, Tensor)
            and (value.shape[1:], value.dtype) == (whole.shape[1:], whole.dtype)
        ):
            whole[self._count : self._count + count] = value
        else:
            self.values = list(whole[: self._count]) if isinstance(whole, Tensor) else whole
            self.values += list(value) if isinstance(value, Tensor) else [value] * count
        self._count += count

    def result(self) -> Any:
        values = self.values
        if isinstance(values, Tensor) or isinstance(values[0], Tensor) or type(values[0]).__module__ == "numpy":
            return values
        return values[0] if all(type(x) is type(values[0]) and x == values[0] for x in values) else values


def collected(chunks: Iterable[Chunk], total: int) -> Any:
    """The output with a leading dimension of samples. What cannot be stacked becomes a list with an entry for each."""
    structure, columns, whole, done = None, list[_Column](), None, 0
    for chunk in chunks:
        leaves = _leaves_of(chunk)
        if structure is None:
            structure, columns = chunk.source.structure, [_Column(total, leaf) for leaf in leaves]
        if whole is None and chunk.source.structure != structure:
            whole = [pytree.tree_unflatten([column.values[i] for column in columns], structure) for i in range(done)]
        if whole is None:
            for column, leaf in zip(columns, leaves, strict=True):
                column.add(leaf, chunk.count_)
        else:
            rows = ([x[i] if isinstance(x, Tensor) else x for x in leaves] for i in range(chunk.count_))
            whole += [pytree.tree_unflatten(row, chunk.source.structure) for row in rows]
        done += chunk.count_
    return whole or pytree.tree_unflatten([column.result() for column in columns], structure)


def from_all_ranks(chunks: Iterable[Chunk], gather: Any) -> list[Chunk]:
    """Every rank's chunks, in the order of the samples and on this rank's devices."""
    own = list(chunks)
    device = next((x.device for chunk in own for x in chunk.outputs), torch.device("cpu"))
    sent = [(chunk._replace(outputs=[x.cpu() for x in chunk.outputs], source=_Outline(chunk))) for chunk in own]  # type: ignore[arg-type]
    return [chunk._replace(outputs=[x.to(device) for x in chunk.outputs]) for share in gather(sent) for chunk in share]


class _Outline:
    """What another process needs of a chunk's pass."""

    def __init__(self, chunk: Chunk) -> None:
        self.leaves = [torch.empty(0) if isinstance(x, Tensor) else _shown(x) for x in chunk.source.leaves]
        self.structure = chunk.source.structure
