"""An RNN has its dropout inside. Here it is run a layer at a time, so that the dropout can take a key."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")

Drop = Callable[[Tensor], Tensor]


def in_one_buffer(mode: str, weights: Sequence[Tensor], has_biases: bool, directions: int) -> list[Tensor]:
    """Copies of one layer's weights, laid out as cuDNN wants them. Otherwise it copies them on each call, and warns."""
    gates = {"lstm": 4, "gru": 3}.get(mode, 1)
    hidden, is_projected = len(weights[0]) // gates, len(weights) // directions % 2
    options = {"bidirectional": directions == 2, "proj_size": len(weights[-1]) * is_projected, "device": "meta"}
    layer = nn.RNNBase(mode.upper(), weights[0].shape[1], hidden, 1, has_biases, **options)  # type: ignore[arg-type]
    layer.load_state_dict(dict(zip(layer.state_dict(), (x.clone() for x in weights), strict=True)), assign=True)
    layer.flatten_parameters()
    return [parameter.detach() for parameter in layer.parameters()]


def by_layers(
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
