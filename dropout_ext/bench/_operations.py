"""What is timed: each feature, and the quickest way to the same result in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from math import inf, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dropout_ext as dx
import dropout_ext.functional as DF

P = 0.1
SAMPLES = 64
_SPREAD = (P / (1 - P)) ** 0.5

Function = Callable[..., Tensor]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operation:
    function: Function
    module: Function | None
    stock: Function
    ranks: tuple[int, ...] | None = None  # of the shapes that it takes, if not all
    patchable: bool = False  # `stock` runs our kernel under `patch`
    peers: dict[str, Function] = field(default_factory=dict)
    inputs: Callable[[Shape], list[Shape]] = lambda shape: [shape]
    # The elements of the largest tensor that any contender writes.
    largest: Callable[[Shape], int] = prod
    usual_shape: Shape | None = None
    is_elementwise: bool = True  # so its time is set beside a copy's
    trains: bool = True


def _standard(name: str, module: str, ranks: tuple[int, ...] | None = None, **options: bool) -> Operation:
    function = partial(getattr(DF, name), p=P, training=True, **options)
    return Operation(function, getattr(dx, module)(P, **options), getattr(nn, module)(P, **options), ranks, True)


def _drop_path(x: Tensor) -> Tensor:
    return x * x.new_empty(len(x), *[1] * (x.dim() - 1)).bernoulli_(1 - P).div_(1 - P)


def _chain(dropout: Function) -> Function:
    return lambda x, bias, residual: residual + dropout(F.gelu(x + bias), P)


def _then_norm(dropout_add: Function) -> Function:
    return lambda x, residual, weight, bias: F.layer_norm(dropout_add(x, residual), x.shape[-1:], weight, bias)


def written_out(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *, is_causal: bool) -> Tensor:
    """The best attention that a user could write with our elementwise dropout."""
    if key.shape[-3] != query.shape[-3]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = (query.to(wide) * query.shape[-1] ** -0.5) @ key.to(wide).mT
    if is_causal:
        mask = scores.new_full(scores.shape[-2:], -inf).triu(1)
    if mask is not None:
        scores = scores.add_(torch.where(mask, 0.0, -inf) if mask.dtype == torch.bool else mask)
    return (DF.dropout(scores.softmax(-1), P) @ value.to(wide)).to(query.dtype)


def _attention(is_causal: bool) -> Operation:
    """Its shape is batch x heads x tokens x width."""
    plain = partial(F.scaled_dot_product_attention, is_causal=is_causal)
    return Operation(
        partial(DF.scaled_dot_product_attention, dropout_p=P, is_causal=is_causal),
        None,
        partial(plain, dropout_p=P),
        (4,),
        patchable=True,
        peers={"no dropout": plain, "written out": partial(written_out, is_causal=is_causal)},
        inputs=lambda shape: [shape] * 3,
        largest=lambda shape: prod(shape[:3]) * max(shape[2:]),
        usual_shape=(1, 12, 512, 64),
        is_elementwise=False,
    )


def _mask_for_each_row(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    masked = F.dropout(weight.expand(len(x), -1, -1), P)
    return torch.bmm(masked, x.unsqueeze(2)).squeeze(2) + F.dropout(bias.expand(len(x), -1), P)


def _linear(
    ours: Function, stock: Function, largest: Callable[[Shape], int] = lambda shape: prod(sorted(shape)[1:])
) -> Operation:
    """Its shape is rows x in x out."""
    return Operation(
        ours,
        None,
        stock,
        (3,),
        peers={"no dropout": F.linear},
        inputs=lambda shape: [shape[:2], (shape[2], shape[1]), shape[2:]],
        largest=largest,
        usual_shape=(32, 512, 512),
        is_elementwise=False,
    )


def _prediction() -> Operation:
    """Samples of a classifier with two hidden layers. Its shape is rows x width."""

    @cache
    def parts(width: int, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
        hidden = [part for _ in range(2) for part in (nn.Linear(width, width), nn.ReLU(), nn.Dropout(P))]
        model = nn.Sequential(*hidden, nn.Linear(width, 10)).to(device, dtype).requires_grad_(False)
        return model, (predictor := dx.MCPredictor(model, SAMPLES)), predictor.prepare()

    def predicted(x: Tensor, prepared: bool = True) -> Tensor:
        return parts(x.shape[1], x.dtype, x.device)[1 + prepared](x).mean

    def repeated(x: Tensor) -> Tensor:
        logits = parts(x.shape[1], x.dtype, x.device)[0](x.repeat(SAMPLES, 1)).view(SAMPLES, len(x), -1)
        return torch.std_mean(logits.softmax(2), 0)[1]

    def largest(shape: Shape) -> int:
        return max(SAMPLES * shape[0], shape[1]) * max(shape[1], 10)

    return Operation(
        predicted,
        None,
        repeated,
        (2,),
        peers={"unprepared": partial(predicted, prepared=False)},
        largest=largest,
        usual_shape=(128, 512),
        is_elementwise=False,
        trains=False,
    )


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
            inputs=lambda shape: [shape, shape],
        ),
        "fused": Operation(
            lambda x, bias, residual: DF.fused_dropout(x, P, bias=bias, activation="gelu", residual=residual),
            dx.FusedDropout(P, "gelu"),
            _chain(F.dropout),
            peers={"our dropout in a chain": _chain(DF.dropout)},
            inputs=lambda shape: [shape, shape[-1:], shape],
        ),
        "add_norm": Operation(
            partial(DF.dropout_add_norm, p=P),
            None,
            _then_norm(lambda x, residual: residual + F.dropout(x, P)),
            peers={
                "no dropout": _then_norm(torch.add),
                "fused_dropout and a norm": _then_norm(lambda x, residual: DF.fused_dropout(x, P, residual=residual)),
            },
            inputs=lambda shape: [shape, shape, shape[-1:], shape[-1:]],
        ),
        "add_norm_eval": Operation(
            partial(DF.dropout_add_norm, training=False),
            None,
            _then_norm(lambda x, residual: residual + F.dropout(x, P, False)),
            inputs=lambda shape: [shape, shape, shape[-1:], shape[-1:]],
        ),
        "mc": Operation(
            partial(DF.mc_dropout, p=P, samples=SAMPLES),
            None,
            lambda x: F.dropout(x.expand(SAMPLES, *x.shape), P),
            peers={"stacked torch calls": lambda x: torch.stack([F.dropout(x, P) for _ in range(SAMPLES)])},
            largest=lambda shape: SAMPLES * prod(shape),
            usual_shape=(4, 16, 16, 16),
        ),
        "attention": _attention(is_causal=False),
        "causal_attention": _attention(is_causal=True),
        "dropconnect": _linear(partial(DF.dropconnect_linear, p=P), _mask_for_each_row, prod),
        "dropconnect_one_mask": _linear(
            partial(DF.dropconnect_linear, p=P, per_example=False),
            lambda x, weight, bias: F.linear(x, F.dropout(weight, P), bias),
        ),
        "fast_dropout": _linear(
            partial(DF.fast_dropout_linear, p=P), lambda x, weight, bias: F.linear(F.dropout(x, P), weight, bias)
        ),
        "mc_predict": _prediction(),
    }
