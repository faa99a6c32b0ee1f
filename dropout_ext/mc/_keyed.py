"""PyTorch's random operators, rewritten as pure functions of a key."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .._core.layout import Dims, Walk, layout_of
from .._core.noise_kinds import noise_of
from .._ops.noise import write_noise as launch
from ._operators import tensors_in

Drop = Callable[[Tensor], Tensor]


def noise(x: Tensor, key: Tensor, kind: str, p: float, order: Dims, shared: Dims, spare: bool = False) -> Tensor:
    """One sample for a key of shape (2,), or many for keys of consecutive samples, of shape (samples, 2).

    For many, ``x`` either has a leading dimension of samples too or is fanned out. If ``spare``, it may be overwritten.
    """
    if key.dim() == 1:
        words, walk = key.tolist(), Walk(order, shared, False)
    else:
        words = key[0].tolist()
        walk = Walk((0, *(dim + 1 for dim in order)), tuple(dim + 1 for dim in shared), True)
        if x.dim() == len(order):
            x = x.expand(len(key), *x.shape)
    if not x.numel():
        return x.clone()
    layout = layout_of(x.shape, *walk)
    return launch(x, words, noise_of(kind, p), layout, x if spare and x.stride() == layout.strides else None)


def seeded(key: Tensor, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Any random operator, drawing from a generator state that the key fixes."""
    device = torch.device(kwargs.get("device") or next((x.device for x in tensors_in(args)), "cpu"))
    seed, offset = key.tolist()
    generators = torch if device.type == "cpu" else torch.get_device_module(device)
    where = () if device.type == "cpu" else (device,)
    saved = generators.get_rng_state(*where)
    generators.set_rng_state(torch.Generator(device).manual_seed((seed + offset) % 2**64).get_state(), *where)
    try:
        return op(*args, **(kwargs | {"generator": None} if "generator" in kwargs else kwargs))
    finally:
        generators.set_rng_state(saved, *where)


def attention(call: dict[str, Any], drop: Drop) -> Tensor:
    """``scaled_dot_product_attention`` written out, so that dropout can reach the weights."""
    dtype, mask, scale = call["query"].dtype, call["attn_mask"], call["scale"]
    query, key, value = call["query"], call["key"], call["value"]
    if dtype.itemsize < 4:
        query, key = query.float(), key.float()
    if call["enable_gqa"]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (query @ key.mT).mul_(1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if call["is_causal"]:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill_(future, -math.inf)
    if mask is None:
        return drop(scores.softmax(-1).to(dtype)) @ value
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    # A query that may attend to nothing gets zeros, as in PyTorch.
    blind = mask.isneginf().all(-1, keepdim=True)
    weights = scores.add_(mask.masked_fill(blind, 0.0)).softmax(-1)
    return (drop(weights.to(dtype)) @ value).masked_fill_(blind, 0.0)


def recurrent_layer(op: OpOverload, x: Tensor, state: Any, *weights: Tensor, **options: Any) -> Any:
    with warnings.catch_warnings():
        # cuDNN copies one layer's weights out of the module's flat buffer, and says so.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        return op(x, hx=state, params=weights, **options)


def recurrent(op: OpOverload, call: dict[str, Any], drop: Drop, run: Callable[..., Any]) -> tuple[Tensor, ...]:
    """An RNN, LSTM or GRU as one call a layer, with dropout between them. ``run`` makes each call."""
    options = dict(call)
    x = options.pop("data" if "data" in options else "input")
    state, weights, layers = options.pop("hx"), options.pop("params"), options["num_layers"]
    options |= {"num_layers": 1, "dropout": 0.0, "train": False}
    directions, share = 1 + options["bidirectional"], len(weights) // layers
    finals = []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        initial = state[rows] if isinstance(state, Tensor) else [part[rows] for part in state]
        own = weights[layer * share : (layer + 1) * share]
        x, *final = run(recurrent_layer, op, drop(x) if layer else x, initial, *own, **options)
        finals.append(final)
    return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))
