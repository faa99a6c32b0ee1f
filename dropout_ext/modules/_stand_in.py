"""Runs a layer's own ``forward`` with some of its tensors replaced, and without changing the layer.

Swapping the tensors on the layer itself would expose them to other threads, to copies and to interrupted calls.
So ``forward`` gets a throw-away stand-in as ``self``: an instance of the layer's class that holds the replacements
and leaves every other attribute to the layer.
"""

from typing import Any

from torch import Tensor, nn

from .._core.torch_private import children_of, refresh_recurrent_weights, replace_children

# Filled ahead of the first call, because torch.compile cannot trace the creation of a class.
_CLASSES: dict[type, type] = {}


class _StandIn:
    _class_names: tuple[str, ...]  # what the layer's class defines, and an instance may override
    _layer: nn.Module
    _replacements: dict[str, Tensor]
    _path: str  # from the outermost layer, with a trailing dot unless it is empty
    _read: dict[str, bool]

    def __getattr__(self, name: str) -> Any:
        path = self._path + name
        if path in self._replacements:
            self._read[path] = True
            return self._replacements[path]
        return getattr(self._layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._layer, name, value)
        if name in self._class_names and name in self._layer.__dict__:
            object.__setattr__(self, name, value)


def unparametrized_class(layer: nn.Module) -> type:
    """The layer's class without the subclass that ``torch.nn.utils.parametrize`` puts on top of it."""
    return type(layer).__bases__[0] if "parametrizations" in children_of(layer) else type(layer)


def stand_in_class(plain: type) -> type[Any]:
    if plain not in _CLASSES:
        names = ("forward", *sorted(set(dir(plain)) - set(dir(nn.Module))))
        _CLASSES[plain] = type(plain.__name__, (_StandIn, plain), {"_class_names": names})
    return _CLASSES[plain]


def make_stand_in(
    layer: nn.Module, plain: type, replacements: dict[str, Tensor], read: dict[str, bool], path: str = ""
) -> Any:
    """An instance of ``plain`` that acts as ``layer``, but for the tensors in ``replacements``.

    Their names have dots if they belong to submodules. Each name is entered in ``read`` when its tensor is read.
    """
    stand_in = object.__new__(stand_in_class(plain))
    for name, value in (("_layer", layer), ("_replacements", replacements), ("_read", read), ("_path", path)):
        object.__setattr__(stand_in, name, value)
    for name in stand_in._class_names:
        if name in layer.__dict__:  # Python would find the class's default before it asked __getattr__
            object.__setattr__(stand_in, name, getattr(layer, name))

    below = [name[len(path) :] for name in replacements if name.startswith(path) and "." in name[len(path) :]]
    if below:
        children = dict(children_of(layer))
        for name in dict.fromkeys([name.split(".")[0] for name in below]):
            child = children[name]
            children[name] = make_stand_in(child, unparametrized_class(child), replacements, read, f"{path}{name}.")
            object.__setattr__(stand_in, name, children[name])
        replace_children(stand_in, children)
    if isinstance(layer, nn.RNNBase):
        refresh_recurrent_weights(stand_in)
    return stand_in
