"""Dropout on the weights of an existing layer."""

import inspect
from collections.abc import Iterator, MutableMapping, Sequence
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils.parametrize import is_parametrized

from .. import functional as DF
from .._core.checks import check_p, sum_dtype
from .._core.layout import checked_dims
from .._core.torch_private import children_of
from ._held_rates import rate_in
from ._noisy_weights import OUT_PROJ_REFUSAL, NoisyWeights
from ._stand_in import make_stand_in, stand_in_class, unparametrized_class

# These have no forward, or one that would run the holders of the rates as if they were layers.
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict
_WHOLE_WORDS = (1,)


class WeightDropped(NoisyWeights):
    """The first base of a layer that `weight_dropout` has changed; the second is the layer's own class."""

    _plain_class: type[Any]
    _hides_methods: bool  # whether that class has a _call or a _compute of its own, which ours take the place of
    _dropped_weights: dict[str, tuple[int, ...]]  # each weight's name, and the dimensions that its mask repeats along
    weight_dropout_rates: nn.ModuleList  # an nn.Dropout for each of those, in the same order

    @property
    def weight_dropout(self) -> MutableMapping[str, float]:
        """The rate for each weight's name. Assigning to an entry changes the layer."""
        return _Rates(self)

    @weight_dropout.setter
    def weight_dropout(self, rates: MutableMapping[str, float]) -> None:
        wanted = dict(rates)
        self.weight_dropout.update(wanted)
        for name in self._dropped_weights.keys() - wanted.keys():
            del self.weight_dropout[name]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return self._call(*args)
        if not any(isinstance(value, Proxy) for value in (*args, *kwargs.values())):
            return self._compute(*args, **kwargs)
        # torch.fx keeps the layer whole only for positional arguments.
        bound = inspect.signature(self._plain_class.forward).bind(self, *args, **kwargs)
        bound.apply_defaults()
        return self._compute(*args, **kwargs) if bound.kwargs else self._call(*bound.args[1:])

    def _compute(self, *args: Any, **kwargs: Any) -> Any:
        if _drops_whole_words(self._plain_class, self._dropped_weights):
            return _embed(self, *args, **kwargs)
        dropped, holders, is_unchanged = {}, children_of(children_of(self)["weight_dropout_rates"]).values(), True
        for (name, shared_dims), holder in zip(self._dropped_weights.items(), holders, strict=True):
            weight = _weight(self, name)
            dropped[name] = DF.dropout(weight, rate_in(holder), self.training, shared_dims=shared_dims)
            # A parametrised weight still goes to the stand-in, or forward would compute it a second time.
            is_unchanged = is_unchanged and dropped[name] is weight and type(weight) is nn.Parameter
        if is_unchanged and not self._hides_methods:
            return self._plain_class.forward(self, *args, **kwargs)
        read: dict[str, bool] = {}
        out = self._plain_class.forward(make_stand_in(self, self._plain_class, dropped, read), *args, **kwargs)
        if self.training and len(read) < len(dropped):
            raise RuntimeError(
                f"{self._plain_class.__name__}.forward did not read {[name for name in dropped if name not in read]} "
                "as attributes, so their dropout had no effect. Apply weight_dropout to the layer that uses them"
            )
        return out

    def extra_repr(self) -> str:
        parts = [super().extra_repr(), f"weight_dropout={self.weight_dropout}"]
        if shared := {name: dims for name, dims in self._dropped_weights.items() if dims}:
            parts.append(f"shared_dims={shared}")
        return ", ".join(filter(None, parts))

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return new_weight_dropped, (self._plain_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in state.get("_dropped_weights", ()):
            _prepare_submodules(self, name)
        if "weight_dropout" in state:  # as pickled by release 0.1.0
            _start_without_rates(self)
            for name, p in vars(self).pop("weight_dropout").items():
                _set_rate(self, name, p, ())


class _Rates(MutableMapping[str, float]):
    """A view of a layer's rates as a dictionary."""

    def __init__(self, layer: WeightDropped) -> None:
        self._layer = layer

    def _position(self, name: str) -> int:
        return {name: position for position, name in enumerate(self)}[name]

    def __getitem__(self, name: str) -> float:
        return rate_in(self._layer.weight_dropout_rates[self._position(name)])

    def __setitem__(self, name: str, p: float) -> None:
        check_p(p)
        if name not in self:
            _check_weights(self._layer, [name], ())
        _set_rate(self._layer, name, p, self._layer._dropped_weights.get(name, ()))

    def __delitem__(self, name: str) -> None:
        del self._layer.weight_dropout_rates[self._position(name)]
        del self._layer._dropped_weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layer._dropped_weights)

    def __len__(self) -> int:
        return len(self._layer._dropped_weights)

    def __repr__(self) -> str:
        return repr(dict(self))


