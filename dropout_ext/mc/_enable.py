"""Dropout on and all else in eval mode, for a sampling loop of your own."""

from typing import Any, TypeVar

from torch import nn

from ..modules._extra import GaussianNoise
from ._pass import Inputs
from ._plan import Plan, is_dropout_class

Model = TypeVar("Model", bound=nn.Module)

# In eval mode, an encoder layer takes a fused path that skips its dropout modules.
_HAVE_DROPOUT_INSIDE = (nn.MultiheadAttention, nn.RNNBase, nn.TransformerEncoderLayer)


def _gates_dropout(module: nn.Module) -> bool:
    known = (nn.modules.dropout._DropoutNd, GaussianNoise, *_HAVE_DROPOUT_INSIDE)
    return isinstance(module, known) or (is_dropout_class(module) and not module._modules)


def enable_dropout_only(model: Model, /, *example_args: Any, **example_kwargs: Any) -> Model:
    """Puts the model in eval mode, except for the modules that switch dropout on, and returns it.

    These are dropout modules, ``MultiheadAttention``, RNNs and ``TransformerEncoderLayer``. Given example inputs,
    it also finds modules that call dropout or attention as a function, as those of Hugging Face and timm do.
    Stochastic depth stays off. ``model.eval()`` undoes it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has to be an nn.Module, but got {type(model).__name__}")
    modules = dict(model.named_modules())
    gates = {name for name, module in modules.items() if _gates_dropout(module)}
    if example_args or example_kwargs:
        plan = Plan("all", stochastic_depth=False, may_force=False)
        result = plan.run(Inputs(model, modules, example_args, example_kwargs, lambda output: output), [0, 0], 0)
        if not result.tape.keys:
            raise RuntimeError("no dropout runs in this model on these inputs")
        gates |= plan.gates
    elif not gates:
        raise RuntimeError("the model has no dropout module; pass example inputs to find dropout functions")
    model.eval()
    for name in gates:
        modules[name].training = True
    return model
