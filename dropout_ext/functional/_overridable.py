"""What every public function does before its own work."""

import threading
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function_unary

from .._core.checks import is_wrapper
from .._core.entry import RATES, completed, entry_of
from .._core.torch_private import never_compiled


class _Observer(threading.local):
    """While this thread runs a model to find its dropout, our functions hand each call to `call`."""

    call: Callable[[Callable[..., Any], tuple, dict[str, Any]], Any] | None = None


observer = _Observer()


def overridable[Function: Callable[..., Any]](
    function: Function, is_left_to_torch: Callable[[Tensor], bool] = is_wrapper
) -> Function:
    """Gives a public function its entry, and lets tensor subclasses, FX proxies and function modes see its calls.

    The function may return a deferred call. A subclass that sees a call runs it with its own functions switched off,
    so if `is_left_to_torch` accepts an argument, subclasses see the calls that the function makes instead.
    """
    names = function.__code__.co_varnames
    first, rate = names[0], next(name for name in names if name in RATES)
    at, reads_rate_in_python = names.index(rate), function.__annotations__[rate] is float

    def checked(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(first)
        is_overridden = not is_dynamo_compiling() and has_torch_function_unary(x)
        if is_overridden and not any(isinstance(y, Tensor) and is_left_to_torch(y) for y in (*args, *kwargs.values())):
            return handle_torch_function(public, (x,), *args, **kwargs)
        if not isinstance(x, Tensor):
            raise TypeError(f"{function.__name__}: {first} has to be a Tensor, but got {type(x).__name__}")
        if not is_dynamo_compiling() and (observe := observer.call) is not None:
            return observe(finished, args, kwargs)
        return function(*args, **kwargs)

    def finished(*args: Any, **kwargs: Any) -> Any:
        return completed(function(*args, **kwargs))

    def public(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return enter(*args, **kwargs)
        # As with PyTorch's dropout, a rate in a tensor breaks the graph, so that it can change freely.
        if reads_rate_in_python and isinstance(args[at] if len(args) > at else kwargs.get(rate), Tensor):
            return eagerly(*args, **kwargs)
        return checked(*args, **kwargs)

    for wrapper in (checked, finished, public):
        # Dynamo caches by code object, and would otherwise count every function's compilations against one limit.
        wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
        update_wrapper(wrapper, function)
    enter, eagerly = entry_of(checked), never_compiled(finished)
    return cast(Function, public)
