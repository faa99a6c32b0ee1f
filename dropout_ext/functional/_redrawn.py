"""What the layers share whose backward draws their noise again with our own functions."""

from typing import Any

from torch import Generator, Tensor

from .._core.checks import why_unsupported
from .._core.entry import check_storage
from .._core.keys import checked_source
from .._core.plain import is_plain
from .._shards.dtensors import is_dtensor, key_for


def check_readable(*tensors: Any) -> None:
    """PyTorch's own kernels would crash on a tensor whose storage has been freed."""
    if is_plain(*tensors):
        check_storage(*tensors)


def own_key(name: str, x: Tensor, key: Tensor | None, generator: Generator | None) -> Tensor:
    """Checks ``x``, and gives a key that the caller cannot overwrite before backward."""
    if not x.is_floating_point():
        raise TypeError(f"{name} takes a floating-point tensor, but got {x.dtype}")
    if not is_dtensor(x) and (reason := why_unsupported(x)):
        raise RuntimeError(f"{name} cannot take {reason}")
    source = checked_source(key, generator)
    check_readable(x, key)
    return key_for(x, source) if key is None else key_for(x, key).clone()
