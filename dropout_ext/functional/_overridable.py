"""What every public function does before its own work."""

import threading
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function_unary

from .._core.torch_private import never_compiled
from .._ops.quick_noise import SharedDims, quick_noise

RATES = ("p", "std", "dropout_p")


class _Observer(threading.local):
    """While this thread runs a model to find its dropout, our functions hand each call to `call`."""

    call: Callable[[Callable[..., Any], tuple, dict[str, Any]], Any] | None = None


observer = _Observer()


def _checked(function: Callable[..., Any], public: Callable[[], Any]) -> Callable[..., Any]:
    names = function.__code__.co_varnames
    first, rate = names[0], next(name for name in names if name in RATES)
    at, eagerly = names.index(rate), never_compiled(function)
    reads_rate_in_python = function.__annotations__[rate] is float

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(first)
        if is_dynamo_compiling():
            # As with PyTorch's dropout, a rate in a tensor breaks the graph, so that it can change freely.
            if reads_rate_in_python and isinstance(args[at] if len(args) > at else kwargs.get(rate), Tensor):
                return eagerly(*args, **kwargs)
        elif has_torch_function_unary(x):
            return handle_torch_function(public(), (x,), *args, **kwargs)
        if not isinstance(x, Tensor):
            raise TypeError(f"{function.__name__}: {first} has to be a Tensor, but got {type(x).__name__}")
        if not is_dynamo_compiling() and (observe := observer.call) is not None:
            return observe(function, args, kwargs)
        return function(*args, **kwargs)

    return _named_like(function, wrapper)


def _named_like(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    # Dynamo caches by code object, and would otherwise count every function's compilations against one limit.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return update_wrapper(wrapper, function)


def overridable[Function: Callable[..., Any]](function: Function) -> Function:
    """Lets tensor subclasses, FX proxies and torch function modes see the call, as PyTorch's functions do."""
    public: Any = _checked(function, lambda: public)
    return cast(Function, public)


def overridable_noise[Function: Callable[..., Any]](
    kind: str, shared_dims: SharedDims
) -> Callable[[Function], Function]:
    """`overridable` for a function of ``(input, p, training, inplace)``, which tries `quick_noise` first."""

    def decorate(function: Function) -> Function:
        general = _checked(function, lambda: public)
        default_p, default_training, *takes_inplace = cast(tuple, function.__defaults__)
        in_place = (True,) if takes_inplace else None
        plain_rests = (tuple(takes_inplace), (), in_place)

        def public(input: Any, p: Any = default_p, training: Any = default_training, *rest: Any, **options: Any) -> Any:
            if training is True and rest in plain_rests and not options:
                out = quick_noise(input, kind, p, shared_dims, rest == in_place)
                if out is not None:
                    return out
            return general(input, p, training, *rest, **options)

        return cast(Function, _named_like(function, public))

    return decorate
