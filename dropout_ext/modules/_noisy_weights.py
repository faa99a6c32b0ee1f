"""The base of the layers that have both weights and noise: DropConnect, fast dropout and weight dropout."""

import sys
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._compile.private import traced_frames
from .._core.torch_private import mark_constant_for_dynamo
from ._held_rates import HoldsRates

OUT_PROJ_REFUSAL = (
    "nn.MultiheadAttention uses the weights of its out_proj without calling it, so noise on that layer would never "
    "run. Keep out_proj a plain linear layer, and use dx.weight_dropout(attention, 'out_proj.weight')"
)
_PACKAGE_OF_TORCH_LAYERS = nn.modules.__path__[0]


def _torch_layer_reading() -> str | None:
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
    for frame in reversed(traced_frames()):
        if frame.name not in ("__getattr__", "_torch_layer_reading"):
            return _torch_layer_at(frame.filename, frame.name)
    return None


mark_constant_for_dynamo(_torch_layer_in_trace)


class _NotForFusedKernels:
    """PyTorch's encoder layers leave their fused kernel alone if any of its operands has ``__torch_function__``."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


_NOT_FOR_FUSED_KERNELS = _NotForFusedKernels()


class NoisyWeights(HoldsRates):
    """A layer whose noise none of PyTorch's parent modules can overlook.

    Two of PyTorch's modules take a child's weights and bypass its ``forward``. A module does not know its parent, so
    the only moment at which the layer can notice is when the weights are read.
    """

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        # A parametrised weight is a property and does not come here, but the bias does, even if it is None.
        if (isinstance(value, Tensor) or name == "bias") and self.training:
            reader = _torch_layer_reading()
            if reader == "transformer.py":  # which reads its children's weights only to offer them to that kernel
                return _NOT_FOR_FUSED_KERNELS
            if reader == "activation.py" and isinstance(self, nn.Linear):
                raise RuntimeError(f"out_proj is a {type(self).__name__}, but {OUT_PROJ_REFUSAL}")
        return value
