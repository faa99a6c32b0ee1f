"""Swaps PyTorch's dropout modules for ours and back."""

from typing import TypeVar

from torch import nn

from .modules._standard import AlphaDropout, Dropout, Dropout1d, Dropout2d, Dropout3d, FeatureAlphaDropout

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {
    nn.Dropout: Dropout,
    nn.Dropout1d: Dropout1d,
    nn.Dropout2d: Dropout2d,
    nn.Dropout3d: Dropout3d,
    nn.AlphaDropout: AlphaDropout,
    nn.FeatureAlphaDropout: FeatureAlphaDropout,
}
_STOCK = {ours: stock for stock, ours in _OURS.items()}


def _swap_classes(model: Model, classes: dict[type, type]) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has to be an nn.Module, but got {type(model).__name__}")
    for module in model.modules():
        if type(module) in classes and not (isinstance(module, Dropout) and module._has_extras()):
            module.__class__ = classes[type(module)]
    return model


def convert(model: Model) -> Model:
    """Makes the model's dropout modules ours, in place, and returns the model.

    Each stays the same object, so its settings, hooks and every reference to it are kept. Subclasses of
    PyTorch's modules are left alone. `revert` undoes it.
    """
    return _swap_classes(model, _OURS)


def revert(model: Model) -> Model:
    """Makes our dropout modules PyTorch's, in place, wherever PyTorch has an equivalent; returns the model."""
    return _swap_classes(model, _STOCK)
