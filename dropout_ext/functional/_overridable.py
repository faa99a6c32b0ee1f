from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function, has_torch_function_unary

Function = TypeVar("Function", bound=Callable[..., Any])


def overridable(function: Function) -> Function:
    """Lets tensor subclasses, FX proxies and torch function modes see the call, as PyTorch's functions do."""
    first = function.__code__.co_varnames[0]

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(first)
        if has_torch_function_unary(x) and not is_compiling():
            return handle_torch_function(wrapper, (x,), *args, **kwargs)
        if not isinstance(x, Tensor):
            raise TypeError(f"{function.__name__}: {first} has to be a Tensor, but got {type(x).__name__}")
        return function(*args, **kwargs)

    # Dynamo caches by code object, and would otherwise count every function's compilations against one limit.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return cast(Function, update_wrapper(wrapper, function))
