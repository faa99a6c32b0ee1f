"""Inference from means and variances, in place of sampled masks."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.func import functional_call

from .. import functional as DF
from .._core.checks import check_strength, sum_dtype
from .._core.keys import checked_source, key_tensor
from .._core.torch_private import children_of, has_forward_hooks
from .._ops.fold_in import fold_in
from ..functional._fast_dropout import deviation, with_room_to_square
from ..modules._extra import GaussianDropout, GaussianNoise, UniformDropout
from ..modules._linear import DropConnectLinear, FastDropoutLinear
from ..modules._standard import Dropout, MCDropout
from ..modules._weight_dropout import has_wrapped_forward
from . import steps
from .chunked import in_chunks
from .rules import SIGMOID_POINTS, Moments
from .steps import Step, Units

# DropConnect's inference draws this many values at a time. A key's draws depend on it, so it must not change.
_DRAWS_A_CHUNK = 2**20
# Covariance is followed for as many examples at a time as fill a tensor of this size.
_CHUNK_ELEMENTS = 2**19
# A chunk holds at least one example, whose covariance takes 64 MiB in float32 at this width.
_WIDEST = 4096

# Layers are known by their exact type, since a subclass may compute anything.
_LINEAR = nn.Linear, DropConnectLinear, FastDropoutLinear
_MASKS = nn.Dropout, Dropout, MCDropout
_SMOOTH_NOISE = GaussianDropout, UniformDropout, GaussianNoise
_KNOWN = *_LINEAR, *_MASKS, *_SMOOTH_NOISE, nn.ReLU, nn.Sigmoid, nn.Flatten, nn.Identity

# A layer's name, the layer, and the shape of its output.
Placed = tuple[str, Any, tuple[int, ...]]
# Each step, and which of the network's weights it takes.
Plan = list[tuple[Step, slice]]


def _check_layer(name: str, layer: nn.Module) -> None:
    if type(layer) not in _KNOWN:
        known = ", ".join(sorted({kind.__name__ for kind in _KNOWN}))
        raise TypeError(f"{name} is a {type(layer).__name__}, but moments pass only through {known}")
    if getattr(layer, "shared_dims", ()):
        raise ValueError(f"{name}, {layer}, shares its noise, but moments need independent noise")
    if (p := getattr(layer, "p", 0.0)) == 1:
        raise ValueError(f"{name}, {layer}, has variance p / (1 - p), so p has to be below 1")
    check_strength("bernoulli", p)


def _layers(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if has_forward_hooks(module) or has_wrapped_forward(module):
        raise ValueError(
            f"{name}, a {type(module).__name__}, has forward hooks or a forward that was replaced on the instance, "
            "which moments cannot pass through"
        )
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for child_name, child in children_of(module).items():
            yield from _layers(f"{name}.{child_name}", child)
    else:
        _check_layer(name, module)
        yield name, module


def _placed(sequential: nn.Module, shape: tuple[int, ...]) -> Iterator[Placed]:
    for name, layer in _layers("sequential", sequential):
        if isinstance(layer, nn.Linear):
            if not shape or shape[-1] != layer.weight.shape[1]:
                raise ValueError(f"{name} takes {layer.weight.shape[1]} features, but its input has shape {shape}")
            shape = (*shape[:-1], layer.weight.shape[0])
        elif isinstance(layer, nn.Flatten):
            shape = tuple(torch.empty(shape, device="meta").flatten(layer.start_dim, layer.end_dim).shape)
        yield name, layer, shape


def _is_noisy(layer: nn.Module) -> bool:
    return getattr(layer, "p", getattr(layer, "std", 0.0)) != 0


def _gain(layer: Any) -> float:
    return 1 - layer.p if getattr(layer, "mode", None) == "downscale_in_infer" else 1.0


def _check_covariance(name: str, layer: nn.Linear, units: int) -> None:
    # A layer that runs at several positions of an example also needs a product the size of its weight for each.
    width = units if units == layer.weight.shape[0] else max(layer.weight.shape)
    if units * width > _WIDEST**2:
        raise ValueError(
            f"{name} needs a matrix of {units:,} x {width:,} for the covariance of each example, but the limit is "
            f"{_WIDEST:,} x {_WIDEST:,}. Use MCPredictor, or covariance='diagonal', which understates the spread"
        )


def _largest_tensor(layers: list[Placed], examples: int) -> int:
    """Checks that covariance can be followed, and returns the size of the largest tensor that one example needs."""
    linears = [name for name, layer, _ in layers if type(layer) in _LINEAR]
    noisy, correlated, largest = False, False, 0
    for name, layer, shape in layers:
        units = math.prod(shape) // examples
        if type(layer) in _LINEAR:
            if noisy and name != linears[-1]:
                _check_covariance(name, layer, units)
                correlated = True
            if correlated:
                largest = max(largest, units * max(layer.weight.shape))
            if _is_noisy(layer) and not getattr(layer, "per_example", True) and units > shape[-1]:
                raise ValueError(
                    f"{name}, {layer}, has one mask for several positions that a later layer mixes, "
                    "but moments need independent noise"
                )
        elif noisy and type(layer) is nn.Sigmoid:
            largest = max(largest, units * SIGMOID_POINTS)
        noisy = noisy or _is_noisy(layer)
    return largest


def _activation(layer: nn.Module, masks: list[Any], full: bool) -> Step:
    """The step for an activation, together with the dropout layers that come directly before it."""
    is_relu = type(layer) is nn.ReLU
    step: Step = steps.through_relu if is_relu else partial(steps.through_sigmoid, integrate=full)
    for mask in reversed(masks):
        options = {"p": mask.p, "gain": _gain(mask), "at_zero": 0.0 if is_relu else 0.5}
        step = partial(steps.through_mask_and_activation, activation=step, **options)
    return step


def _plan(layers: list[Any], full: bool) -> tuple[Plan, list[Tensor]]:
    """The steps for these layers, and all their weights in one list."""
    plan: Plan = []
    weights: list[Tensor] = []
    masks: list[Any] = []  # the dropout layers at the end of the plan
    linears_left = sum(type(layer) in _LINEAR for layer in layers)
    for layer in layers:
        kind, start = type(layer), len(weights)
        step: Step
        if kind in _LINEAR:
            weights += [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
            linears_left -= 1
            p, drops_bias = getattr(layer, "p", 0.0), getattr(layer, "per_example", False)
            # Covariance matters only to a later linear layer, so a network with one noisy layer never needs any.
            step = partial(steps.through_linear, p=p, drops_bias=drops_bias, keep_covariance=full and linears_left > 0)
        elif kind in (nn.ReLU, nn.Sigmoid):
            step = _activation(layer, masks, full)
            del plan[len(plan) - len(masks) :]
        elif not _is_noisy(layer):
            continue
        elif kind is GaussianNoise:
            step = partial(steps.with_added_noise, std=layer.std)
        else:
            step = partial(steps.multiplied_by_noise, p=layer.p, gain=_gain(layer))
        plan.append((step, slice(start, len(weights))))
        masks = [*masks, layer] if full and kind in _MASKS else []
    return plan, weights


def _run(plan: Plan, x: Tensor, weights: Sequence[Tensor]) -> Moments:
    units = Units(x)
    for step, own in plan:
        units = step(units, *weights[own])
    return units.mean, torch.zeros_like(with_room_to_square(units.mean)) if units.variance is None else units.variance


def propagate_moments(sequential: nn.Module, x: Tensor, covariance: str = "full") -> Moments:
    """The mean and variance of a network's output with all its noise on, computed without sampling.

    The input of each activation is taken to be normal (Wang & Manning 2013). The ``training`` flags are ignored, and
    the results can be differentiated.

    Args:
        sequential: An ``nn.Sequential``, or a single layer. It can hold linear layers, elementwise dropout and noise,
            ``nn.ReLU``, ``nn.Sigmoid``, ``nn.Flatten`` and ``nn.Identity``. Any other layer is refused.
        x: The input.
        covariance: ``"full"`` follows the covariance between units, which takes time in proportion to the cube of
            the width, and refuses hidden layers wider than 4,096. ``"diagonal"`` is the paper's rule, which treats
            units as independent. It is much cheaper, but understates the spread of a deep network by up to half.

    Returns:
        The mean and the variance, both in the shape of the output. The variance of a float16 model is float32.

    Example:
        >>> model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
        >>> mean, variance = dx.propagate_moments(model, torch.randn(8, 64))
        >>> variance.shape
        torch.Size([8, 10])
    """
    if not isinstance(sequential, nn.Module):
        raise TypeError(f"sequential has to be an nn.Sequential, but got {type(sequential).__name__}")
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        raise TypeError(f"x has to be a floating-point Tensor, but got {getattr(x, 'dtype', type(x).__name__)}")
    if covariance not in ("full", "diagonal"):
        raise ValueError(f"covariance has to be 'full' or 'diagonal', but got {covariance!r}")
    layers = list(_placed(sequential, tuple(x.shape)))
    shape = layers[-1][2] if layers else x.shape

    # Whatever one vector of the last linear layer depends on counts as one example.
    examples = [x.numel(), *(math.prod(out[:-1]) for _, layer, out in layers if type(layer) in _LINEAR)][-1]
    full, rows = covariance == "full" and examples > 0, x.reshape(max(1, examples), x.numel() // max(1, examples))
    largest = _largest_tensor(layers, examples) if full else 0
    size = max(1, _CHUNK_ELEMENTS // largest) if largest else len(rows)
    chunks = [slice(start, start + size) for start in range(0, len(rows), size)]
    plan, weights = _plan([layer for _, layer, _ in layers], full)
    mean, variance = in_chunks(lambda _, x, *weights: _run(plan, x, weights), chunks, rows, *weights)
    return mean.reshape(shape), variance.reshape(shape)


def dropconnect_inference(
    layer: DropConnectLinear,
    x: Tensor,
    activation: Callable[[Tensor], Tensor] | str = "relu",
    samples: int = 1000,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """The mean of ``activation(layer(x))`` over DropConnect's masks, as its paper computes it (Wan et al. 2013).

    Eval mode averages over the masks before the activation. This averages after it, and takes each input of the
    activation to be normal. Memory does not grow with ``samples``, and the result can be differentiated.

    Args:
        layer: The layer. Its ``training`` flag is ignored.
        x: Its input.
        activation: ``"relu"``, which has a closed form, or a function. A function is averaged over random draws,
            which it gets a chunk at a time in a new first dimension. Backward calls it again on each chunk.
        samples: The number of draws for a function.
        key: Fixes the draws; see `make_key`.
        generator: Takes the place of PyTorch's default generator.

    Example:
        >>> layer = dx.DropConnectLinear(64, 32)
        >>> dx.dropconnect_inference(layer, torch.randn(8, 64), torch.tanh, samples=100).shape
        torch.Size([8, 32])
    """
    if type(layer) is not DropConnectLinear:
        raise TypeError(f"layer has to be a DropConnectLinear, but got {type(layer).__name__}")
    if not callable(activation) and activation != "relu":
        raise ValueError(f"activation has to be 'relu' or a function, but got {activation!r}")
    if not isinstance(samples, int) or samples < 1:
        raise ValueError(f"samples has to be a positive integer, but got {samples!r}")
    source = checked_source(key, generator)
    mean, variance = propagate_moments(layer, x)
    if not callable(activation):
        return steps.through_relu(Units(mean, variance)).mean

    # Backward draws each chunk again, which a key allows and a user's generator would not.
    key = key_tensor(x, source)
    std, chunk = deviation(variance), max(1, _DRAWS_A_CHUNK // max(1, mean.numel()))
    wide = sum_dtype(std.dtype)

    # A module's parameters are passed as arguments, which gives them gradients without a graph for each chunk.
    parameters = dict(activation.named_parameters()) if isinstance(activation, nn.Module) else {}

    def chunk_sum(number: int, mean: Tensor, std: Tensor, key: Tensor, *values: Tensor) -> tuple[Tensor]:
        first = number * chunk
        z = DF.gaussian_noise(std.new_zeros((min(chunk, samples - first), *std.shape)), 1.0, key=fold_in(key, first))
        draws = torch.addcmul(mean[0], std, z).to(mean.dtype)
        if isinstance(activation, nn.Module) and parameters:
            out = functional_call(activation, dict(zip(parameters, values, strict=True)), draws)
        else:
            out = activation(draws)
        return (out.sum(0, keepdim=True, dtype=wide),)

    chunks = [slice(None)] * math.ceil(samples / chunk)
    (total,) = in_chunks(chunk_sum, chunks, mean[None], std, key, *parameters.values())
    return (total[0] / samples).to(mean.dtype)
