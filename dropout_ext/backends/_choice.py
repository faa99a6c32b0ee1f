"""Loads backends on first use and chooses one for each device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import cast

import torch

from ._interface import Backend, MaskedMatmul
from ._native import Cpu, Cuda
from ._reference import Reference
from ._softmax import SoftmaxMoments, softmax_moments

NAMES = ("cpu", "cuda", "triton", "reference")

# With more rows the matmul, not the weight's traffic, takes the time, and the BLAS is better at that.
_MOST_FUSED_ROWS = 64

# The open `use_backend` blocks. They hold for the whole process, because backward has threads of its own.
_forced: dict[object, str] = {}


@cache
def load(name: str, device: torch.device) -> Backend:
    """The backend, or an ImportError or RuntimeError that says why it cannot serve this device."""
    if name == "reference":
        return Reference()
    if name == "triton":
        from ._triton import Triton  # imports Triton, which is slow to load and may be absent

        return Triton(device)
    if name != device.type:
        raise RuntimeError(f"it takes {name} tensors, not {device.type} ones")
    return Cpu() if name == "cpu" else Cuda(device)


def why_unavailable(name: str, device: torch.device) -> str | None:
    try:
        load(name, device)
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None


@cache
def default_name(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    preferred = ("cuda", "triton") if device.type == "cuda" else ()
    return next((name for name in preferred if why_unavailable(name, device) is None), "reference")


def _forced_name() -> str | None:
    return next(reversed(_forced.copy().values()), None)


def backend_for(device: torch.device) -> Backend:
    return _chosen(_forced_name() if _forced else None, device)


@cache
def _chosen(forced: str | None, device: torch.device) -> Backend:
    name = forced or default_name(device)
    try:
        return load(name, device)
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(f"the {name} backend cannot run on {device}: {error}") from error


@cache
def _has_triton_matmul(device: torch.device) -> bool:
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return has_tensor_cores and why_unavailable("triton", device) is None


def masked_matmul_for(x: torch.Tensor, sizes: tuple[int, int, int]) -> MaskedMatmul | None:
    """Triton, if its fused matmul suits these (rows, in, out). It serves beside the cuda backend too."""
    if not (_forced_name() == "triton" if _forced else _has_triton_matmul(x.device)):
        return None
    if not all(sizes) or sizes[0] > _MOST_FUSED_ROWS or sizes[1] % 8 or x.dtype == torch.float64:
        return None
    return cast(MaskedMatmul, load("triton", x.device))


def softmax_moments_for(logits: torch.Tensor) -> SoftmaxMoments:
    """The fused kernels take float32. Triton's serves beside the cuda backend, which has none of its own."""
    backend = backend_for(logits.device)
    if isinstance(backend, Cuda) and why_unavailable("triton", logits.device) is None:
        backend = load("triton", logits.device)
    return getattr(backend, "softmax_moments", softmax_moments) if logits.dtype == torch.float32 else softmax_moments


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Within the block, every thread uses this backend, and a tensor that it cannot take is an error."""
    if name not in NAMES:
        raise ValueError(f"backend has to be one of {NAMES}, but got {name!r}")
    token = object()
    _forced[token] = name
    try:
        yield
    finally:
        del _forced[token]
