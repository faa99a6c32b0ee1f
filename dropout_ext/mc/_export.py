"""Turns a Monte Carlo prediction into a plain module, with none of the model's Python in it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .._core.keys import draw_key_tensor
from .._core.torch_private import pytree
from .._core.tracing import is_compiled
from ._draws import Draws
from ._replay.tracing import Tracer, with_free_batch
from ._statistics import Head, Statistics, with_samples


class ExportedPredictor(nn.Module):
    """What `MCPredictor.export` returns. It shares its parameters with the model."""

    def __init__(
        self, graph: GraphModule, inputs: list[Any], structures: tuple[Any, Any], is_batched: list[bool]
    ) -> None:
        super().__init__()
        self.program, (self._input_structure, self._output_structure) = graph, structures
        # For each input: the sizes and dtype of a tensor, with None for the batch, or else the value itself.
        batched = iter(is_batched)
        self._expected = [
            (True, ((None, *x.shape[1:]) if next(batched) else tuple(x.shape), x.dtype))
            if isinstance(x, Tensor)
            else (False, x)
            for x in inputs
        ]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, dict(sorted(kwargs.items()))))
        if structure != self._input_structure:
            raise ValueError(
                "the arguments have to be passed as they were to export(), with the same names and nesting"
            )
        tensors, batch = [], None
        for x, (is_tensor, expected) in zip(leaves, self._expected, strict=True):
            if not is_tensor:
                if x != expected:
                    raise ValueError(f"an argument is {x!r}, but was {expected!r} when the module was exported")
                continue
            sizes, dtype = expected
            if sizes and sizes[0] is None and x.dim():
                batch = x.shape[0] if batch is None else batch
                sizes = batch, *sizes[1:]
            if x.shape != sizes or x.dtype != dtype:
                raise ValueError(
                    f"an input is {x.dtype} of shape {tuple(x.shape)}, but has to be {dtype} of shape {sizes}"
                )
            tensors.append(x.contiguous())
        key = draw_key_tensor(tensors[0].device, None, is_compiled())
        return pytree.tree_unflatten(self.program(key, *tensors), self._output_structure)


def _one_sample(draws: Draws, leaves: list[Any], structure: Any) -> Callable[..., list[Tensor]]:
    """The model as a function of one sample's keys and the input tensors."""

    def run(keys: Tensor, *tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        args, kwargs = pytree.tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves], structure)
        return draws.on_inputs(args, kwargs).run(exported_keys=keys).outputs

    return run


def exported(
    draws: Draws,
    heads: Mapping[str | None, Head],
    samples: int,
    chunk_size: int | None,
    quantiles: Sequence[float] | None,
) -> ExportedPredictor:
    call, first = draws.runner.call, draws.first
    reason = draws.why_not_replayed or (
        draws.replay and draws.replay.python_sees_samples and "its Python reads sampled values"
    )
    if reason or first.tensors.has_changed:
        raise RuntimeError(f"the model cannot be exported, because {reason or 'it changes its own state as it runs'}")
    leaves, structure = pytree.tree_flatten((call.args, dict(sorted(call.kwargs.items()))))
    if strange := [x for x in leaves if not isinstance(x, (Tensor, int, float, str, type(None)))]:
        raise TypeError(
            f"export takes tensors, numbers and strings in containers, but got a {type(strange[0]).__name__}"
        )
    tensors, examples = [x.detach() for x in leaves if isinstance(x, Tensor)], draws.examples()
    if not examples:
        raise ValueError("export needs an input with at least one example along its dimension 0")
    is_batched = [x.shape[:1] == (examples,) for x in tensors]
    # The tracer takes a size of 1 to be fixed.
    tensors = [
        torch.cat([x, x]) if batched and examples == 1 else x.contiguous()
        for x, batched in zip(tensors, is_batched, strict=True)
    ]

    device, masks = tensors[0].device, max(1, len(first.streams))
    # Added to a call's one key, it gives a seed to each mask and an offset to each sample.
    steps = torch.zeros(samples, masks, 2, dtype=torch.int64)
    steps[..., 0], steps[..., 1] = torch.arange(masks) * 0x1E3779B97F4A7C15, torch.arange(samples)[:, None]
    steps, results = steps.to(device), dict[str, Any]()

    def prediction(key: Tensor, *tensors: Tensor) -> list[Tensor]:
        chunks = [run(keys, *tensors) for keys in (key + steps).split(chunk_size or samples)]
        summaries = {}
        for (name, head), parts in zip(heads.items(), zip(*chunks, strict=True), strict=True):
            statistics = Statistics(head, parts[0], differentiable=True)
            for part in parts:
                statistics.add(part)
            summaries[name] = with_samples(statistics.result(samples), torch.cat(parts), head, quantiles, False)
        flat, results["structure"] = pytree.tree_flatten(summaries.get(None, summaries))
        return flat

    sizes, real = ShapeEnv(), [steps[0].clone(), steps[0, 0].clone(), *tensors]
    keys, key, *fakes = with_free_batch(real, [False, False, *is_batched], sizes)
    tracer = Tracer()
    try:
        with torch.no_grad():
            run = tracer.over_samples(_one_sample(draws, leaves, structure), keys, *fakes)
            graph = tracer.graph_of(prediction, key, *fakes)
    except (RuntimeError, TypeError) as error:
        raise RuntimeError(f"the model cannot be exported, because tracing it raised {error!r}") from error
    if sizes.guards:
        needs = sizes.guards[0].expr
        raise RuntimeError(f"the model cannot be exported, because it depends on the batch size: it needs {needs}")
    return ExportedPredictor(graph, leaves, (structure, results["structure"]), is_batched)
