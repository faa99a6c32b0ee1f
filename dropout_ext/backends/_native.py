"""The compiled modules, which take pointers and sizes (see csrc/binding.h)."""

import importlib
import os
from typing import Any

import torch
from torch import Tensor

from .._activations import ACTIVATIONS
from .._keys import Key
from .._layout import Geometry
from .._noise import Noise
from .._plain import DTYPES
from ._interface import Fusion

_NO_FUSION = (0, 0, 1, 0, False)
_INSTRUCTION_SETS = ("baseline", "neon", "avx2", "avx512")


def pack_key(key: Key) -> tuple[int, int, int, bool]:
    if isinstance(key, list):
        return key[0], key[1], 0, False
    return 0, 0, key.data_ptr(), key.dim() == 2


def _pack_fusion(fusion: Fusion) -> tuple[int, int, int, int, bool]:
    bias, other, activation, backward = fusion
    bias_address, width = (0, 1) if bias is None else (bias.data_ptr(), bias.numel())
    return bias_address, 0 if other is None else other.data_ptr(), width, ACTIVATIONS[activation], backward


class _Native:
    module: Any

    def place(self, x: Tensor) -> Any:
        """Where the kernel runs: the last argument of every function of the module."""
        raise NotImplementedError

    def noise(
        self,
        x: Tensor,
        out: Tensor,
        x_stride: int,
        key: Key,
        noise: Noise,
        geometry: Geometry,
        fusion: Fusion | None,
    ) -> None:
        parts = _NO_FUSION if fusion is None else _pack_fusion(fusion)
        call = (
            x.data_ptr(),
            out.data_ptr(),
            x_stride,
            DTYPES[x.dtype],
            pack_key(key),
            noise,
            geometry,
            parts,
        )
        self.module.noise(call, self.place(x))


class Cpu(_Native):
    def __init__(self) -> None:
        self.module = importlib.import_module("dropout_ext._cpu")
        if cap := os.environ.get("DROPOUT_EXT_ISA"):
            if cap not in _INSTRUCTION_SETS:
                raise ValueError(f"DROPOUT_EXT_ISA has to be one of {_INSTRUCTION_SETS}, but is {cap!r}")
            allowed = _INSTRUCTION_SETS[: _INSTRUCTION_SETS.index(cap) + 1]
            usable = [name for name in self.module.supported_instruction_sets() if name in allowed]
            self.module.select_instruction_set(usable[-1])

    def place(self, x: Tensor) -> int:
        return torch.get_num_threads()


class Cuda(_Native):
    def __init__(self, device: torch.device) -> None:
        if torch.version.hip:
            raise RuntimeError("this is a ROCm build of PyTorch")
        try:
            self.module = importlib.import_module("dropout_ext._cuda")
        except ModuleNotFoundError:
            raise RuntimeError("it was not built, since nvcc was not found at install time") from None
        self.module.check_device(device.index)

    def place(self, x: Tensor) -> tuple[int, int]:
        index = x.get_device()
        return index, torch._C._cuda_getCurrentRawStream(index)
