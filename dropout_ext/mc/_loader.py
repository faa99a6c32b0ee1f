"""Feeds a loader's batches to a model, and joins their predictions along the dimension that counts examples."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.torch_private import pytree
from ._draws import Draws, batch_dims
from ._prediction import Prediction, combined

_MOVABLE = Tensor, PackedSequence


class Part(NamedTuple):
    """The prediction for one batch and one output."""

    prediction: Prediction
    batch_dim: int  # of the output
    class_dim: int | None  # which the scores lack


def model_inputs(batch: Any) -> Any:
    return batch[0] if isinstance(batch, (tuple, list)) and not isinstance(batch, PackedSequence) else batch


def as_arguments(inputs: Any, device: torch.device) -> tuple[tuple, dict[str, Any]]:
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    inputs = pytree.tree_map_only(_MOVABLE, lambda x: x.to(device), inputs, lambda x: isinstance(x, _MOVABLE))
    if isinstance(inputs, dict):
        return (), inputs
    return tuple(inputs) if type(inputs) in (tuple, list) else (inputs,), {}


def with_progress(loader: Iterable, shown: bool) -> Iterator:
    from tqdm.auto import tqdm  # slow to import

    return iter(tqdm(loader, desc="MC dropout", unit="batch", disable=not shown))


def batch_dim_of(draws: Draws, index: int, class_dim: int | None) -> int:
    """Where an output has its examples. If no dimension has their number, as for flattened tokens, it is the first."""
    shape, examples = draws.first.outputs[index].shape, draws.examples()
    candidates = [dim for dim, size in enumerate(shape) if size == examples and dim != class_dim]
    if candidates in ([], [0]):
        return 0
    if examples == 1:  # any would do for this batch, so the other batches decide
        return -1 if len(candidates) > 1 else candidates[0]
    dims = batch_dims(shape, draws.on_one_example("predict_loader").outputs[index].shape, examples)
    return dims[0] if dims else 0


def joined(parts: list[Part]) -> Prediction:
    if len(dims := {part.batch_dim for part in parts} - {-1} or {0}) > 1:
        raise ValueError(f"batches have their examples along different dimensions, {sorted(dims)}, of the output")
    (dim,), class_dim = dims, parts[0].class_dim
    is_even = len({(*part.prediction.mean.shape[:dim], *part.prediction.mean.shape[dim + 1 :]) for part in parts}) == 1
    along = {"output": dim, "stack": dim + 1, "score": dim - (class_dim is not None and class_dim < dim)}

    def join(tensors: list[Tensor], shape: str) -> Any:
        tensors = [x if x.dim() > along[shape] else x.unsqueeze(-1) for x in tensors]
        if is_even:
            return torch.cat(tensors, along[shape])
        return [example for x in tensors for example in x.unbind(along[shape])]

    return combined([part.prediction for part in parts], join)
