"""What is timed: each feature, and the quickest way to the same result in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dropout_ext as dx
import dropout_ext.functional as DF

P = 0.1
SAMPLES = 64
_SPREAD = (P / (1 - P)) ** 0.5

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Operation:
    function: Function
    module: Function | None
    stock: Function
    ranks: tuple[int, ...] | None = None  # those it takes, if not all
    patchable: bool = False  # `stock` runs our kernel under `patch`
    peers: dict[str, Function] = field(default_factory=dict)
    # Inputs after x, as the number of x's last dimensions that each has; None is all.
    more_inputs: tuple[int | None, ...] = ()
    outputs: int = 1  # tensors of x's size that it writes


def _standard(name: str, module: str, ranks: tuple[int, ...] | None = None, **options: bool) -> Operation:
    function = partial(getattr(DF, name), p=P, training=True, **options)
    return Operation(function, getattr(dx, module)(P, **options), getattr(nn, module)(P, **options), ranks, True)


def _drop_path(x: Tensor) -> Tensor:
    return x * x.new_empty(len(x), *[1] * (x.dim() - 1)).bernoulli_(1 - P).div_(1 - P)


def _chain(dropout: Function) -> Function:
    return lambda x, bias, residual: residual + dropout(F.gelu(x + bias), P)


def _then_norm(dropout_add: Function) -> Function:
    return lambda x, residual, weight, bias: F.layer_norm(dropout_add(x, residual), x.shape[-1:], weight, bias)


def operations() -> dict[str, Operation]:
    """Made afresh for each case, since eval mode changes the modules."""
    half_width = 3**0.5 * _SPREAD
    return {
        "dropout": _standard("dropout", "Dropout"),
        "dropout_inplace": _standard("dropout", "Dropout", inplace=True),
        "dropout1d": _standard("dropout1d", "Dropout1d", (3,)),
        "dropout2d": _standard("dropout2d", "Dropout2d", (4,)),
        "dropout3d": _standard("dropout3d", "Dropout3d", (5,)),
        "alpha": _standard("alpha_dropout", "AlphaDropout"),
        "feature_alpha": _standard("feature_alpha_dropout", "FeatureAlphaDropout", (3, 4, 5)),
        "gaussian": Operation(
            partial(DF.gaussian_dropout, p=P),
            dx.GaussianDropout(P),
            lambda x: x * torch.empty_like(x).normal_(1, _SPREAD),
        ),
        "uniform": Operation(
            partial(DF.uniform_dropout, p=P),
            dx.UniformDropout(P),
            lambda x: x * torch.empty_like(x).uniform_(1 - half_width, 1 + half_width),
        ),
        "gaussian_noise": Operation(
            partial(DF.gaussian_noise, std=P), dx.GaussianNoise(P), lambda x: x.add(torch.randn_like(x), alpha=P)
        ),
        "drop_path": Operation(partial(DF.drop_path, p=P), dx.DropPath(P), _drop_path, (2, 3, 4, 5)),
        # A compiler can fuse this sum, which timing the layer alone would not show.
        "residual_drop_path": Operation(
            lambda x, residual: residual + DF.drop_path(x, P),
            None,
            lambda x, residual: residual + _drop_path(x),
            (2, 3, 4, 5),
            more_inputs=(None,),
        ),
        "fused": Operation(
            lambda x, bias, residual: DF.fused_dropout(x, P, bias=bias, activation="gelu", residual=residual),
            dx.FusedDropout(P, "gelu"),
            _chain(F.dropout),
            peers={"our dropout in a chain": _chain(DF.dropout)},
            more_inputs=(1, None),
        ),
        "add_norm": Operation(
            partial(DF.dropout_add_norm, p=P),
            None,
            _then_norm(lambda x, residual: residual + F.dropout(x, P)),
            peers={
                "no dropout": _then_norm(torch.add),
                "fused_dropout and a norm": _then_norm(lambda x, residual: DF.fused_dropout(x, P, residual=residual)),
            },
            more_inputs=(None, 1, 1),
        ),
        "add_norm_eval": Operation(
            partial(DF.dropout_add_norm, training=False),
            None,
            _then_norm(lambda x, residual: residual + F.dropout(x, P, False)),
            more_inputs=(None, 1, 1),
        ),
        "mc": Operation(
            partial(DF.mc_dropout, p=P, samples=SAMPLES),
            None,
            lambda x: F.dropout(x.expand(SAMPLES, *x.shape), P),
            peers={"stacked torch calls": lambda x: torch.stack([F.dropout(x, P) for _ in range(SAMPLES)])},
            outputs=SAMPLES,
        ),
    }
