"""DropConnect's registered operators. They are public and pass on raw pointers, so they check their arguments."""

import torch
from torch import Tensor

from .._keys import check_key
from .._noise import check_p
from .._ops import library, register_kernel
from .._plain import why_unsupported
from . import _launch

_TAGS = (torch.Tag.pt2_compliant_tag,)

library.define(
    "dropconnect(Tensor x, Tensor weight, Tensor? bias, Tensor key, float p, bool per_example) -> Tensor", tags=_TAGS
)
# A gradient whose factor is missing comes back empty.
library.define(
    "dropconnect_backward(Tensor grad_out, Tensor? x, Tensor? weight, Tensor key, float p, bool per_example) "
    "-> (Tensor, Tensor, Tensor)",
    tags=_TAGS,
)


def check_operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Checks the arguments of a linear layer, whose x may have any leading dimensions."""
    for name, part in (("x", x), ("weight", weight), ("bias", bias)):
        if part is None and name == "bias":
            continue
        if not isinstance(part, Tensor):
            raise TypeError(f"{name} has to be a Tensor, but got {type(part).__name__}")
        if reason := why_unsupported(part):
            raise TypeError(f"{name} is {reason}; it has to be a strided float32, float64, float16 or bfloat16 tensor")
        if part.dtype != x.dtype:
            raise TypeError(f"{name} has dtype {part.dtype} but x has {x.dtype}")
        if part.device != x.device:
            raise ValueError(f"{name} is on {part.device} but x is on {x.device}")
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}, but have to be (..., in) and (out, in)"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)} but weight has {tuple(weight.shape)}")


def _check_call(x: Tensor, weight: Tensor, bias: Tensor | None, key: Tensor, p: float) -> None:
    check_operands(x, weight, bias)
    check_key(key)
    check_p(p)
    if x.dim() != 2:
        raise ValueError(f"the operator takes matrices, but got shape {tuple(x.shape)}")


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, key: Tensor, p: float, per_example: bool) -> Tensor:
    _check_call(x, weight, bias, key, p)
    return _launch.forward(x, weight, bias, key, p, per_example)


def _backward(
    grad_out: Tensor, x: Tensor | None, weight: Tensor | None, key: Tensor, p: float, per_example: bool
) -> tuple[Tensor, ...]:
    if weight is not None:
        _check_call(grad_out, weight.t(), None, key, p)
    if x is not None:
        _check_call(grad_out.t(), x.t(), None, key, p)
    if x is not None and weight is not None:
        check_operands(x, weight, None)
    elif x is weight:
        raise ValueError("the backward pass needs x or the weight")
    gradients = _launch.backward(grad_out, x, weight, key, p, per_example)
    return tuple(grad_out.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _fake_backward(grad_out: Tensor, x: Tensor | None, weight: Tensor | None, *_: object) -> tuple[Tensor, ...]:
    rows, outputs = grad_out.shape
    for_x = [(0,) if weight is None else (rows, weight.shape[1])]
    for_parameters = [(0,), (0,)] if x is None else [(outputs, x.shape[1]), (outputs,)]
    return tuple(grad_out.new_empty(shape) for shape in (*for_x, *for_parameters))


register_kernel("dropconnect", _forward)
register_kernel("dropconnect_backward", _backward)
torch.library.register_fake("dropout_ext::dropconnect", lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]))
torch.library.register_fake("dropout_ext::dropconnect_backward", _fake_backward)
