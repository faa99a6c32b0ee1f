"""The kernels that stand in front of PyTorch's dropout and attention, and decide whose each call is."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import flash_sdp_enabled, math_sdp_enabled
from torch.cuda import is_current_stream_capturing

from .._compile import private as compiler
from .._core.checks import why_unsupported
from .._core.entry import completed, entry_of
from .._core.keys import last_position
from .._core.layout import dims_from
from .._core.plain import is_plain
from .._core.tracing import is_recorded_for_export
from .._shards.dtensors import is_dtensor
from ..functional._attention import attend, kernel_takes
from ..functional._noise_call import add_noise, traced_noise
from . import history
from .history import is_ordinary_call, open_patches

# ATen's name for each dropout, its kind, and whether a channel shares one draw. Each has an in-place twin.
DROPOUTS = {
    "dropout": ("bernoulli", False),
    "feature_dropout": ("bernoulli", True),
    "alpha_dropout": ("alpha", False),
    "feature_alpha_dropout": ("alpha", True),
}

type Kernel = Callable[..., Tensor]


def _answer(question: Callable[[], bool], text: str) -> bool:
    """A compilation asks once, and its graph then runs only while that answer holds."""
    answers = vars(compiler.running_compilation()).setdefault("dropout_ext_patch", {})
    if text not in answers:
        answer = answers[text] = question()
        compiler.guard_compiled_code(lambda: question() == answer, f"{text} == {answer}")
        if any(answers.values()):  # else the graph is PyTorch's own
            compiler.note_in_graph(text, answer)
    return answers[text]


def _route(x: Tensor) -> str | None:
    """Whether a call on ``x`` is ours, and if so, ``"eager"`` or ``"compiled"``."""
    if not (x.is_cpu or x.is_cuda) or is_recorded_for_export():
        return None
    if compiler.running_compilation():
        return "compiled" if _answer(partial(history.is_ours, x.device), f"dx.patch() is on for {x.device}") else None
    return "eager" if history.is_ours(x.device) else None


def _takes(x: Tensor, is_by_channel: bool) -> bool:
    return (is_dtensor(x) or not why_unsupported(x)) and (x.dim() >= 2 or not is_by_channel)


def _noise(x: Tensor, p: float, kind: str, is_by_channel: bool, inplace: bool, compiled: bool) -> Any:
    shared = dims_from(2, x.dim()) if is_by_channel else ()
    if not compiled:
        return add_noise(x, kind, p, shared, inplace, None, None)
    out = traced_noise(x, None, False, kind, p, shared, False, True)
    return x.copy_(out) if inplace else out


@entry_of
def _plain_noise(x: Tensor, p: float, kind: str, is_by_channel: bool, inplace: bool) -> Tensor | None:
    """None unless the call is plain and draws a key."""
    draws = is_plain(x) and _takes(x, is_by_channel) and x.numel()
    return _noise(x, p, kind, is_by_channel, inplace, False) if draws else None


def _ours(x: Tensor, p: float, kind: str, is_by_channel: bool, inplace: bool) -> Tensor | None:
    """For a rate strictly between 0 and 1. None leaves the call to PyTorch."""
    if not (_takes(x, is_by_channel) and (route := _route(x))):
        return None
    return completed(_noise(x, p, kind, is_by_channel, inplace, route == "compiled"))


def _dropout_kernel(name: str, kind: str, is_by_channel: bool, on_idle_call: Callable[[], None]) -> Kernel:
    original = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed  # a composite, which serves every device
    inplace, note = name.endswith("_"), history.ordinary_calls.append

    def kernel(keys: torch.DispatchKeySet, x: Tensor, p: float, train: bool) -> Tensor:
        drops = train and 0.0 < p < 1.0
        if not open_patches:
            on_idle_call()
        elif drops and is_ordinary_call(True) and not (x.is_cuda and is_current_stream_capturing()):
            # The commonest call need not look up the generator's position, since its key gives that afterwards.
            out = _plain_noise(x, p, kind, is_by_channel, inplace)
            if out is not None:
                note(last_position())
                return out
        if not drops:
            return x if p == 0.0 or (not train and 0.0 <= p <= 1.0) else original(keys, x, p, train)
        is_stock = not open_patches and is_ordinary_call(False) and not compiler.running_compilation()
        out = None if is_stock else _ours(x, p, kind, is_by_channel, inplace)
        return original(keys, x, p, train) if out is None else out

    return kernel


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    call = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if not (kernel_takes(*call) and (route := _route(query))):
        return None
    # Ours stands in for the written-out kernel, and works as the flash one does, so `sdpa_kernel` has to allow both.
    allowed = math_sdp_enabled() and flash_sdp_enabled()
    if route == "eager":
        return completed(attend(*call)) if history.takes_attention(allowed) else None
    # `sdpa_kernel` may be inside the graph, so as in PyTorch, what it allows is read once and never checked again.
    compiler.note_in_graph("sdpa_kernel allows ours", allowed)
    takes = allowed and _answer(history.takes_attention, "dx.patch() takes attention")
    return attend(*call, compiled=True) if takes else None


def _attention_kernel(on_idle_call: Callable[[], None]) -> Kernel:
    original = torch.library.get_kernel("aten::scaled_dot_product_attention", "CPU").call_boxed

    def kernel(*arguments: Any, **options: Any) -> Tensor:
        if not open_patches:
            on_idle_call()
        # After the dispatch keys come the query, key, value, mask and rate. The dispatcher leaves out defaults.
        drops = len(arguments) > 5 and 0.0 < arguments[5] < 1.0
        out = _attention(*arguments[1:], **options) if drops else None
        return original(*arguments, **options) if out is None else out

    return kernel


def dispatcher_kernels(on_idle_call: Callable[[], None]) -> dict[str, Kernel]:
    """By ATen's names. Ask while PyTorch's own are in place. Each reports its calls with no patch open."""
    dropouts = {name: noise for base, noise in DROPOUTS.items() for name in (base, f"{base}_")}
    kernels = {name: _dropout_kernel(name, *noise, on_idle_call) for name, noise in dropouts.items()}
    return kernels | {"scaled_dot_product_attention": _attention_kernel(on_idle_call)}


class CompilerKernel(NamedTuple):
    """While it compiles, PyTorch has a kernel in Python for ``aten::dropout``."""

    original: Kernel

    def __call__(self, input: Tensor, p: float, train: bool) -> Tensor:
        out = _ours(input, p, *DROPOUTS["dropout"], False) if train and 0 < p < 1 else None
        return self.original(input, p, train) if out is None else out
