"""Dropout on and all else in eval mode, for a sampling loop of your own."""

from typing import Any

from torch import nn

from ..modules._extra import DropPath, GaussianNoise
from ..modules._held_rates import HoldsRates
from ._sites.passes import DROPOUT_LAYERS, Call
from ._sites.search import search


def _known(model: nn.Module) -> set[nn.Module]:
    kinds = (*DROPOUT_LAYERS, GaussianNoise, HoldsRates)
    return {x for x in model.modules() if issubclass(type(x), kinds) and not isinstance(x, DropPath)}


def dropout_switches(call: Call) -> set[nn.Module] | None:
    """The modules whose ``training`` flags turn dropout on, or None if no dropout runs. Some dropout needs no flag."""
    # A flag is on or off for all the code that reads it, so reads are tried a module at a time.
    plan, result = search(call, group=lambda read: read.module)
    if not any(visit.is_on for visit in result.visits.all):
        return None
    found = _known(call.model) | {call.modules[read.module] for read, is_on in plan.answers.items() if is_on}
    return found - {call.modules[name] for name in call.left_in_eval or ()}


def enable_dropout_only[Model: nn.Module](model: Model, /, *example_args: Any, **example_kwargs: Any) -> Model:
    """Puts the model in eval mode, except for the modules that switch dropout on. ``model.eval()`` undoes it.

    Without example inputs it knows PyTorch's dropout modules, ours, ``MultiheadAttention``, RNNs and encoder layers.
    With them, it also finds modules that call dropout as a function or write it by hand, as those of Hugging Face and
    timm do. Stochastic depth stays off.

    Returns:
        The model.

    Example:
        >>> model = dx.enable_dropout_only(torch.nn.TransformerEncoderLayer(8, 2))
        >>> samples = torch.stack([model(torch.ones(3, 1, 8)) for _ in range(10)])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has to be an nn.Module, but got {type(model).__name__}")
    if example_args or example_kwargs:
        if (on := dropout_switches(Call(model, example_args, example_kwargs))) is None:
            raise RuntimeError("no dropout runs in this model on these inputs")
    elif not (on := _known(model)):
        raise RuntimeError("the model has no dropout module; pass example inputs to find dropout functions")
    model.eval()
    for module in on:
        module.training = True
    return model
