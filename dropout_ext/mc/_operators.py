"""What PyTorch's schemas say about an operator call."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

# If their sixth argument is true, these update running statistics without saying so in the schema.
_NORMS = ("batch_norm", "native_batch_norm", "instance_norm")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments or results, which nest one list deep."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def storage_of(x: Tensor) -> torch.UntypedStorage | None:
    """One object for all tensors that share memory."""
    return x.untyped_storage() if x.layout == torch.strided else None


class Operator:
    def __init__(self, op: OpOverload) -> None:
        self.op = op
        self.name = op.overloadpacket.__name__ if op.namespace == "aten" else op.name()
        self._schema = op._schema.arguments
        self._written = [a.name for a in self._schema if a.alias_info is not None and a.alias_info.is_write]
        self.reshapes_in_place = torch.Tag.inplace_view in op.tags
        self._seeded = torch.Tag.nondeterministic_seeded in op.tags

    def bind(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by name."""
        given = {a.name: value for a, value in zip(self._schema, args, strict=False)}
        return {a.name: a.default_value for a in self._schema} | given | kwargs

    def written(self, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
        if self._written:
            if self._written == ["self"] and args:
                return tensors_in(args[:1])
            return tensors_in(map(self.bind(args, kwargs).get, self._written))
        if self.name in _NORMS and args[5]:
            return tensors_in(args[3:5])
        return []

    def is_random(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        if not self._seeded:
            return False
        named = self.bind(args, kwargs)
        return all(named.get(switch) != 0 for switch in ("train", "training", "dropout", "dropout_p"))


operator_of = cache(Operator)
