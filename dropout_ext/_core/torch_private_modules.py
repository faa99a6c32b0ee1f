"""What our layers need from the private parts of ``nn.Module`` and of the compiler."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

_PACKAGE_OF_TORCH_LAYERS = nn.modules.__path__[0]


def children_of(module: nn.Module) -> dict[str, Any]:
    """The module's children by name. Unlike ``named_children``, this lists a child that is used twice both times."""
    return module._modules


def replace_children(module: nn.Module, children: dict[str, Any]) -> None:
    """Gives a shallow copy of a module its own children, and leaves those of the original alone."""
    object.__setattr__(module, "_modules", children)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def refresh_recurrent_weights(stand_in: nn.RNNBase) -> None:
    """Makes a stand-in for an RNN read its weights again, since ``forward`` takes them from a cached list."""
    weights = [getattr(stand_in, name) for name in stand_in._flat_weights_names]
    object.__setattr__(stand_in, "_flat_weights", weights)
    # With no references to compare, forward does not move the layer's other parameters to a new cuDNN buffer.
    object.__setattr__(stand_in, "_flat_weight_refs", [None] * len(weights))


class WideBuffers(nn.Module):
    """A module whose buffers follow ``.to()`` to any device, but to no floating-point type below float32."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(x: Tensor) -> Tensor:
            out = fn(x)
            return x.to(out.device, torch.float32) if out.is_floating_point() and out.itemsize < 4 else out

        return super()._apply(convert, recurse)


def torch_layer_reading() -> str | None:
    """For a call from ``__getattr__``: which of PyTorch's layers reads the attribute in its ``forward``, if any.

    The result is the name of that layer's file, such as ``"activation.py"`` for ``nn.MultiheadAttention``.
    """
    if is_dynamo_compiling():
        return _torch_layer_in_trace()
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_name == "__getattr__":
        frame = frame.f_back
    return None if frame is None else _torch_layer_at(frame.f_code.co_filename, frame.f_code.co_name)


def _torch_layer_at(file: str, function: str) -> str | None:
    # After a graph break, the compiler runs the rest of forward under a longer name.
    if "forward" in function and file.startswith(_PACKAGE_OF_TORCH_LAYERS):
        return file[len(_PACKAGE_OF_TORCH_LAYERS) + 1 :]
    return None


def _torch_layer_in_trace() -> str | None:
    """The same answer from the frames that Dynamo is tracing, which are not on Python's stack."""
    for frame in reversed(torch._guards.TracingContext.extract_stack()):
        if frame.name not in ("__getattr__", "torch_layer_reading"):
            return _torch_layer_at(frame.filename, frame.name)
    return None


# This is all that torch.compiler.assume_constant_result does, but calling it would load Dynamo, which takes a second.
_torch_layer_in_trace._dynamo_marked_constant = True  # type: ignore[attr-defined]
