"""Attention and RNNs have their dropout inside. Here they are written out, so that it can take a key."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")

Drop = Callable[[Tensor], Tensor]


def attention(call: dict[str, Any], drop: Drop) -> Tensor:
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


def in_one_buffer(mode: str, weights: Sequence[Tensor], has_biases: bool, directions: int) -> list[Tensor]:
    """Copies of one layer's weights, laid out as cuDNN wants them. Otherwise it copies them on each call, and warns."""
    gates = {"lstm": 4, "gru": 3}.get(mode, 1)
    hidden, is_projected = len(weights[0]) // gates, len(weights) // directions % 2
    options = {"bidirectional": directions == 2, "proj_size": len(weights[-1]) * is_projected, "device": "meta"}
    layer = nn.RNNBase(mode.upper(), weights[0].shape[1], hidden, 1, has_biases, **options)  # type: ignore[arg-type]
    layer.load_state_dict(dict(zip(layer.state_dict(), (x.clone() for x in weights), strict=True)), assign=True)
    layer.flatten_parameters()
    return [parameter.detach() for parameter in layer.parameters()]


def recurrent(
    call: dict[str, Any], drop: Drop, run: Callable[[dict[str, Any]], Sequence[Tensor]]
) -> tuple[Tensor, ...]:
    """An RNN, LSTM or GRU as one call a layer, with dropout between them. ``run`` makes each call."""
    first = "data" if "data" in call else "input"
    x, state, weights, layers = call[first], call["hx"], call["params"], call["num_layers"]
    directions, share = 1 + call["bidirectional"], len(weights) // layers
    finals = []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        initial = state[rows] if isinstance(state, Tensor) else [part[rows] for part in state]
        own = {first: drop(x) if layer else x, "hx": initial, "params": weights[layer * share : (layer + 1) * share]}
        x, *final = run(call | own | {"num_layers": 1})
        finals.append(final)
    return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))
