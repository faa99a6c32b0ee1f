"""The module that `MCPredictor.export` returns."""

import pkgutil
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.overrides import TorchFunctionMode

from ..._core import torch_private
from ..._core.keys import draw_key_tensor
from ..._core.primitive import OPERATORS
from ..._core.torch_private import pytree
from ..._core.tracing import is_compiled
from ..._ops.dropconnect import DROPCONNECT
from ..._ops.fold_in import FOLD_IN
from ..._ops.noise import NOISE, with_fresh_noise


def flattened(args: tuple, kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    return pytree.tree_flatten((args, dict(sorted(kwargs.items()))))


def _dropconnect(x: Tensor, weight: Tensor, bias: Tensor | None, key: Tensor, p: float, per_example: bool) -> Tensor:
    def masked(part: Tensor) -> Tensor:
        return with_fresh_noise(part.expand(x.shape[0] if per_example else 1, *part.shape), key, "bernoulli", p)

    out = (masked(weight) @ x.unsqueeze(2)).squeeze(2)
    return out if bias is None else out + (masked(bias) if per_example else bias)


class _ForOnnx(TorchFunctionMode):
    """ONNX has no keys, so each of our operators becomes PyTorch's, on PyTorch's random numbers."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if (primitive := OPERATORS.get(func)) is None:
            return func(*args, **kwargs or {})
        if primitive is FOLD_IN:
            return args[0]
        if primitive is NOISE:
            return with_fresh_noise(*primitive.complete(args))
        if primitive is DROPCONNECT:
            return _dropconnect(*primitive.complete(args))
        with self:
            return primitive.expansion(*primitive.complete(args))


def _described(graph: Graph) -> list[tuple]:
    """Each node as plain data. A graph's own pickle is source code, which could not be traced again."""

    def plain(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return (tuple if isinstance(value, tuple) else list)(map(plain, value))
        return {"node": value.name} if isinstance(value, Node) else value

    return [
        (
            node.name,
            node.op,
            f"torch:ops.{node.target}" if isinstance(node.target, torch_private.OpOverload) else node.target,
            plain(node.args),
            {name: plain(value) for name, value in node.kwargs.items()},
        )
        for node in graph.nodes
    ]


def _graph_from(description: list[tuple]) -> Graph:
    graph, nodes = Graph(), dict[str, Node]()

    def linked(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(map(linked, value))
        return nodes[value["node"]] if isinstance(value, dict) else value

    for name, op, target, args, kwargs in description:
        target = pkgutil.resolve_name(target) if op == "call_function" and isinstance(target, str) else target
        nodes[name] = graph.create_node(op, target, linked(args), {k: linked(x) for k, x in kwargs.items()}, name)
    return graph


class ExportedPredictor(nn.Module):
    """What `MCPredictor.export` returns. It shares its parameters with the model."""

    def __init__(self, graph: GraphModule, expected: list[Any], structures: tuple[Any, Any], is_seeded: bool) -> None:
        """``expected`` has for each input its value, or for a tensor its dtype and its sizes, some of them names."""
        super().__init__()
        self.program, self._expected, self._structures, self._is_seeded = graph, expected, structures, is_seeded

    def __getstate__(self) -> dict[str, Any]:
        graph = self.program.graph
        tensors = {node.target: getattr(self.program, node.target) for node in graph.find_nodes(op="get_attr")}
        outlines = [pytree.tree_unflatten([0] * each.num_leaves, each) for each in self._structures]
        return super().__getstate__() | {"_modules": {}, "_structures": outlines, "graph": (tensors, _described(graph))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tensors, description = state.pop("graph")
        super().__setstate__(state | {"_structures": tuple(map(pytree.tree_structure, state["_structures"]))})
        self.program = GraphModule(tensors, _graph_from(description))

    def _checked_tensors(self, leaves: list[Any]) -> list[Tensor]:
        tensors = []
        named: dict[str, int] = {}
        for x, expected in zip(leaves, self._expected, strict=True):
            if not isinstance(expected, tuple):
                if isinstance(x, Tensor) or x != expected:
                    raise ValueError(f"an argument is {x!r}, but was {expected!r} when the module was exported")
                continue
            dtype, *sizes = expected
            if not isinstance(x, Tensor):
                raise TypeError(f"an argument is a {type(x).__name__}, but was a tensor when the module was exported")
            if len(sizes) == x.dim():
                pairs = zip(sizes, x.shape, strict=True)
                sizes = [named.setdefault(size, own) if isinstance(size, str) else size for size, own in pairs]
            if list(x.shape) != sizes or x.dtype != dtype:
                raise ValueError(
                    f"an input is {x.dtype} of shape {tuple(x.shape)}, but has to be {dtype} of shape {tuple(sizes)}"
                )
            tensors.append(x.contiguous())
        return tensors

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = flattened(args, kwargs)
        if structure != self._structures[0]:
            raise ValueError(
                "the arguments have to be passed as they were to export(), with the same names and nesting"
            )
        tensors = self._checked_tensors(leaves)
        is_for_onnx = not is_compiled() and torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
        if is_for_onnx and self._is_seeded:
            raise ValueError("ONNX cannot draw the masks of a seed: export a predictor that has none")
        if self._is_seeded or is_for_onnx:
            key = tensors[0].new_zeros(2, dtype=torch.int64)
        else:
            key = draw_key_tensor(tensors[0].device, None, is_compiled())
        if is_for_onnx:
            with _ForOnnx():
                return pytree.tree_unflatten(self.program(key, *tensors), self._structures[1])
        return pytree.tree_unflatten(self.program(key, *tensors), self._structures[1])
