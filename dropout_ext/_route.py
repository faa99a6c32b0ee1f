"""Sends each call down the plain route, the traced route, or to PyTorch's own function."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from ._autograd import PlainNoise
from ._fused_autograd import Fused
from ._keys import check_source, draw_key_tensor, plain_key
from ._launch import launch
from ._layout import Dims, fits, in_order, plan
from ._noise import noise_of
from ._plain import DTYPES, check_supported, is_plain, is_plain_tensor, why_unsupported
from ._traced import traced_fused, traced_noise

# PyTorch's function for the same noise, called as (input, p, training, inplace).
Stock = Callable[[Tensor, float, bool, bool], Tensor]


def apply_noise(
    x: Tensor,
    kind: str,
    p: float,
    shared: Dims,
    inplace: bool,
    key: Tensor | None,
    generator: Generator | None,
    stock: Stock | None = None,
    sampled: bool = False,
) -> Tensor:
    """Noise on ``x``, for a checked ``p`` and ``shared``. If ``sampled``, dimension 0 counts samples."""
    keyed = key is not None
    if keyed or generator is not None:
        check_source(key, generator)
    if not (is_plain(x) and x.dtype in DTYPES and (key is None or is_plain_tensor(key))):
        if stock is not None and not keyed and generator is None and belongs_to_torch(x):
            return stock(x, p, True, inplace)
        compiled = is_compiling() and not is_recording_for_export()
        out = traced_noise(x, traced_key(x, key, generator), keyed, kind, p, shared, sampled, compiled)
        return x.copy_(out) if inplace else out
    if not x.numel():
        return x

    p = float(p)
    layout, restore = plan(x.shape, x.stride(), shared, sampled, keyed, False)
    direct = inplace and _writable(x, layout.strides)
    words = plain_key(x, key, generator, x.shape[0] if sampled else 1)
    if x.requires_grad and torch.is_grad_enabled():
        out = PlainNoise.apply(x, (words, kind, p, layout, direct))
    elif direct:
        torch.autograd.graph.increment_version(x)
    else:
        out = launch(x, words, noise_of(kind, p), layout)

    if direct:
        with torch.no_grad():
            return launch(x, words, noise_of(kind, p), layout, x)
    if inplace:
        return x.copy_(out)
    return out if restore is None else in_order(out, restore)


def apply_fused(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    p: float,
    activation: str | None,
    key: Tensor | None,
    generator: Generator | None,
) -> Tensor:
    """The fused kernel on checked, non-empty tensors of one dtype and device."""
    check_source(key, generator)
    keyed = key is not None
    if not (is_plain(x) and all(part is None or is_plain_tensor(part) for part in (bias, residual, key))):
        return traced_fused(x, bias, residual, traced_key(x, key, generator), keyed, p, activation)
    layout, restore = plan(x.shape, x.stride(), (), False, keyed, bias is not None)
    call = plain_key(x, key, generator), float(p), layout.walk, layout, activation
    out = Fused.apply(x, bias, residual, call)
    return out if restore is None else in_order(out, restore)


def is_recording_for_export() -> bool:
    """An exported or traced program should run where this library is not installed."""
    # Not is_exporting(), which torch 2.11 takes to be true in all compiled code.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def belongs_to_torch(x: Tensor) -> bool:
    return is_recording_for_export() or why_unsupported(x) is not None


def traced_key(x: Tensor, key: Tensor | None, generator: Generator | None) -> Tensor | None:
    """Readies a call for the traced route. None leaves the key to be drawn inside the graph."""
    check_supported(x)
    if key is not None and key.is_meta and not x.is_meta:
        raise ValueError(f"key is on meta, so it has no value, but x is on {x.device}")
    if is_compiling():
        from . import _dynamo  # noqa: F401 (Dynamo runs the import as it traces)
    return key if generator is None else draw_key_tensor(x.device, generator)


def _writable(x: Tensor, strides: Dims) -> bool:
    """Whether the kernel can work in place on ``x``. If not, ``copy_`` writes the result or refuses."""
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("an inference tensor cannot be updated in place outside inference mode")
    return fits(x, strides)
