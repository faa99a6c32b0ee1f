"""Calls autograd Functions whose backward draws their noise again with our own functions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import Function

from .._core.torch_private import inside_transform
from .._core.tracing import opaque_to_dynamo, prepare_dynamo


def applier(function: Any) -> Callable[..., Tensor]:
    """``function.apply``, for a Function with a ``setup_context`` that does not need the output."""

    def forward(ctx: Any, *inputs: Any) -> Tensor:
        function.setup_context(ctx, inputs, None)
        return function.forward(*inputs)

    # Only torch.func needs a separate setup_context, which costs more than a whole call on a small tensor.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    cheaper: Any = type(function.__name__, (Function,), methods)

    @opaque_to_dynamo  # Dynamo cannot trace such a backward
    def untraced(*inputs: Any) -> Tensor:
        return (function if inside_transform() else cheaper).apply(*inputs)

    def apply(*inputs: Any) -> Tensor:
        prepare_dynamo()
        return untraced(*inputs)

    return apply
