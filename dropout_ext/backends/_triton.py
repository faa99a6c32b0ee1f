"""Launches the Triton kernels. With TRITON_INTERPRET=1 they also run, slowly, on CPU tensors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._keys import Key
from .._layout import Geometry
from .._noise import Noise
from ..kernels.noise import noise_kernel
from ._interface import Fusion
from ._triton_dropconnect import TritonDropConnect
from ._triton_launch import key_arguments, start
from ._triton_softmax import TritonSoftmax

_WARPS = 4
# Each thread has four 16-byte loads in flight.
_PACKS = _WARPS * 32 * 4
# Leaves room for the last tile to count past the end.
_LARGEST_INT32_SIZE = 2**31 - 2**16


class Triton(TritonDropConnect, TritonSoftmax):
    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda" and not (device.type == "cpu" and triton.knobs.runtime.interpret):
            raise RuntimeError("it needs a GPU tensor, or TRITON_INTERPRET=1 for a CPU one")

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
        samples, size, repeat, inner = geometry
        bias, other, activation, backward = fusion or (None, None, None, False)
        keys, seed, offset, per_sample = key_arguments(key)
        shape = "full" if repeat == 1 else "runs" if inner == 1 else "rows"
        bias_size = 0 if bias is None else bias.numel()

        width = 16 // x.element_size()
        # A pack may not straddle samples, rows of the mask or of the bias, or more than two runs.
        lengths = bias_size | (size | x_stride if samples > 1 else 0) | (inner if shape == "rows" else 0)
        if lengths % width or (shape == "runs" and repeat < width):
            width = 1
        programs = -(-size // (_PACKS * width)) * samples
        start(
            noise_kernel,
            (programs,),
            x,
            out,
            bias,
            other,
            keys,
            seed,
            offset,
            *noise[1:],
            samples,
            size,
            x_stride,
            repeat * inner,
            inner,
            bias_size,
            SEVERAL=samples > 1,
            PER_SAMPLE=per_sample,
            DISTRIBUTION=noise.distribution,
            SHAPE=shape,
            BACKWARD=backward,
            ACTIVATION=activation,
            INDEX=tl.int32 if size <= _LARGEST_INT32_SIZE else tl.int64,
            WIDTH=width,
            PACKS=_PACKS,
            RAGGED=size % width != 0,
            num_warps=_WARPS,
        )
