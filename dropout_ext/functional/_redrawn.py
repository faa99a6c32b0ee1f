"""Calls autograd Functions whose backward draws their noise again with our own functions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_compiling

from .._plain import is_transformed

# Dynamo cannot trace such a backward, so it is told to put these calls in its graph without looking inside.
KEPT_WHOLE: list[Callable[..., Tensor]] = []


def applier(function: Any) -> Callable[..., Tensor]:
    """``function.apply``, for a Function with a ``setup_context`` that does not need the output."""

    def forward(ctx: Any, *inputs: Any) -> Tensor:
        function.setup_context(ctx, inputs, None)
        return function.forward(*inputs)

    # Only torch.func needs a separate setup_context, which costs more than a whole call on a small tensor.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    cheaper: Any = type(function.__name__, (Function,), methods)

    def kept_whole(*inputs: Any) -> Tensor:
        return (function if is_transformed() else cheaper).apply(*inputs)

    def apply(*inputs: Any) -> Tensor:
        if is_compiling():
            from . import _redrawn_in_graph  # noqa: F401 (Dynamo runs the import as it traces)
        return kept_whole(*inputs)

    KEPT_WHOLE.append(kept_whole)
    return apply
