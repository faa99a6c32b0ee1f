"""What PyTorch's schemas say about an operator call."""

from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private

# If they use the statistics of the batch, these update running statistics without saying so in the schema.
NORMS = ("batch_norm", "native_batch_norm", "instance_norm")
_RUNNING_STATISTICS, USES_BATCH_STATISTICS = slice(3, 5), 5  # positions among their arguments
# Only for these do we trust a schema to say what an operator writes.
_KNOWN_LIBRARIES = ("aten", "prims", "dropout_ext", "quantized", "torchvision", "profiler")
# They return views, though their schemas do not say so.
_SECRET_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
# They read only the shape and type of their tensor.
_FACTORIES = {pattern.format(fill) for pattern in ("new_{}", "{}_like") for fill in ("empty", "zeros", "ones", "full")}
ORDINARY = Tensor, torch.nn.Parameter


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments or results, which nest one list deep."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple) and value and type(value[0]) is not int:
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def storage_of(x: Tensor) -> Any:
    return x.untyped_storage() if type(x) in ORDINARY and x.layout is torch.strided else None


def results_of(out: Any) -> tuple | list:
    return out if isinstance(out, (tuple, list)) else (out,)


class Operator:
    def __init__(self, op: Any) -> None:
        self.op, self.run, schema = op, torch_private.entry_of(op), torch_private.schema_of(op)
        self.name: str = op.overloadpacket.__name__ if op.namespace == "aten" else op.name()
        self._arguments = schema.arguments
        self._defaults = {a.name: a.default_value for a in self._arguments}
        self._written = [a.name for a in self._arguments if a.alias_info is not None and a.alias_info.is_write]
        self.may_write = bool(self._written) or self.name in NORMS
        self.is_foreign = op.namespace not in _KNOWN_LIBRARIES
        self.is_factory = self.name in _FACTORIES
        self.is_composite = torch_private.has_kernel(op, "CompositeImplicitAutograd")
        self.is_seeded = torch.Tag.nondeterministic_seeded in op.tags
        self.depends_on_values = not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(
            op.tags
        )
        self.reshapes_in_place = torch.Tag.inplace_view in op.tags
        returns_alias = any(result.alias_info is not None for result in schema.returns)
        self.may_alias = returns_alias or self.is_composite or self.is_foreign or self.name in _SECRET_VIEWS

    def bind(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by name."""
        return self._defaults | dict(zip(self._defaults, args, strict=False)) | kwargs

    def written(self, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
        if self._written == ["self"] and args:
            return tensors_in(args[:1])
        if self._written:
            return tensors_in(map(self.bind(args, kwargs).get, self._written))
        return tensors_in(args[_RUNNING_STATISTICS]) if self.may_write and args[USES_BATCH_STATISTICS] else []

    def is_random(self, named: dict[str, Any]) -> bool:
        return self.is_seeded and all(
            named.get(switch) != 0 for switch in ("train", "training", "dropout", "dropout_p")
        )

    def _overload(self, packet: Any, names: set[str]) -> Any:
        """The overload in this packet whose arguments have these names, and otherwise the types of ours."""
        types = {a.name: str(a.type) for a in self._arguments}
        for op in (getattr(packet, label) for label in packet.overloads()):
            arguments = torch_private.schema_of(op).arguments
            if {a.name for a in arguments} == names and all(
                types.get(a.name, str(a.type)) == str(a.type) for a in arguments
            ):
                return op
        return None

    @cached_property
    def with_generator(self) -> Any:
        """The same random operator with an argument for the generator, or None."""
        return self._overload(self.op.overloadpacket, {a.name for a in self._arguments} | {"generator"})

    @cached_property
    def out_of_place(self) -> Any:
        """For a pointwise operator or a change of shape in place, the one that returns a new tensor, or None."""
        twin = getattr(torch.ops.aten, self.name.removesuffix("_"), None)
        if twin is None or not self.name.endswith("_") or self._written != ["self"]:
            return None
        twin = self._overload(twin, {a.name for a in self._arguments})
        return twin if twin and (self.reshapes_in_place or torch.Tag.pointwise in twin.tags) else None


operator_of = cache(Operator)
