"""Dropout on and all else in eval mode, for a sampling loop of your own."""

from typing import Any

from torch import nn

from .._watch import ModelCall, dropout_switches
from .._watch.search import known_switches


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
        if (on := dropout_switches(ModelCall(model, example_args, example_kwargs))) is None:
            raise RuntimeError("no dropout runs in this model on these inputs")
    elif not (on := known_switches(model)):
        raise RuntimeError("the model has no dropout module; pass example inputs to find dropout functions")
    model.eval()
    for module in on:
        module.training = True
    return model
