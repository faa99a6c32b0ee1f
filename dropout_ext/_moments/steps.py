"""What each kind of layer does to the distribution of its input, as a step of moment propagation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import sum_dtype, without_autocast
from ..functional._fast_dropout import added_by_dropout, linear_variance, with_room_to_square
from . import rules


class Units(NamedTuple):
    """The distribution of a layer's units, for a batch of examples that are independent of each other."""

    mean: Tensor  # (examples, units)
    variance: Tensor | None = None  # (examples, units), or None before the first noise
    # (examples, groups, size, size), or None if all units are independent. A group is a run of units that one linear
    # layer computed together, and groups are independent. The diagonal is out of date: `variance` takes its place.
    covariance: Tensor | None = None


# Takes the units, and then the weights of its layer if that has any.
Step = Callable[..., Units]


def _wide(x: Tensor) -> Tensor:
    return x.to(sum_dtype(x.dtype))


def _plus(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first + second


def _scaled(units: Units, gain: float) -> Units:
    if gain == 1:
        return units
    return Units(units.mean * gain, *(None if part is None else part * gain**2 for part in units[1:]))


def multiplied_by_noise(units: Units, p: float, gain: float = 1.0) -> Units:
    """Each unit times its own noise, which has mean ``gain`` and variance ``gain^2 p / (1 - p)``."""
    added = added_by_dropout(with_room_to_square(units.mean), units.variance, p)
    return _scaled(Units(units.mean, _plus(units.variance, added), units.covariance), gain)


def with_added_noise(units: Units, std: float) -> Units:
    added = torch.full_like(with_room_to_square(units.mean), std**2)
    return Units(units.mean, _plus(units.variance, added), units.covariance)


def through_relu(units: Units) -> Units:
    if units.variance is None:
        return Units(units.mean.relu())
    wide = _wide(units.mean), _wide(units.variance)
    return _activated(units, rules.relu_moments(*wide), None if units.covariance is None else rules.relu_series(*wide))


def through_sigmoid(units: Units, integrate: bool) -> Units:
    if units.variance is None:
        return Units(units.mean.sigmoid())
    wide = _wide(units.mean), _wide(units.variance)
    if integrate:
        return _activated(units, *rules.sigmoid_moments_and_series(*wide))
    return _activated(units, rules.probit_sigmoid_moments(*wide), None)


def _activated(units: Units, moments: rules.Moments, series: rules.Series | None) -> Units:
    assert units.variance is not None
    mean, variance = moments
    covariance = None
    if units.covariance is not None and series is not None:
        groups = units.covariance.shape[:-1]
        before, after, first, second, third = (x.reshape(groups) for x in (_wide(units.variance), variance, *series))
        covariance = rules.activated_covariance(units.covariance, before, after, (first, second, third))
    return Units(mean.to(units.mean.dtype), variance.to(units.variance.dtype), covariance)


def through_mask_and_activation(units: Units, p: float, gain: float, activation: Step, at_zero: float) -> Units:
    """Dropout and then an activation, whose input is far from normal.

    A dropped unit comes out as ``at_zero`` and a kept one as if there were no mask, so the mask can be applied last.
    """
    kept = activation(_scaled(units, gain / (1 - p)))
    out = multiplied_by_noise(Units(kept.mean - at_zero, kept.variance, kept.covariance), p, 1 - p)
    return Units(out.mean + at_zero, out.variance, out.covariance)


def _weighted_covariance(units: Units, weight: Tensor) -> Tensor:
    """``W C`` for the covariance C of each vector that the linear layer takes, in shape (vectors, out, in)."""
    assert units.variance is not None
    outputs, inputs = weight.shape
    variance = units.variance.to(weight.dtype)
    if units.covariance is None:
        return weight * variance.reshape(-1, 1, inputs)
    size = units.covariance.shape[-1]
    covariance = units.covariance.diagonal_scatter(variance.reshape(units.covariance.shape[:-1]), 0, -2, -1)
    # C is symmetric, so W C is (C W^T)^T, and that takes one matrix product for all the examples together.
    blocks = covariance.reshape(-1, inputs // size, size, size)
    return torch.einsum("vgij,ogj->vgio", blocks, weight.reshape(outputs, -1, size)).flatten(1, 2).mT


def through_linear(
    units: Units, weight: Tensor, bias: Tensor | None = None, *, p: float, drops_bias: bool, keep_covariance: bool
) -> Units:
    """``p`` is the rate of the layer's own noise. Without ``keep_covariance``, its outputs count as independent."""
    examples, (outputs, inputs) = len(units.mean), weight.shape
    vectors = units.mean.shape[1] // inputs
    mean = units.mean.reshape(examples * vectors, inputs)
    variance = None if units.variance is None else units.variance.reshape(mean.shape)

    out_variance, covariance = None, None
    if p:  # DropConnect and fast dropout draw afresh for each output, so they add no covariance
        from_bias = added_by_dropout(with_room_to_square(bias), None, p) if drops_bias and bias is not None else None
        out_variance = linear_variance(added_by_dropout(with_room_to_square(mean), variance, p), weight, from_bias)
    if variance is not None and units.covariance is None and not keep_covariance:
        out_variance = _plus(out_variance, linear_variance(variance, weight))
    elif variance is not None:
        with without_autocast(variance):
            wide = weight.to(sum_dtype(variance.dtype))
            weighted = _weighted_covariance(units, wide)
            if keep_covariance:
                covariance = (weighted @ wide.T).reshape(examples, vectors, outputs, outputs)
            passed = (weighted * wide).sum(-1) if covariance is None else covariance.diagonal(0, -2, -1).flatten(0, 1)
        out_variance = _plus(out_variance, passed.clamp_min(0).to(variance.dtype))

    shape = examples, vectors * outputs
    out = F.linear(mean, weight, bias).reshape(shape)
    return Units(out, None if out_variance is None else out_variance.reshape(shape), covariance)