class new_weight_dropped:
    """What a pickle creates in place of a layer with weight dropout, and which turns into that layer on first use.

    ``torch.load(weights_only=True)`` restores the state only of classes that the pickle names, and the layer's own
    class is made at run time. Pickles refer to this class by its module and name.
    """

    def __init__(self, plain: type) -> None:
        self.plain = plain

    def __getattr__(self, name: str) -> Any:
        self.__class__ = _dropped_class(vars(self).pop("plain"))
        return getattr(self, name)


@cache
def _dropped_class(plain: type) -> type[Any]:
    stand_in_class(plain)
    facts = {"_plain_class": plain, "_hides_methods": hasattr(plain, "_call") or hasattr(plain, "_compute")}
    return type(f"WeightDropped{plain.__name__}", (WeightDropped, plain), facts)


def _drops_whole_words(plain: type[Any], weights: dict[str, tuple[int, ...]]) -> bool:
    return plain.forward is nn.Embedding.forward and len(weights) == 1 and weights.get("weight") == _WHOLE_WORDS


def _embed(layer: Any, input: Tensor) -> Tensor:
    """Scales the rows that are looked up, which gives the result of dropout on the table without copying it."""
    rows = layer._plain_class.forward(layer, input)
    ones = torch.ones(layer.num_embeddings, 1, dtype=sum_dtype(rows.dtype), device=rows.device)
    factors = DF.dropout(ones, rate_in(layer.weight_dropout_rates[0]), layer.training)
    return rows if factors is ones else (rows * nn.functional.embedding(input, factors)).to(rows.dtype)


def _weight(layer: Any, name: str) -> Any:
    for part in name.split("."):
        layer = getattr(layer, part)
    return layer


def _prepare_submodules(layer: nn.Module, name: str) -> None:
    """Makes the classes of the stand-ins on the way to a weight, so that the first call can be a compiled one."""
    for part in name.split(".")[:-1]:
        layer = layer.get_submodule(part)
        stand_in_class(unparametrized_class(layer))


def _start_without_rates(layer: Any) -> None:
    layer._dropped_weights = {}
    layer.weight_dropout_rates = nn.ModuleList().train(layer.training)


def _set_rate(layer: Any, name: str, p: float, shared_dims: tuple[int, ...]) -> None:
    if name not in layer._dropped_weights:
        layer.weight_dropout_rates.append(nn.Dropout().train(layer.training))
    _prepare_submodules(layer, name)
    layer._dropped_weights[name] = shared_dims
    layer.weight_dropout_rates[list(layer._dropped_weights).index(name)].p = p


def has_wrapped_forward(layer: nn.Module) -> bool:
    """Whether ``forward`` was replaced on the instance, so that changing the layer's class would not change a call."""
    # Accelerate leaves the layer's own bound method behind when its hook is removed.
    return "forward" in vars(layer) and vars(layer)["forward"] != MethodType(type(layer).forward, layer)


def change_class(layer: nn.Module, kind: type) -> None:
    """Changes the class of a layer whose ``forward`` is not wrapped, and keeps its parametrisations."""
    vars(layer).pop("forward", None)
    if is_parametrized(layer):
        # PyTorch keeps them as properties of a subclass, which it expects to find on top when it removes them.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(layer))))
    layer.__class__ = kind


def _weight_names(layer: nn.Module) -> list[str]:
    """Parameters and parametrised tensors at any depth, and the tensors that pruning computes before each call."""
    names = [name for name, value in vars(layer).items() if isinstance(value, Tensor)]
    for path, module in layer.named_modules(remove_duplicate=False):
        if "parametrizations" not in path.split("."):
            own = [name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]
            own += list(module.get_submodule("parametrizations")) if is_parametrized(module) else []
            names += [f"{path}.{name}".lstrip(".") for name in own]
    return names


