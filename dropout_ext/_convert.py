"""Swaps PyTorch's dropout modules for ours and back."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from .modules._standard import AlphaDropout, Dropout, Dropout1d, Dropout2d, Dropout3d, FeatureAlphaDropout
from .modules._weight_dropout import WeightDropped, change_class, has_wrapped_forward, remove_weight_dropout

_OURS: dict[type, type] = {
    nn.Dropout: Dropout,
    nn.Dropout1d: Dropout1d,
    nn.Dropout2d: Dropout2d,
    nn.Dropout3d: Dropout3d,
    nn.AlphaDropout: AlphaDropout,
    nn.FeatureAlphaDropout: FeatureAlphaDropout,
}
_STOCK = {ours: stock for stock, ours in _OURS.items()}


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has to be an nn.Module, but got {type(model).__name__}")


def can_convert(module: nn.Module) -> bool:
    return type(module) in _OURS and not has_wrapped_forward(module)


def convert[Model: nn.Module](model: Model) -> Model:
    """Makes a model's dropout modules ours, in place. `revert` undoes it.

    Each module stays the same object, so its settings, its hooks and every reference to it are kept. Subclasses of
    PyTorch's modules are left alone, and so are modules whose ``forward`` has been replaced on the instance.

    Args:
        model: Any module.

    Returns:
        ``model``.

    Example:
        >>> model = dx.convert(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1)))
        >>> type(model[1]) is dx.Dropout
        True
    """
    _check_model(model)
    for module in model.modules():
        if can_convert(module):
            change_class(module, _OURS[type(module)])
    return model


def _has_equivalent(module: nn.Module) -> bool:
    return type(module) in _STOCK and not (isinstance(module, Dropout) and module._has_extras())


def unconverted[Model: nn.Module](model: Model) -> Model:
    """The model with PyTorch's dropout modules wherever `convert` could have made ours."""
    for module in model.modules():
        if _has_equivalent(module) and not has_wrapped_forward(module):
            change_class(module, _STOCK[type(module)])
    return model


@contextmanager
def converted(model: nn.Module) -> Iterator[None]:
    convert(model)
    try:
        yield
    finally:
        unconverted(model)


def revert[Model: nn.Module](model: Model) -> Model:
    """Makes our dropout modules PyTorch's again and removes weight dropout, in place.

    Use it before a tool that knows only PyTorch's own classes, such as quantisation. Modules that PyTorch has no
    equivalent for, such as ``DropConnectLinear`` or a ``Dropout`` with ``shared_dims``, stay as they are.

    Args:
        model: Any module.

    Returns:
        ``model``.

    Example:
        >>> model = nn.Sequential(dx.weight_dropout(nn.Linear(8, 8)), dx.Dropout(0.1))
        >>> [type(layer) for layer in dx.revert(model)] == [nn.Linear, nn.Dropout]
        True
    """
    _check_model(model)
    ours = {name: x for name, x in model.named_modules() if _has_equivalent(x) or isinstance(x, WeightDropped)}
    for name, module in ours.items():
        if has_wrapped_forward(module):
            raise ValueError(
                f"the forward of {name or 'the model'}, a {type(module).__name__}, has been replaced on the instance, "
                "as accelerate's hooks do, and would go on calling our code. Remove the wrapper before revert"
            )
    for module in ours.values():
        if isinstance(module, WeightDropped):
            remove_weight_dropout(module)
    return unconverted(model)
