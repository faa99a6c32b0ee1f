"""Bases for layers that have a dropout rate, but do more than drop."""

from typing import Any

from torch import nn
from torch.compiler import is_compiling

from .._core.torch_private import children_of, replace_children
from ._base import LeafModule

# The names of the children that hold a layer's rates.
_HOLDERS = "dropout_rate", "weight_dropout_rates"


def parts_of(module: nn.Module) -> dict[str, Any]:
    """The module's children, without those that only hold a rate."""
    children = children_of(module)
    return {name: x for name, x in children.items() if not (isinstance(module, HoldsRates) and name in _HOLDERS)}


def rate_in(holder: nn.Module) -> float:
    """The holder's rate, or 0 if a tool has replaced the holder with a module such as ``nn.Identity``."""
    return getattr(holder, "p", 0.0)


class HoldsRates(LeafModule):
    """Keeps each rate in an ``nn.Dropout`` child that is never called.

    Trainers switch dropout off by setting ``p = 0`` on every ``nn.Dropout``. These layers cannot subclass it, because
    other tools delete every ``nn.Dropout`` from a model, and would delete the rest of the layer's work too.
    """

    def __repr__(self) -> str:
        if is_compiling():  # vmap names a module by its repr, and Dynamo cannot trace the copy below
            return type(self).__name__
        # The rates are in extra_repr already, so a shallow copy is printed that does not list their holders.
        shown, parts = object.__new__(type(self)), parts_of(self)
        vars(shown).update(vars(self) | {name: x for name, x in children_of(self).items() if name not in parts})
        replace_children(shown, parts)
        return super(HoldsRates, shown).__repr__()


class HoldsOneRate(HoldsRates):
    """Subclasses set ``dropout_rate`` to ``nn.Dropout(p)``."""

    dropout_rate: nn.Dropout

    @property
    def p(self) -> float:
        """The drop probability, which can be changed at any time."""
        return rate_in(self.dropout_rate)

    @p.setter
    def p(self, p: float) -> None:
        self.dropout_rate.p = p

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "p" in state:  # as pickled by release 0.1.0
            self.dropout_rate = nn.Dropout(vars(self).pop("p")).train(self.training)
