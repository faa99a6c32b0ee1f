"""Checks of arguments that several functions share."""

import math
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
NUMBERS = float, int, Tensor, torch.SymFloat, torch.SymInt, Real
_DEFAULT_FUNCTIONS = vars(Tensor)["__torch_function__"].__func__


def check_number(name: str, value: Any) -> None:
    if not isinstance(value, NUMBERS) and not hasattr(value, "__array__"):
        raise TypeError(f"{name} has to be a number, but got {type(value).__name__} {value!r}")


def _check_constant(name: str, value: float | Tensor) -> None:
    check_number(name, value)
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} requires grad, but dropout has no gradient for its rate: ConcreteDropout learns one")


def check_p(p: float) -> None:
    """Raises the exception types that PyTorch's dropout does."""
    if type(p) is not float:
        _check_constant("p", p)
    if not 0.0 <= p <= 1.0:
        error = RuntimeError if math.isnan(p) else ValueError
        raise error(f"dropout probability has to be between 0 and 1, but got {p}")


def check_strength(kind: str, p: float) -> None:
    """Checks ``p`` as `noise_of` reads it for this kind."""
    if kind == "gaussian_noise":
        _check_constant("std", p)
        if not 0.0 <= p < math.inf:
            raise ValueError(f"std has to be finite and not negative, but got {p}")
        return
    check_p(p)
    if p == 1 and kind in ("gaussian", "uniform"):
        raise ValueError(f"{kind} dropout has variance p / (1 - p), so p has to be below 1, but got {p}")


def check_count(name: str, value: int, least: int) -> None:
    """For a number of samples, which the kernels count in 32 bits."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} has to be an integer, but got {value!r}")
    if not least <= value < 2**31:
        raise ValueError(f"{name} has to be in [{least}, 2**31), but got {value}")


def is_wrapper(x: Tensor) -> bool:
    """Whether ``x`` stands for other tensors, and has no memory of its own."""
    return hasattr(type(x), "__tensor_flatten__")


def why_unsupported(x: Tensor, dtypes: tuple[torch.dtype, ...] = DTYPES) -> str | None:
    """What it is about ``x`` that no route to our kernels can take."""
    if x.is_nested:
        return "a nested tensor"
    if x.layout != torch.strided:
        return f"a tensor with layout {x.layout}"
    if is_wrapper(x):
        return f"a {type(x).__name__}"
    if x.dtype not in dtypes:
        return f"a tensor of dtype {x.dtype}"
    return None


def has_functions_of_its_own(x: Tensor) -> bool:
    """Whether its class may give PyTorch's functions another meaning. Parameters and bare subclasses do not."""
    own = getattr(type(x).__torch_function__, "__func__", _DEFAULT_FUNCTIONS)
    return own is not _DEFAULT_FUNCTIONS


def check_supported(x: Tensor) -> None:
    if (reason := why_unsupported(x)) is not None:
        raise RuntimeError(
            f"dropout_ext's kernels cannot take {reason}, and PyTorch has no function for this call: "
            "they take strided float32, float64, float16 and bfloat16 tensors"
        )


def check_beside(name: str, part: Tensor, x: Tensor, shape: tuple[int, ...]) -> None:
    """Checks a tensor that goes with ``x``, such as its bias."""
    if not isinstance(part, Tensor):
        raise TypeError(f"{name} has to be a Tensor, but got {type(part).__name__}")
    if part.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(part.shape)} but x has {tuple(x.shape)}, so it has to be {tuple(shape)}"
        )
    if part.device != x.device:
        raise ValueError(f"{name} is on {part.device} but x is on {x.device}")


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which we compute with values of this one, and add them up."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def autocast(x: Tensor) -> Tensor:
    """``x`` as autocast would pass it to a matmul. Anything but a floating-point tensor is left for the checks."""
    eligible = isinstance(x, Tensor) and x.dtype != torch.float64 and x.is_floating_point()
    if eligible and is_autocast_on(x):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def is_autocast_on(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager:
    return torch.autocast(x.device.type, enabled=False) if is_autocast_on(x) else nullcontext()
