"""The base of the layers that have both weights and noise: DropConnect, fast dropout and weight dropout."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from .._core.torch_private import children_of, replace_children, torch_layer_reading
from ._base import LeafModule

# The names of the children that hold a layer's rates.
_HOLDERS = "dropout_rate", "weight_dropout_rates"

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


class NoisyWeights(LeafModule):
    """A layer whose noise neither a trainer nor one of PyTorch's parent modules can overlook.

    Trainers switch dropout off by setting ``p = 0`` on every ``nn.Dropout``. These layers cannot subclass it, because
    other tools delete every ``nn.Dropout`` from a model, and would delete the weights too. Each rate is therefore
    kept in an ``nn.Dropout`` child that is never called.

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

    def __repr__(self) -> str:
        if is_compiling():  # vmap names a module by its repr, and Dynamo cannot trace the copy below
            return type(self).__name__
        # The rates are in extra_repr already, so a shallow copy is printed that does not list their holders.
        shown, children = object.__new__(type(self)), children_of(self)
        holders = {name: child for name, child in children.items() if name in _HOLDERS}
        vars(shown).update(vars(self) | holders)
        replace_children(shown, {name: child for name, child in children.items() if name not in holders})
        return super(NoisyWeights, shown).__repr__()


def rate_in(holder: nn.Module) -> float:
    """The holder's rate, or 0 if a tool has replaced the holder with a module such as ``nn.Identity``."""
    return getattr(holder, "p", 0.0)
