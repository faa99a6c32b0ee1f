"""Makes one graph that runs all samples at any of the free sizes, from a function that runs one sample.

The function is traced with symbolic sizes and freed of writes. Then the rules that replay a record are traced
over that graph. The tracer would break convolutions, norms and attention into kernels that suit one batch size and
one device, so while it runs they are disguised as an operator that it cannot look into.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx

from ..._core import torch_private
from ..._core.keys import library
from ..._core.primitive import OPERATORS
from ..._core.torch_private import pytree
from ..._watch.operators import operator_of, results_of, tensors_in
from ..._watch.thread_state import mode_for, with_mode
from .._replay.batching import LAYERS, GivenKey, Instruction, Slot, converted, run_step

aten = torch.ops.aten

_VIEWS = aten.view.default, aten._unsafe_view.default


class _Disguised:
    """A call of an operator, apart from its tensors."""

    def __init__(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self.op, self.number = op, next(_numbers)
        self._leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self.is_single = torch_private.schema_of(op).returns[1:] == []
        _disguised[self.number] = self

    def arguments(self, tensors: list[Any]) -> tuple[tuple, dict[str, Any]]:
        given = iter(tensors)
        return pytree.tree_unflatten(
            [next(given) if isinstance(x, Tensor) else x for x in self._leaves], self._structure
        )


_numbers: Iterator[int] = count()
_disguised: WeakValueDictionary[int, _Disguised] = WeakValueDictionary()


def _shapes_of(number: int, tensors: list[Tensor]) -> list[Tensor]:
    call = _disguised[number]
    args, kwargs = call.arguments(tensors)
    # These ask how large the batch is only to choose a kernel, so the graph needs no guard on the answer.
    is_layer = operator_of(call.op).name.startswith(("conv", "linear"))
    with tensors[0].fake_mode.shape_env.suppress_guards() if is_layer else nullcontext():  # type: ignore[attr-defined]
        return [x.new_empty(x.shape) for x in results_of(call.op(*args, **kwargs))]


library.define("disguised(int number, Tensor[] tensors) -> Tensor[]")
torch.library.register_fake("dropout_ext::disguised", _shapes_of, lib=library)
_DISGUISED = torch.ops.dropout_ext.disguised.default


def _traced(function: Callable[..., Any], *inputs: Tensor) -> GraphModule:
    return make_fx(function, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*inputs)


def _as_reshapes(graph: GraphModule) -> GraphModule:
    """In a graph without writes, no view has to be one. That frees the graph from the strides that it was traced on."""
    for node in graph.graph.nodes:
        if node.target in _VIEWS:
            node.target = aten.reshape.default
        elif node.op == "call_function" and "as_strided" in str(node.target):
            raise RuntimeError("it gives a tensor explicit strides")
    graph.recompile()
    return graph


class _OverSamples(Interpreter):
    """Runs one sample's graph for several. Its first input, and all that depends on that, is a `Slot`."""

    def __init__(self, graph: GraphModule, samples: int) -> None:
        super().__init__(graph)
        self._samples, self.extra_traceback = samples, False

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function" or not isinstance(op := node.target, torch_private.OpOverload):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        args = tuple(list(x) if isinstance(x, list) else x for x in args)
        if op is _DISGUISED:
            call = _disguised[args[0]]
            op, (args, kwargs) = call.op, call.arguments(args[1])
        values = results_of(node.meta.get("val"))
        step = Instruction(
            op, list(args), dict(kwargs), [Slot(x.shape, 0) if isinstance(x, Tensor) else None for x in values]
        )
        is_random = op not in OPERATORS and operator_of(op).is_random(operator_of(op).bind(args, kwargs))
        if not (step.reads or is_random):
            results = results_of(op(*args, **kwargs))
        elif not any(step.results):  # it asks for a size
            results = [op(args[0].tensor[0], *args[1:])]
        else:
            for slot, tensor in zip(step.results, self._batched(step, is_random), strict=True):
                if slot is not None:
                    slot.tensor = tensor
            results = step.results
        return results if values is node.meta.get("val") else results[0]

    def _batched(self, step: Instruction, is_random: bool) -> Any:
        samples = self._samples
        if step.op is aten.copy.default:
            old, new = (x.tensor if type(x) is Slot else x[None] for x in step.args[:2])
            return [converted(samples, new, old.shape[1:], old.dtype, old.device)]
        if (primitive := OPERATORS.get(step.op)) and primitive.draws_noise:
            keys = step.args[primitive.tensors]
            if type(keys) is Slot:  # they count up from the first, which is all that a kernel needs
                step.args[primitive.tensors], step.stream = None, GivenKey(keys.tensor[0])
        if not is_random:
            return run_step(step, samples, 0, set())
        leaves, structure = pytree.tree_flatten((step.args, step.kwargs))
        leaves = [x.expand(samples, *x.shape) if isinstance(x, Tensor) else getattr(x, "tensor", x) for x in leaves]

        def draw(_: Tensor, leaves: list[Any]) -> Any:
            args, kwargs = pytree.tree_unflatten(leaves, structure)
            return step.op(*args, **kwargs)

        dims = 0, [0 if isinstance(x, Tensor) else None for x in leaves]
        return results_of(torch.vmap(draw, dims, randomness="different")(torch.empty(samples), leaves))


