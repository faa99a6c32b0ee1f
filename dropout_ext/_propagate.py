"""Inference from means and variances, in place of sampled masks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from . import functional as DF
from ._core.checks import check_strength
from ._core.keys import checked_source
from ._moments import Moments, deviation, dropout_variance, linear_variance, relu_moments, sigmoid_moments, widened
from ._ops.fold_in import fold_in
from .modules._extra import GaussianDropout, GaussianNoise, UniformDropout
from .modules._linear import DropConnectLinear, FastDropoutLinear
from .modules._standard import Dropout, MCDropout

# A variance of None is an exact value, which spares the layers before the first noise a second matmul.
Rule = Callable[[Any, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]

# Sampled inference holds about this many values at a time.
_CHUNK_ELEMENTS = 2**20


def _linear(layer: nn.Linear, mean: Tensor, variance: Tensor | None) -> tuple[Tensor, Tensor | None]:
    out = F.linear(mean, layer.weight, layer.bias)
    return out, None if variance is None else linear_variance(variance, layer.weight)


def _dropout(layer: Any, mean: Tensor, variance: Tensor | None) -> Moments:
    variance = dropout_variance(widened(mean), variance, layer.p)
    if getattr(layer, "mode", None) == "downscale_in_infer":
        return mean * (1 - layer.p), variance * (1 - layer.p) ** 2
    return mean, variance


def _added_noise(layer: GaussianNoise, mean: Tensor, variance: Tensor | None) -> Moments:
    return mean, (torch.zeros_like(widened(mean)) if variance is None else variance) + layer.std**2


def _fast_dropout(layer: FastDropoutLinear, mean: Tensor, variance: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return _linear(layer, *_dropout(layer, mean, variance))


def _dropconnect(layer: DropConnectLinear, mean: Tensor, variance: Tensor | None) -> Moments:
    bias_is_dropped = layer.per_example and layer.bias is not None
    bias_variance = dropout_variance(widened(layer.bias), None, layer.p) if bias_is_dropped else None
    out = F.linear(mean, layer.weight, layer.bias)
    return out, linear_variance(dropout_variance(widened(mean), variance, layer.p), layer.weight, bias_variance)


def _through(moments: Callable[[Tensor, Tensor], Moments], mean: Tensor, variance: Tensor) -> Moments:
    wide = torch.promote_types(variance.dtype, torch.float32)
    out, out_variance = moments(mean.to(wide), variance.to(wide))
    return out.to(mean.dtype), out_variance.to(variance.dtype)


def _activation(function: Callable[[Tensor], Tensor], moments: Callable[[Tensor, Tensor], Moments]) -> Rule:
    return lambda _, mean, variance: (function(mean), None) if variance is None else _through(moments, mean, variance)


def _rearrange(layer: nn.Module, mean: Tensor, variance: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return layer.forward(mean), None if variance is None else layer.forward(variance)


# By exact type, since a subclass may compute anything.
_RULES: dict[type, Rule] = {
    nn.Linear: _linear,
    DropConnectLinear: _dropconnect,
    FastDropoutLinear: _fast_dropout,
    **dict.fromkeys([nn.Dropout, Dropout, MCDropout, GaussianDropout, UniformDropout], _dropout),
    GaussianNoise: _added_noise,
    nn.ReLU: _activation(torch.relu, relu_moments),
    nn.Sigmoid: _activation(torch.sigmoid, sigmoid_moments),
    nn.Flatten: _rearrange,
    nn.Identity: _rearrange,
}


def _check_layer(name: str, layer: nn.Module) -> None:
    if type(layer) not in _RULES:
        known = ", ".join(sorted({kind.__name__ for kind in _RULES}))
        raise TypeError(f"{name} is a {type(layer).__name__}, but moments pass only through {known}")
    if layer._forward_hooks or layer._forward_pre_hooks:
        raise ValueError(f"{name}, a {type(layer).__name__}, has forward hooks, which moments cannot pass through")
    if getattr(layer, "shared_dims", ()):
        raise ValueError(f"{name}, {layer}, shares its noise, but moments need independent noise")
    if (p := getattr(layer, "p", 0.0)) == 1:
        raise ValueError(f"{name}, {layer}, has variance p / (1 - p), so p has to be below 1")
    check_strength("bernoulli", p)


def _layers(path: str, module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for name, child in module._modules.items():  # named_children would skip a layer's second use
            assert child is not None
            yield from _layers(f"{path}.{name}", child)
    else:
        _check_layer(path, module)
        yield module


def propagate_moments(sequential: nn.Module, x: Tensor) -> Moments:
    """The mean and variance of the output with all noise on, from one pass and no sampling (Wang & Manning 2013).

    Units are taken to be independent, and normal where they enter an activation. ``training`` flags are ignored.
    """
    if not isinstance(sequential, nn.Module):
        raise TypeError(f"sequential has to be an nn.Sequential, but got {type(sequential).__name__}")
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        raise TypeError(f"x has to be a floating-point Tensor, but got {getattr(x, 'dtype', type(x).__name__)}")
    mean, variance = x, None
    for layer in list(_layers("sequential", sequential)):
        mean, variance = _RULES[type(layer)](layer, mean, variance)
    return mean, torch.zeros_like(widened(mean)) if variance is None else variance


def dropconnect_inference(
    layer: DropConnectLinear,
    x: Tensor,
    activation: Callable[[Tensor], Tensor] | str = "relu",
    samples: int = 1000,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """The mean of ``activation(layer(x))`` over masks, with normal pre-activations (Wan et al. 2013).

    ``"relu"`` has a closed form. A function is averaged over ``samples`` draws, which it gets in a new first dimension.
    """
    if type(layer) is not DropConnectLinear:
        raise TypeError(f"layer has to be a DropConnectLinear, but got {type(layer).__name__}")
    if not callable(activation) and activation != "relu":
        raise ValueError(f"activation has to be 'relu' or a function, but got {activation!r}")
    if not isinstance(samples, int) or samples < 1:
        raise ValueError(f"samples has to be a positive integer, but got {samples!r}")
    checked_source(key, generator)
    mean, variance = propagate_moments(layer, x)
    if not callable(activation):
        return _through(relu_moments, mean, variance)[0]

    std, chunk = deviation(variance), max(1, _CHUNK_ELEMENTS // max(1, mean.numel()))
    wide = torch.promote_types(std.dtype, torch.float32)
    total = std.new_zeros((), dtype=wide)
    for first in range(0, samples, chunk):
        zeros = std.new_zeros((min(chunk, samples - first), *std.shape))
        z = DF.gaussian_noise(zeros, 1.0, key=None if key is None else fold_in(key, first), generator=generator)
        total = total + activation(torch.addcmul(mean, std, z).to(mean.dtype)).sum(0, dtype=wide)
    return (total / samples).to(mean.dtype)
