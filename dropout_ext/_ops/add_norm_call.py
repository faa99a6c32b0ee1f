"""How a call of `dropout_add_norm` reaches its operator, and when it is left to PyTorch's functions."""

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .._core.keys import Source, draw_key, key_beside
from .add_norm import ADD_NORM, Options, Parameters, are_plain, forward
from .noise_call import belongs_to_torch


def is_worth_a_kernel(x: Tensor, rms: bool) -> bool:
    """For a call that drops nothing, where all that a kernel saves is passes over memory.

    A compiler saves those too. On a small tensor they cost less than our Python does, except on the CPU for an RMS
    norm, which PyTorch computes in many steps. The GPU's limit is an estimate.
    """
    if is_dynamo_compiling() or x.is_nested:
        return False
    return x.numel() >= (2**22 if not x.is_cpu else 2**13 if rms else 2**18 if x.itemsize == 2 else 2**20)


def add_norm(
    x: Tensor, residual: Tensor | None, parameters: Parameters, source: Source, options: Options, keeps_sum: bool
) -> tuple | None:
    """The output and the sum of checked tensors, or None if only PyTorch's own functions can take them."""
    if not are_plain(x, residual, *parameters, source):
        if any(belongs_to_torch(part) for part in (x, residual, *parameters) if part is not None):
            return None
        return ADD_NORM(x, residual, *parameters, source, *options)
    tracked = False
    if is_grad_enabled():
        for part in (x, residual, *parameters):
            tracked = tracked or (part is not None and part.requires_grad)
    if isinstance(source, Tensor):
        # The caller may overwrite it before backward.
        key = key_beside(x, source.clone() if tracked and not source.is_cpu else source)
    else:
        key = source if isinstance(source, list) else draw_key(x, source)
    if tracked:
        return ADD_NORM.recorded(x, residual, parameters, key, options)
    return forward(x, residual, parameters, key, options, keeps_sum)
