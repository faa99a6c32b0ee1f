"""Decides whether a call may hand raw pointers to a kernel.

Both checks compare whole dispatch key sets against ordinary ones, so that anything unknown (a zero tensor, a
lazy negation, a batched wrapper, a new tracer) takes the dispatcher's route.
"""

from functools import reduce
from operator import or_

import torch
from torch import Tensor
from torch._C import DispatchKeySet, _dispatch_keys, _dispatch_tls_local_include_set
from torch.autograd import forward_ad
from torch.compiler import is_compiling

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}  # dx::Dtype

_TYPES = (Tensor, torch.nn.Parameter)


def _bits(*names: str) -> int:
    return reduce(or_, (DispatchKeySet(getattr(torch.DispatchKey, name)).raw_repr() for name in names))


# The second set for each device is an inference tensor's; the second context is inference mode.
_TENSOR_KEYS = {
    _bits(device, f"Autocast{device}", *autograd)
    for device in ("CPU", "CUDA")
    for autograd in ((f"Autograd{device}", "ADInplaceOrView"), ())
}
_CONTEXT_KEYS = {_bits("BackendSelect", "ADInplaceOrView"), _bits("BackendSelect")}


def is_plain_tensor(x: Tensor) -> bool:
    return type(x) in _TYPES and _dispatch_keys(x).raw_repr() in _TENSOR_KEYS


def is_plain(x: Tensor) -> bool:
    """An ordinary CPU or CUDA tensor, with no compiler, tracer, transform or dispatch mode active."""
    return (
        not is_compiling()
        and is_plain_tensor(x)
        and _dispatch_tls_local_include_set().raw_repr() in _CONTEXT_KEYS
        and forward_ad._current_level < 0
    )


def is_transformed() -> bool:
    """Inside ``torch.func`` or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def why_unsupported(x: Tensor) -> str | None:
    """What it is about ``x`` that no route to our kernels can take."""
    if x.is_nested:
        return "a nested tensor"
    if x.layout != torch.strided:
        return f"a tensor with layout {x.layout}"
    if hasattr(type(x), "__tensor_flatten__"):
        return f"a {type(x).__name__}"
    if x.dtype not in DTYPES:
        return f"a tensor of dtype {x.dtype}"
    return None


def check_supported(x: Tensor) -> None:
    if (reason := why_unsupported(x)) is not None:
        raise RuntimeError(
            f"dropout_ext's kernels cannot take {reason}, and PyTorch has no function for this call: "
            "they take strided float32, float64, float16 and bfloat16 tensors"
        )
