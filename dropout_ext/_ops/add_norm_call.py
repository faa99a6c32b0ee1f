"""How a call of `dropout_add_norm` reaches its operator, and when it is left to PyTorch's functions."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .._core.keys import Source, draw_key, key_beside
from .._core.layout import Dims
from .._core.primitive import kept_whole, key_tensor
from .add_norm import ADD_NORM, Options, Parameters, are_plain, forward
from .noise_call import can_fuse
from .shards import is_dtensor, on_shards, whole_key


def is_worth_a_kernel(x: Tensor, rms: bool) -> bool:
    """For a call that drops nothing, where all that a kernel saves is passes over memory.

    A compiler saves those too. On a small tensor they cost less than our Python does, except on the CPU for an RMS
    norm, which PyTorch computes in many steps. The GPU's limit is an estimate.
    """
    if is_dynamo_compiling() or x.is_nested:
        return False
    count = x.numel()
    if not x.is_cpu:
        return count >= 2**22
    return count >= (1 if rms else 2**18 if x.itemsize == 2 else 2**23 if x.requires_grad else 2**20)


@kept_whole
def _when_not_plain(x: Tensor, *arguments: Any) -> tuple:
    """It takes the operator's arguments."""
    if not is_dtensor(x):
        return ADD_NORM(x, *arguments)
    (residual, *parameters), key, options = arguments[:5], whole_key(arguments[5]), Options(*arguments[6:])

    def on_shard(window: Dims, *tensors: Any) -> tuple:
        # On a rank outside the mesh, a shard has one dimension.
        shared = options.shared if tensors[0].numel() else ()
        return ADD_NORM(*tensors, key, *options._replace(shared=shared, window=window))

    return tuple(on_shards(on_shard, x, residual, parameters, tuple(range(x.dim())), whole_rows=True))


def add_norm(
    x: Tensor, residual: Tensor | None, parameters: Parameters, source: Source, options: Options, keeps_sum: bool
) -> tuple | None:
    """The output and the sum of checked tensors, or None if only PyTorch's own functions can take them."""
    if not are_plain(x, residual, *parameters, source):
        if not can_fuse(x, residual, *parameters):
            return None
        return _when_not_plain(x, residual, *parameters, key_tensor(x, source), *options)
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
