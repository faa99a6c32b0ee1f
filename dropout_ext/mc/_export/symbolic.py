"""The symbols for the free sizes, and the conditions that tracing puts on them."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Proxy
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.proxy import GraphAppendingTracer

from ..._core import torch_private
from .shapes import Free, Sizes

aten = torch.ops.aten


class SymbolicSizes:
    def __init__(self) -> None:
        self._sizes = ShapeEnv()
        self._mode = torch_private.fake_mode_with(self._sizes)
        self._free: dict[str, tuple[Free, Any, Any]] = {}  # by name, with its SymInt and its first symbol

    def fake(self, x: Tensor, free: Sizes) -> Tensor:
        """A tensor like ``x`` that has no values."""
        shape: list[Any] = list(x.shape)
        for dim, size in free.items():
            if size.name not in self._free:
                source = torch_private.named_source(f"size{len(self._free)}")
                symbol = self._sizes.create_symbol(shape[dim], source, DimDynamic.DYNAMIC)
                self._free[size.name] = size, self._sizes.create_symintnode(symbol, hint=shape[dim]), symbol
            if (first := (symbolic := self._free[size.name][1]).node.hint) != shape[dim]:
                raise ValueError(f"dynamic_shapes names two sizes {size.name}, but they are {first} and {shape[dim]}")
            shape[dim] = symbolic
        with self._mode:
            if free or not x.numel():
                return torch.empty(shape, dtype=x.dtype, device=x.device)
            return torch.empty_strided(shape, x.stride(), dtype=x.dtype, device=x.device)

    def _text(self, condition: Any) -> str:
        text = str(condition)
        for name, (_, _, symbol) in sorted(self._free.items(), key=lambda item: -len(str(item[1][2]))):
            text = text.replace(str(symbol), name)
        return text

    def why_not_free(self, allows_conditions: bool) -> str | None:
        if self._sizes.guards and not allows_conditions:
            return f"it depends on the batch size: it needs {self._text(self._sizes.guards[0].expr)}"
        for name, (size, symbolic, _) in self._free.items():
            if symbolic.node.expr.is_number and not size.may_be_fixed:
                return f"it needs {name} to be {symbolic}, which dynamic_shapes says is free"
        return None

    def add_checks(self, graph: Graph, free: list[Sizes]) -> None:
        """Makes the graph begin by checking every condition. ``free`` has an entry for each of its inputs."""
        inputs, values = graph.find_nodes(op="placeholder"), {}
        conditions = [guard.expr for guard in self._sizes.guards]
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            for node, sizes in zip(inputs, free, strict=True):
                for dim, (name, least, most, _) in sizes.items():
                    if (symbol := self._free[name][2]) not in values:
                        size = graph.call_function(aten.sym_size.int, (node, dim))
                        values[symbol] = Proxy(size, GraphAppendingTracer(graph))
                    conditions += ([symbol >= least] if least else []) + ([] if most is None else [symbol <= most])
            for condition in dict.fromkeys(conditions):
                if condition.free_symbols and condition.free_symbols <= values.keys():
                    holds = torch_private.evaluated(condition, values)
                    message = f"the exported module needs {self._text(condition)}"
                    graph.call_function(aten._assert_scalar.default, (holds.node, message))