class Tracer:
    def __init__(self) -> None:
        self._calls: list[_Disguised] = []
        self._mode = mode_for(self._disguise)

    def _disguise(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        operator, primitive = operator_of(op), OPERATORS.get(op)
        if primitive and primitive.gives("expansion") and not primitive.gives("over_samples"):
            return with_mode(self._mode, primitive.expansion, *primitive.complete(args))  # vmap would fix its sizes
        is_symbolic = any(isinstance(x, torch.SymInt) for x in pytree.tree_leaves((args, kwargs)))
        if operator.name not in LAYERS or is_symbolic or operator.written(args, kwargs):
            return op(*args, **kwargs)
        self._calls.append(call := _Disguised(op, args, kwargs))
        results = _DISGUISED(call.number, tensors_in(pytree.tree_leaves((args, kwargs))))
        return results[0] if call.is_single else tuple(results)

    def _disguising(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Tensor) -> Any:
            with torch_private.below_autograd():
                return with_mode(self._mode, function, *inputs)

        return run

    def over_samples(self, sample: Callable[..., list[Tensor]], *inputs: Tensor) -> Callable[..., list[Tensor]]:
        """For `graph_of`: ``sample`` as a function whose first input and whose results have a dimension of samples."""
        with_writes = _traced(self._disguising(sample), *inputs)
        graph = _as_reshapes(_traced(torch.func.functionalize(with_writes), *inputs))

        def run(keys: Tensor, *tensors: Tensor) -> list[Tensor]:
            slot = Slot(keys.shape[1:], 0)
            slot.tensor, samples = keys, keys.shape[0]
            outputs = _OverSamples(graph, samples).run(slot, *tensors)
            return [x.tensor if type(x) is Slot else x.expand(samples, *x.shape) for x in outputs]

        return self._disguising(run)

    def graph_of(self, function: Callable[..., Any], *inputs: Tensor) -> GraphModule:
        module = _traced(function, *inputs)
        graph = module.graph
        for node in graph.find_nodes(op="call_function", target=_DISGUISED):
            call = _disguised[node.args[0]]
            node.target, (node.args, node.kwargs) = call.op, call.arguments(node.args[1])
            for user in list(node.users) if call.is_single else ():
                user.replace_all_uses_with(node)
                graph.erase_node(user)
        graph.eliminate_dead_code()
        for node in graph.nodes:
            node.meta.clear()  # its fake tensors could be neither copied nor saved
        return _as_reshapes(module)
