"""Recognises dropout that a model writes by hand: an activation times a mask that comes from a random draw."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .call import DEPTH, MASK
from .memory import Origins
from .operators import Operator


class Product(NamedTuple):
    activation: Tensor
    mask: Tensor
    draws: frozenset

    def _rescales(self, used: dict) -> bool:
        """Whether the factor is one number that comes from an earlier mask, such as the share of it that was kept."""
        return self.mask.dim() == 0 and self.draws <= used.keys()

    def mask_elements(self, used: dict) -> int:
        return 0 if self._rescales(used) else self.activation.numel()

    def kind(self, used: dict) -> str:
        """One draw for each example, or one for all, is stochastic depth. ``used`` has the kinds of earlier draws."""
        if self._rescales(used):
            return MASK if any(used[draw] == MASK for draw in self.draws) else DEPTH
        x, mask = self.activation, self.mask
        sizes = [size for size, stride in zip(mask.shape, mask.stride(), strict=True) if stride and size > 1]
        is_per_example = mask.dim() == x.dim() and sizes == [len(x)]
        return DEPTH if (not sizes and x.numel() > 1) or (is_per_example and len(x) < x.numel()) else MASK


def _is_zero(value: Any, origins: Origins) -> bool:
    if not isinstance(value, Tensor):
        return bool(value == 0)
    return not origins.is_activation(value) and not value.any()


def product_in(operator: Operator, args: tuple, origins: Origins) -> Product | None:
    name = operator.name.removesuffix("_")
    if name in ("mul", "multiply"):
        pairs = [args[:2], args[1::-1]]
    elif name == "masked_fill":
        pairs = [args[:2]]
    elif name == "where" and len(args) == 3:
        pairs = [(args[1], args[0]), (args[2], args[0])]
    else:
        return None
    for index, (x, mask) in enumerate(pairs):
        if not (isinstance(x, Tensor) and isinstance(mask, Tensor) and x.is_floating_point()):
            continue
        memory = origins.memory_of(mask)
        if memory is None or not memory.draws or not origins.is_activation(x):
            continue
        if name.startswith("mul") or _is_zero(args[2 - index], origins):
            return Product(x, mask, memory.draws)
    return None


def scaled_activation(operator: Operator, args: tuple, origins: Origins) -> Tensor | None:
    """The activation, if the call only multiplies or divides it by one number, as dropout's ``1 / (1 - p)`` does."""
    if operator.name.removesuffix("_") not in ("mul", "div", "multiply", "divide", "true_divide"):
        return None
    for x, factor in [args[:2], args[1::-1]][: 1 + operator.name.startswith("mul")]:
        is_number = not isinstance(factor, Tensor) or (factor.numel() == 1 and not origins.is_activation(factor))
        if is_number and isinstance(x, Tensor) and x.is_floating_point() and origins.is_activation(x):
            return x
    return None


def is_like_a_mask(mask: Tensor) -> bool:
    """Noise with both signs, such as a variational layer's, is not dropout unless training proves it to be."""
    return mask.dtype == torch.bool or bool((mask >= 0).all())
