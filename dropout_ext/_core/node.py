"""The autograd node that both routes record for an operator. Its forward and backward are in csrc/entry/node.h."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _entry
from . import torch_private

if TYPE_CHECKING:
    from .primitive import Primitive


def recorder_of(primitive: "Primitive") -> Callable[..., Any]:
    """A function of ``((run, key, *options), *tensors)`` that calls ``run`` and records the node.

    That tuple becomes ``ctx.call``. The key is not a saved tensor, so that ``checkpoint`` counts the same saved tensors
    whether the key came by value or not.
    """
    saves, has_jvp, constant = primitive.gives("saved"), primitive.gives("jvp"), primitive.constant_outputs

    def finish(ctx: Any, out: Any, *arguments: Any) -> None:
        ctx.save_for_backward(*primitive.saved(ctx.needs_input_grad[1:], out, *arguments))
        if has_jvp and torch_private.inside_forward_ad():
            ctx.save_for_forward(*arguments[: primitive.tensors])
        if primitive.takes_missing_grads:
            ctx.set_materialize_grads(False)
        if constant:
            ctx.mark_non_differentiable(*[out[index] for index in constant])

    def traceable_backward(ctx: Any, *grads: Tensor) -> tuple:
        """For compiled autograd, which cannot look into C++."""
        return None, *primitive.vjp(ctx.needs_input_grad[1:], ctx.saved_tensors if saves else (), grads, *ctx.call[1:])

    def jvp(ctx: Any, _call: None, *tangents: Tensor | None) -> Any:
        # A Function turns forward AD off here too, which would leave an outer `jvp` with zeros.
        with torch_private.set_forward_grad_enabled(True):
            inputs = ctx.saved_tensors if saves else [None] * len(tangents)
            primals = [x if x is None else torch.autograd.forward_ad.unpack_dual(x).primal for x in inputs]
            return primitive.jvp(tangents, *primals, *ctx.call[1:])

    return torch_private.one_level_function(
        "DropoutExt" + primitive.name.title().replace("_", ""),
        _entry.make_backward(primitive.vjp, saves),
        forward=_entry.make_forward(finish if saves else None),
        backward=traceable_backward,
        jvp=jvp,
    )
