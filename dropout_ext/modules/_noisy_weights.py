"""The base of the layers that have both weights and noise: DropConnect, fast dropout and weight dropout."""

from typing import Any

from torch import Tensor, nn

from .._core.torch_private import torch_layer_reading
from ._held_rates import HoldsRates

OUT_PROJ_REFUSAL = (
    "nn.MultiheadAttention uses the weights of its out_proj without calling it, so noise on that layer would never "
    "run. Keep out_proj a plain linear layer, and use dx.weight_dropout(attention, 'out_proj.weight')"
)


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
            reader = torch_layer_reading()
            if reader == "transformer.py":  # which reads its children's weights only to offer them to that kernel
                return _NOT_FOR_FUSED_KERNELS
            if reader == "activation.py" and isinstance(self, nn.Linear):
                raise RuntimeError(f"out_proj is a {type(self).__name__}, but {OUT_PROJ_REFUSAL}")
        return value
