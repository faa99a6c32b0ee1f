"""Dropout on the parameters of an existing layer."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

from torch import nn

from .. import functional as DF
from .._core.checks import check_p
from ._base import LeafModule

Layer = TypeVar("Layer", bound=nn.Module)


class _Twin:
    """Reads whatever it does not hold from a layer."""

    _layer: nn.Module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class WeightDropped(LeafModule):
    """The first base of a layer that `weight_dropout` has changed; the second is the layer's own class."""

    weight_dropout: dict[str, float]  # the rate for each parameter's name
    _plain_class: type[nn.Module]
    _twin_class: type[nn.Module]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:  # torch.fx keeps the layer whole only for positional arguments
            bound = inspect.signature(self._plain_class.forward).bind(self, *args, **kwargs)
            args, kwargs = bound.args[1:], bound.kwargs
        return self._compute(*args, **kwargs) if kwargs else self._call(*args)

    def _compute(self, *args: Any, **kwargs: Any) -> Any:
        # A throw-away twin holds the dropped weights, so the layer itself never changes: other threads, copies
        # and interrupted calls all find its parameters in place.
        twin = object.__new__(self._twin_class)
        object.__setattr__(twin, "_layer", self)
        for name, p in self.weight_dropout.items():
            object.__setattr__(twin, name, DF.dropout(getattr(self, name), p, self.training))
        if isinstance(twin, nn.RNNBase):
            # With nothing to compare, the twin does not move the layer's other parameters to a new cuDNN buffer.
            twin._flat_weights = [getattr(twin, name) for name in twin._flat_weights_names]
            twin._flat_weight_refs = [None] * len(twin._flat_weights)
        return twin.forward(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight_dropout={self.weight_dropout}"

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return new_weight_dropped, (self._plain_class,), self.__getstate__()


@cache
def _dropped_class(plain: type) -> type[Any]:
    twin = type(plain.__name__, (_Twin, plain), {})
    return type(f"WeightDropped{plain.__name__}", (WeightDropped, plain), {"_plain_class": plain, "_twin_class": twin})


def new_weight_dropped(plain: type) -> WeightDropped:
    """Pickles refer to this function by its module and name."""
    return object.__new__(_dropped_class(plain))


def weight_dropout(layer: Layer, names: str | Sequence[str] = "weight", p: float = 0.5) -> Layer:
    """Makes ``layer`` apply dropout to these parameters in training, with one mask a call, and returns it.

    The layer keeps its state dict and stays an instance of its class. The rates are in ``layer.weight_dropout``.
    """
    check_p(p)
    kinds = nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase, nn.Linear
    if not isinstance(layer, kinds):
        raise TypeError(f"weight_dropout takes a Conv, RNN, RNN cell or Linear layer, but got {type(layer).__name__}")
    parameters = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
    rates = dict.fromkeys([names] if isinstance(names, str) else names, p)
    if not rates or not rates.keys() <= parameters.keys():
        raise ValueError(f"names has to be among {type(layer).__name__}'s {list(parameters)}, but got {names!r}")
    if any(map(nn.parameter.is_lazy, parameters.values())):
        raise ValueError(f"{type(layer).__name__} has no shapes yet: call it once before weight_dropout")

    if isinstance(layer, WeightDropped):
        rates = layer.weight_dropout | rates
    else:
        plain: type = type(layer)
        layer.__class__ = _dropped_class(plain)
    layer.__dict__["weight_dropout"] = rates
    return layer
