from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function_unary

from .._core.torch_private import never_compiled

Function = TypeVar("Function", bound=Callable[..., Any])

_RATES = ("p", "std", "dropout_p")


def overridable(function: Function) -> Function:
    """Lets tensor subclasses, FX proxies and torch function modes see the call, as PyTorch's functions do."""
    names = function.__code__.co_varnames
    first, rate = names[0], next(name for name in names if name in _RATES)
    at, eagerly = names.index(rate), never_compiled(function)
    reads_rate_in_python = function.__annotations__[rate] is float

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(first)
        if is_dynamo_compiling():
            # As with PyTorch's dropout, a rate in a tensor breaks the graph, so that it can change freely.
            if reads_rate_in_python and isinstance(args[at] if len(args) > at else kwargs.get(rate), Tensor):
                return eagerly(*args, **kwargs)
        elif has_torch_function_unary(x):
            return handle_torch_function(wrapper, (x,), *args, **kwargs)
        if not isinstance(x, Tensor):
            raise TypeError(f"{function.__name__}: {first} has to be a Tensor, but got {type(x).__name__}")
        return function(*args, **kwargs)

    # Dynamo caches by code object, and would otherwise count every function's compilations against one limit.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return cast(Function, update_wrapper(wrapper, function))
