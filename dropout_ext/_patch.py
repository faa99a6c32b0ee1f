"""Overrides PyTorch's dropout operators, which also reaches the calls inside attention and RNNs."""

import threading
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ._core.checks import DTYPES
from ._core.torch_private import is_plain
from ._ops.noise_call import add_noise

# ATen's name -> (kind, whether whole channels are dropped). Each has an in-place twin.
OPERATORS = {
    "dropout": ("bernoulli", False),
    "feature_dropout": ("bernoulli", True),
    "alpha_dropout": ("alpha", False),
    "feature_alpha_dropout": ("alpha", True),
}

_lock = threading.Lock()
_open: list["Patch"] = []
_library: torch.library.Library | None = None


def _may_be_recomputed() -> bool:
    """Inside ``checkpoint``, in either of its runs.

    The reentrant form runs first inside an autograd Function, which turns forward AD off, and then inside
    backward. The other form installs saved-tensor hooks for both runs.
    """
    if torch.is_inference_mode_enabled():
        return False
    if not torch._C._is_fwd_grad_enabled() or torch._C._current_graph_task_id() != -1:
        return True
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def _override(name: str, kind: str, channels: bool, inplace: bool) -> Callable[..., Tensor]:
    original = torch.library.get_kernel(f"aten::{name}", "CPU")  # a composite, which serves every device

    def kernel(keys: torch._C.DispatchKeySet, x: Tensor, p: float, train: bool) -> Tensor:
        ours = train and 0 < p < 1 and is_plain(x) and x.dtype in DTYPES and (x.dim() >= 2 or not channels)
        # A block may end before backward. The recomputation would then draw PyTorch's mask instead of ours.
        if not ours or (all(patch.scoped for patch in _open) and _may_be_recomputed()):
            return original.call_boxed(keys, x, p, train)
        return add_noise(x, kind, p, tuple(range(2, x.dim())) if channels else (), inplace, None, None)

    return kernel


def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for base, (kind, channels) in OPERATORS.items():
            for name in (base, f"{base}_"):
                # Not an autograd key, which inference mode would skip.
                kernel = _override(name, kind, channels, inplace=name != base)
                library.impl(name, kernel, "CompositeImplicitAutograd", with_keyset=True, allow_override=True)
    return library


class Patch:
    """An active `patch`. It ends with its ``with`` block or with `undo`."""

    def __init__(self) -> None:
        global _library
        self.scoped = False
        with _lock:
            if _library is None:
                _library = _install()
            _open.append(self)

    def undo(self) -> None:
        """PyTorch's kernels return once every open patch is undone."""
        global _library
        with _lock:
            if self in _open:
                _open.remove(self)
            if not _open and _library is not None:
                _library._destroy()
                _library = None

    def __enter__(self) -> "Patch":
        self.scoped = True
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch() -> Patch:
    """Sends all of PyTorch's eager dropout, in every thread, to our kernels. A call or a ``with`` block.

    It reaches modules, ``F.dropout*``, and what CPU attention, LSTM and GRU call. Compiled code needs `convert`.
    """
    return Patch()
