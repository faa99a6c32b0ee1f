"""Autograd for DropConnect on matrices. It keeps x, the weight and the key.

For a fixed mask the layer is linear in x and in its parameters, so derivatives of any order are the same two
operators again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._autograd import save_key
from .._keys import Key, draw_key_tensor
from .._ops import register_differentiable
from .._plain import is_plain
from . import _launch, _ops  # noqa: F401 (defines the operators)


def _factors(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """x and the weight, where a wanted gradient needs them."""
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    return x if needs_weight or needs_bias else None, weight if needs_x else None


def _wanted(ctx: Any, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """The leading gradients where they are wanted, and None for every other input."""
    return tuple(gradients[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))


def _each(apply: Callable[..., Any], size: int, in_dims: tuple, arguments: tuple) -> list[Any]:
    """For vmap rules: a call for each entry of the batch, as each has masks of its own to draw.

    An empty batch gets one call on zeros, for the results' shapes.
    """
    entries = [
        [each] * max(size, 1) if dim is None else each.unbind(dim) if size else [each.sum(dim)]
        for each, dim in zip(arguments, in_dims, strict=True)
    ]
    return [apply(*entry) for entry in zip(*entries, strict=True)]


class PlainDropConnect(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: tuple[Key, float, bool]) -> Tensor:
        ctx.call = call[1:]
        save_key(ctx, call[0], *_factors(ctx, x, weight))
        return _launch.forward(x, weight, bias, *call)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *saved_key = ctx.saved_tensors
        key = ctx.key or saved_key[0]
        if is_plain(grad_out) and not torch.is_grad_enabled():
            return _wanted(ctx, _launch.backward(grad_out, x, weight, key, *ctx.call))
        key = torch.tensor(key, device="cpu") if isinstance(key, list) else key
        return _wanted(ctx, TracedGradients.apply(grad_out, x, weight, key, *ctx.call))


def _keep(ctx: Any, *inputs: Any) -> None:
    *tensors, p, per_example = inputs
    ctx.call = p, per_example
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


class TracedDropConnect(Function):
    """It takes the arguments of the ``dropconnect`` operator."""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.dropout_ext.dropconnect.default(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        x, weight, _, *call = inputs
        _keep(ctx, x, weight, *call)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, key = ctx.saved_tensors
        return _wanted(ctx, TracedGradients.apply(grad_out, *_factors(ctx, x, weight), key, *ctx.call))

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dweight: Tensor, dbias: Tensor | None, *_: Any) -> Tensor:
        x, weight, key = ctx.saved_tensors
        through_x = TracedDropConnect.apply(dx, weight, None, key, *ctx.call)
        return through_x + TracedDropConnect.apply(x, dweight, dbias, key, *ctx.call)

    @staticmethod
    def vmap(info: Any, in_dims: tuple, *arguments: Any) -> tuple[Tensor, int]:
        return torch.stack(_each(TracedDropConnect.apply, info.batch_size, in_dims, arguments))[: info.batch_size], 0


class TracedGradients(Function):
    """It takes the arguments of the ``dropconnect_backward`` operator."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.dropout_ext.dropconnect_backward.default(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        _keep(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, for_x: Tensor, for_weight: Tensor, for_bias: Tensor) -> tuple[Tensor | None, ...]:
        grad_out, x, weight, key = ctx.saved_tensors
        terms: list[tuple] = [] if weight is None else [(for_x, weight, None)]
        terms += [] if x is None else [(x, for_weight, for_bias)]
        first, *rest = (TracedDropConnect.apply(*term, key, *ctx.call) for term in terms)
        factors = None if weight is None else for_x, None if x is None else for_weight
        grad_x, grad_weight, _ = TracedGradients.apply(grad_out, *factors, key, *ctx.call)
        return _wanted(ctx, (sum(rest, first), grad_x, grad_weight))

    @staticmethod
    def jvp(ctx: Any, dgrad: Tensor, dx: Tensor | None, dweight: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
        grad_out, x, weight, key = ctx.saved_tensors
        for_x, for_weight, for_bias = TracedGradients.apply(dgrad, x, weight, key, *ctx.call)
        more_for_x, more_for_weight, _unused = TracedGradients.apply(grad_out, dx, dweight, key, *ctx.call)
        return for_x + more_for_x, for_weight + more_for_weight, for_bias

    @staticmethod
    def vmap(info: Any, in_dims: tuple, *arguments: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        results = _each(TracedGradients.apply, info.batch_size, in_dims, arguments)
        return tuple(torch.stack(parts)[: info.batch_size] for parts in zip(*results, strict=True)), (0, 0, 0)


def traced_dropconnect(
    x: Tensor, weight: Tensor, bias: Tensor | None, key: Tensor | None, p: float, per_example: bool
) -> Tensor:
    """Dynamo puts this function in its graph without looking inside."""
    key = draw_key_tensor(x.device) if key is None else key
    return TracedDropConnect.apply(x, weight, bias, key, float(p), per_example)


register_differentiable("dropconnect", TracedDropConnect.apply)
register_differentiable("dropconnect_backward", TracedGradients.apply)
