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
from ._interface import Connections, Fusion, Gradients
from ._partials import Partials, gpu_slices, gradient_partials, new_partials, totals
from ._softmax import SoftmaxSums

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


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _pack_connections(call: Connections, dtype: torch.dtype) -> tuple:
    return _address(call.x), _address(call.weight), _address(call.bias), DTYPES[dtype], pack_key(call.key), *call[4:]


def _pack_partials(partials: Partials | None) -> tuple[int | None, int]:
    return (None, 0) if partials is None else (partials.terms.data_ptr(), partials.slices)


class _Native:
    module: Any
    sliced: bool  # whether DropConnect's sums are cut into slices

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

    def dropconnect(self, call: Connections) -> Tensor:
        x = call.x
        assert x is not None
        slices = gpu_slices(call.rows * call.out_features, call.row_blocks) if self.sliced else 1
        out = new_partials(x, slices, call.rows, call.out_features)
        self.module.dropconnect(_pack_connections(call, x.dtype), _pack_partials(out), self.place(x))
        return out.total(x.dtype)

    def dropconnect_backward(self, call: Connections, grad_out: Tensor) -> Gradients:
        partials = gradient_partials(call, grad_out, self.sliced)
        gradients = grad_out.data_ptr(), *map(_pack_partials, partials)
        self.module.dropconnect_backward(_pack_connections(call, grad_out.dtype), gradients, self.place(grad_out))
        return totals(partials, grad_out.dtype)


class Cpu(_Native):
    sliced = False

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

    def softmax_moments(self, logits: Tensor, totals: SoftmaxSums, first: bool) -> None:
        addresses = [part.data_ptr() for part in (logits, *totals)]
        self.module.softmax_moments(addresses, logits.shape, logits.stride(), first, self.place(logits))


class Cuda(_Native):
    sliced = True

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
