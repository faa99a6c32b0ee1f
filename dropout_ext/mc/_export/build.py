"""Traces a prediction, statistics and all, into one graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from ..._core.torch_private import pytree
from ..._watch import ModelCall
from ..._watch.call import Exported
from .._draws import Draws
from .._statistics import Head, Statistics, with_samples
from .module import ExportedPredictor, flattened
from .shapes import Sizes, free_sizes, widened
from .symbolic import SymbolicSizes
from .tracing import Tracer


def _with_tensors(call: ModelCall, tensors: Sequence[Tensor]) -> tuple[tuple, dict[str, Any]]:
    (leaves, structure), given = flattened(call.args, call.kwargs), iter(tensors)
    return pytree.tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves], structure)


def example_for(call: ModelCall, dynamic_shapes: Any, batch_dim: int) -> tuple[ModelCall, list[Sizes]]:
    """The call to trace, and the free sizes of each of its tensors."""
    leaves, _ = flattened(call.args, call.kwargs)
    if strange := [type(x).__name__ for x in leaves if not isinstance(x, (Tensor, int, float, str, type(None)))]:
        raise TypeError(f"export takes tensors, numbers and strings in containers, but got a {strange[0]}")
    if not (tensors := [x for x in leaves if isinstance(x, Tensor)]):
        raise ValueError("export needs a tensor among the inputs")
    free = free_sizes(call, dynamic_shapes, batch_dim)
    args, kwargs = _with_tensors(call, list(map(widened, tensors, free)))
    return replace(call, args=args, kwargs=kwargs, serves_other_inputs=True), free


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"the model cannot be exported, because {reason}")


def _check_exportable(draws: Draws, is_seeded: bool) -> None:
    if draws.why_not_replayed or draws.replay is None:
        _refuse(str(draws.why_not_replayed))
    if reads := [step for step in draws.replay.steps if step.seen]:
        _refuse(f"its Python reads sampled values{reads[0].line}")
    if draws.first.tensors.written is None:
        _refuse("it changes its own state as it runs")
    if is_seeded and (own := [visit.site for visit in draws.first.visits if visit.rate is None]):
        _refuse(f"{own[0]} draws its own random numbers, which a module cannot make follow seed=")


def _keys(draws: Draws) -> Tensor:
    """Of shape (samples, masks, 2). Each call adds its own key to these, unless there is a seed."""
    streams = list(draws.first.streams) or [draws.call.stream]
    keys = torch.tensor([stream.key(0) for stream in streams], device="cpu").repeat(draws.options.samples, 1, 1)
    keys[..., 1] += torch.arange(len(keys), device="cpu")[:, None]
    return keys


def _as_attributes(module: GraphModule, state: list[Tensor]) -> None:
    """Turns the graph's first inputs, which stand for these tensors, into the module's parameters and buffers."""
    graph, numbers = module.graph, {"_param_constant": count(), "_tensor_constant": count()}
    held = dict(zip(graph.find_nodes(op="placeholder"), state, strict=False))
    held |= {node: getattr(module, node.target) for node in graph.find_nodes(op="get_attr")}
    for name in {node.target for node in graph.find_nodes(op="get_attr")}:
        delattr(module, name)
    for user in list(graph.nodes):
        for node in (node for node in user.all_input_nodes if node in held and node.users):
            kind = "_param_constant" if isinstance(x := held[node], nn.Parameter) else "_tensor_constant"
            register: Any = module.register_parameter if isinstance(x, nn.Parameter) else module.register_buffer
            register(name := f"{kind}{next(numbers[kind])}", x)
            with graph.inserting_before(user):
                node.replace_all_uses_with(graph.get_attr(name))
    for node in held:
        graph.erase_node(node)


def exported(
    draws: Draws,
    free: list[Sizes],
    heads: Mapping[str | None, Head],
    quantiles: Sequence[float] | None,
    is_seeded: bool,
    allows_conditions: bool,
) -> ExportedPredictor:
    """``allows_conditions`` says whether the module may refuse some values of the free sizes."""
    _check_exportable(draws, is_seeded)
    call, first, (samples, chunk_size, *_) = draws.call, draws.first, draws.options
    leaves, structure = flattened(call.args, call.kwargs)
    tensors, state = [x for x in leaves if isinstance(x, Tensor)], first.tensors.originals
    keys, results = _keys(draws).to(tensors[0].device), dict[str, Any]()

    # The model's tensors are inputs too, so that no value of theirs can get into the graph.
    def sample(keys: Tensor, *given: Tensor) -> list[Tensor]:
        written = first.tensors.written or ()
        stand_ins = {id(x): own.clone() if id(x) in written else own for x, own in zip(state, given, strict=False)}
        runner = draws.on_inputs(*_with_tensors(call, given[len(state) :]))
        return runner.run(exported=Exported(keys, stand_ins, first.mask_origins)).outputs

    def prediction(*given: Tensor) -> list[Tensor]:
        own, (key, *inputs) = given[: len(state)], given[len(state) :]
        chunks = [run(part, *own, *inputs) for part in (key + keys).split(chunk_size or samples)]
        summaries = {}
        for (name, head), parts in zip(heads.items(), zip(*chunks, strict=True), strict=True):
            statistics = Statistics(head, parts[0], differentiable=True)
            for part in parts:
                statistics.add(part)
            summaries[name] = with_samples(statistics.result(samples), torch.cat(parts), head, quantiles, False)
        flat, results["structure"] = pytree.tree_flatten(summaries.get(None, summaries))
        return flat

    sizes, tracer = SymbolicSizes(), Tracer()
    try:
        own, inputs = [sizes.fake(x, {}) for x in state], list(map(sizes.fake, tensors, free))
        with torch.no_grad():
            run: Callable[..., list[Tensor]] = tracer.over_samples(sample, sizes.fake(keys[0], {}), *own, *inputs)
            module = tracer.graph_of(prediction, *own, sizes.fake(keys[0, 0], {}), *inputs)
    except (RuntimeError, TypeError) as error:
        raise RuntimeError(f"the model cannot be exported, because tracing it raised {error!r}") from error
    if reason := sizes.why_not_free(allows_conditions):
        _refuse(reason)
    _as_attributes(module, state)
    sizes.add_checks(module.graph, [{}, *free])
    module.recompile()
    own_sizes = iter(free)
    expected = [_expected(x, next(own_sizes)) if isinstance(x, Tensor) else x for x in leaves]
    return ExportedPredictor(module, expected, (structure, results["structure"]), is_seeded)


def _expected(x: Tensor, free: Sizes) -> tuple:
    return x.dtype, *(free[dim].name if dim in free else size for dim, size in enumerate(x.shape))
