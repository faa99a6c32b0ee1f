"""What every launch of a Triton kernel needs."""

from typing import Any

import torch
from torch import Tensor

from .._keys import Key


def key_arguments(key: Key) -> tuple[Tensor | None, int, int, bool]:
    """The arguments of `kernels.stream.load_key`: keys, seed, offset and PER_SAMPLE."""
    return (None, key[0], key[1], False) if isinstance(key, list) else (key, 0, 0, key.dim() == 2)


def start(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launches on the device of the kernel's first argument."""
    if grid[0] >= 2**31:
        raise ValueError(f"the call needs {grid[0]} thread blocks; the limit is 2**31 - 1")
    with torch.cuda.device(arguments[0].get_device()):  # Triton launches on the current device
        kernel[grid](*arguments, **options)