def _check_layer(layer: nn.Module) -> None:
    kind = type(layer).__name__
    if not isinstance(layer, nn.Module) or isinstance(layer, (*_CONTAINERS, torch.jit.ScriptModule)):
        raise TypeError(f"weight_dropout takes a layer that is not a container or scripted, but got {kind}")
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        raise TypeError(OUT_PROJ_REFUSAL)
    if any(map(nn.parameter.is_lazy, layer.parameters())):
        raise ValueError(f"{kind} has no shapes yet: call it once before weight_dropout")
    if not isinstance(layer, WeightDropped) and has_wrapped_forward(layer):
        raise ValueError(
            f"this {kind}'s forward has been replaced on the instance, as accelerate's hooks do, and the replacement "
            "would bypass the dropout. Call weight_dropout first, and wrap forward afterwards"
        )


def _check_weights(layer: nn.Module, names: list[str], shared_dims: Sequence[int]) -> dict[str, tuple[int, ...]]:
    """Returns each name with its checked ``shared_dims``."""
    known = _weight_names(layer)
    if not names or any(name not in known for name in names):
        shown = names[0] if len(names) == 1 else names
        raise ValueError(f"names has to be among {type(layer).__name__}'s {known}, but got {shown!r}")
    # Reading a parametrised weight can advance a power iteration, so it is read only if its rank is needed.
    weights = {
        name: () if shared_dims == () else checked_dims(shared_dims, _weight(layer, name).dim()) for name in names
    }

    after = getattr(layer, "_dropped_weights", {}) | weights
    for name in names:
        owner = layer.get_submodule(name.rpartition(".")[0])
        needs_the_table = isinstance(owner, (nn.Embedding, nn.EmbeddingBag)) and (owner.sparse or owner.max_norm)
        if needs_the_table and not _drops_whole_words(getattr(layer, "_plain_class", type(layer)), after):
            raise ValueError(
                f"{owner} has sparse gradients or max_norm, which cannot work on a dropped copy of the table. "
                "Only nn.Embedding itself with shared_dims=(1,) takes those options"
            )
    return weights


def weight_dropout[Layer: nn.Module](
    layer: Layer, names: str | Sequence[str] = "weight", p: float = 0.5, *, shared_dims: Sequence[int] = ()
) -> Layer:
    """Makes an existing layer apply dropout to its weights in training, with one mask for each call.

    The layer is changed in place. It keeps its parameters and its state dict, and stays an instance of its class.
    The rates are in the mapping ``layer.weight_dropout`` and can be changed there. `revert` removes the dropout.

    Args:
        layer: Any module whose ``forward`` reads the weights as attributes, such as a linear, convolutional,
            recurrent, embedding or attention layer, or Hugging Face's ``Conv1D``.
        names: The weights to drop, which may be parametrised. A name with dots, such as ``"out_proj.weight"``,
            reaches into a submodule.
        p: The probability of dropping each entry. The others are divided by ``1 - p``.
        shared_dims: Dimensions of the weights along which the mask repeats. For an embedding, ``(1,)`` drops whole
            words.

    Returns:
        ``layer``.

    Example:
        >>> lstm = dx.weight_dropout(nn.LSTM(16, 32), "weight_hh_l0", p=0.5)
        >>> words = dx.weight_dropout(nn.Embedding(1000, 16), p=0.1, shared_dims=(1,))
        >>> lstm(words(torch.randint(1000, (10, 4))))[0].shape
        torch.Size([10, 4, 32])
    """
    check_p(p)
    _check_layer(layer)
    weights = _check_weights(layer, [names] if isinstance(names, str) else list(names), shared_dims)
    if not isinstance(layer, WeightDropped):
        change_class(layer, _dropped_class(unparametrized_class(layer)))
        _start_without_rates(layer)
    for name, dims in weights.items():
        _set_rate(layer, name, p, dims)
    return layer


def remove_weight_dropout(layer: WeightDropped) -> None:
    """Gives a layer whose ``forward`` is not wrapped its own class back."""
    change_class(layer, layer._plain_class)
    del layer._dropped_weights, layer.weight_dropout_rates
