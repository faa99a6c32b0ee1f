"""Replaces the kernels of PyTorch's dropout and attention operators, which also reaches the calls inside RNNs.

They are installed once and stay. Removing a kernel while another thread is in it would crash the process, and a
recomputation may need ours after the last patch has ended.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from .._core.checks import why_unsupported
from .._core.keys import last_position
from .._core.primitive import is_recorded_for_export
from .._ops.noise_call import add_noise, traced_noise
from .._ops.quick_noise import SharedDims, dims_from, no_dims, quick_noise
from .._ops.shards import is_dtensor
from ..functional._attention import attend, kernel_takes
from . import history

# ATen's name for each dropout, with its kind and the dimensions that share a draw. Each has an in-place twin.
DROPOUTS: dict[str, tuple[str, SharedDims]] = {
    "dropout": ("bernoulli", no_dims),
    "feature_dropout": ("bernoulli", dims_from(2)),
    "alpha_dropout": ("alpha", no_dims),
    "feature_alpha_dropout": ("alpha", dims_from(2)),
}

_lock = threading.Lock()
_library: torch.library.Library | None = None
_compiler_is_hooked = False


def _is_ours_when_compiled(compilation: Any, device: torch.device) -> bool:
    """One answer for a whole compilation, whose graph then runs only while that answer holds."""
    answers = vars(compilation).setdefault("dropout_ext_patch", {})
    if device not in answers:
        ours = answers[device] = history.is_ours(device)
        torch_private.guard_compiled_code(lambda: history.is_ours(device) == ours, f"dx.patch() is on == {ours}")
        if ours:
            torch_private.keep_out_of_graph_cache()
    return answers[device]


def _route(x: Tensor) -> str | None:
    """Whether a call on ``x`` is ours, and if so, ``"eager"`` or ``"compiled"``."""
    if not (x.is_cpu or x.is_cuda) or is_recorded_for_export():
        return None
    if compilation := torch_private.running_compilation():
        return "compiled" if _is_ours_when_compiled(compilation, x.device) else None
    return "eager" if history.is_ours(x.device) else None


def _ours(x: Tensor, p: float, train: bool, kind: str, shared_dims: SharedDims, inplace: bool) -> Tensor | None:
    """None leaves the call to PyTorch."""
    if not (train and 0 < p < 1) or (why_unsupported(x) and not is_dtensor(x)):
        return None
    if (shared := shared_dims(x.dim())) is None:
        return None
    route = _route(x)
    if route == "compiled":
        out = traced_noise(x, None, False, kind, p, shared, False, True)
        return x.copy_(out) if inplace else out
    if route is None:
        return None
    quick = quick_noise(x, kind, p, shared_dims, inplace)
    return add_noise(x, kind, p, shared, inplace, None, None) if quick is None else quick


def _dropout_kernel(name: str, kind: str, shared_dims: SharedDims) -> Callable[..., Tensor]:
    original = torch.library.get_kernel(f"aten::{name}", "CPU")  # a composite, which serves every device
    inplace, open_patches, inside_backward = name.endswith("_"), history.open_patches, torch_private.inside_backward

    def kernel(keys: torch.DispatchKeySet, x: Tensor, p: float, train: bool) -> Tensor:
        if train and open_patches and x.is_cpu and not inside_backward():
            # On the CPU a key is the generator's position, so the commonest call need not look that up.
            out = quick_noise(x, kind, p, shared_dims, inplace)
            if out is not None:
                history.note_forward_call(last_position(), True)
                return out
        out = _ours(x, p, train, kind, shared_dims, inplace)
        return original.call_boxed(keys, x, p, train) if out is None else out

    return kernel


def _attention_kernel() -> Callable[..., Tensor]:
    original = torch.library.get_kernel("aten::scaled_dot_product_attention", "CPU")

    def kernel(
        keys: torch.DispatchKeySet,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        call = query, key, value, attn_mask, dropout_p, is_causal
        if 0 < dropout_p < 1 and kernel_takes(*call, scale, enable_gqa) and (route := _route(query)):
            return attend(*call, scale, enable_gqa, compiled=route == "compiled")
        return original.call_boxed(keys, *call, scale=scale, enable_gqa=enable_gqa)

    return kernel


def _compiler_kernel(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(input: Tensor, p: float, train: bool) -> Tensor:
        out = _ours(input, p, train, *DROPOUTS["dropout"], False)
        return original(input, p, train) if out is None else out

    return kernel


def install() -> None:
    global _library, _compiler_is_hooked
    if _library is not None:
        return
    with _lock:
        if _library is not None:
            return
        torch_private.check_patch_is_possible()
        library = torch.library.Library("aten", "IMPL")
        kernels = {
            name: _dropout_kernel(name, *noise) for base, noise in DROPOUTS.items() for name in (base, f"{base}_")
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in (kernels | {"scaled_dot_product_attention": _attention_kernel()}).items():
                # Not an autograd key, which inference mode would skip.
                library.impl(name, kernel, "CompositeImplicitAutograd", with_keyset=True, allow_override=True)
        if not _compiler_is_hooked:
            # While it compiles, PyTorch has a kernel of its own for this one operator.
            torch_private.wrap_compiler_kernels(torch.ops.aten.dropout.default, _compiler_kernel)
            torch_private.discard_compiled_code()  # which has no guard on the patch
            _compiler_is_hooked = True
        _library = library


@contextmanager
def removed() -> Iterator[None]:
    """For benchmarks, which have to time PyTorch's kernels with nothing of ours in front. No other thread may run."""
    global _library
    was_installed, _library = _library is not None, None  # a library's kernels go with its last reference
    try:
        yield
    finally:
        if was_installed:
            install()
