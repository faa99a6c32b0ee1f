"""Keeps Inductor's rewrite of ``softmax, dropout, matmul`` to fused attention, which knows only PyTorch's dropout.

So in compiled code, an unkeyed dropout of a softmax enters the graph as PyTorch's. On a GPU it stays that. On the CPU
Inductor's random numbers are slow, so the masks that remain after the rewrite are drawn by our kernel.
"""

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor
from torch.fx import Node

from .._core import torch_private
from .._core.keys import draw_key_tensor
from .._ops.noise import NOISE
from . import private

aten = torch.ops.aten

_MOST_STEPS = 6
_MARK = "dropout_ext_left_a_mask"


def _name(node: object) -> str:
    return getattr(getattr(node, "target", None), "__name__", "").partition(".")[0].strip("_")


def _comes_from_softmax(node: object) -> bool:
    """Through casts and views. A softmax may already be written out, as a quotient whose numerator is ``exp``."""
    for _ in range(_MOST_STEPS):
        if not isinstance(node, Node) or not node.args:
            return False
        name = _name(node)
        if name in ("softmax", "safe_softmax") or (name == "div" and _name(node.args[0]) == "exp"):
            return True
        if name == "where":  # which zeroes the rows that attend to nothing
            node = node.args[2]
        elif name in ("convert_element_type", "to_copy", "view", "unsafe_view", "clone", "alias", "expand"):
            node = node.args[0]
        else:
            return False
    return False


def is_attention_weights(x: Tensor) -> bool:
    """Under a memory budget the answer is no, since PyTorch's dropout may then draw another mask in backward."""
    return x.dim() >= 3 and _comes_from_softmax(private.traced_node(x)) and not private.has_memory_budget()


def _is_ours_to_draw(mask: Node) -> bool:
    products = (user for user in mask.users if user.target is aten.mul.Tensor)
    left = getattr(private.running_compilation(), _MARK, False)
    return left and mask.meta["val"].is_cpu and any(_comes_from_softmax(product.args[1]) for product in products)


def _kept(size: list[int], p: float) -> Tensor:
    ones = torch.ones((), device="cpu").expand(size)
    key = draw_key_tensor(ones.device)
    return NOISE(ones, key, "unscaled", p, tuple(range(len(size))), (), False, ()) > 0


@cache
def _teach_inductor() -> None:
    # If Inductor has changed, it draws the masks itself, which is slower and as right.
    with suppress(torch_private.ChangedPyTorch, AttributeError):
        private.rewrite_random_masks(_is_ours_to_draw, _kept)


def left_for_inductor(x: Tensor, p: float) -> Tensor:
    if x.is_cpu and (compilation := private.running_compilation()):
        _teach_inductor()
        setattr(compilation, _MARK, True)
    return torch.native_dropout(x, p, True)[0]
