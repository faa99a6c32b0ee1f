from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy, Tracer

from .._core.torch_private import has_forward_hooks


class LeafModule(nn.Module):
    """A module that ``torch.fx`` keeps whole, like PyTorch's own, so that a graph follows train() and eval().

    Subclasses implement `_compute`.
    """

    def forward(self, input: Tensor) -> Tensor:
        return self._compute(input) if type(input) is Tensor else self._call(input)

    def _compute(self, *inputs: Any) -> Tensor:
        raise NotImplementedError

    def _call(self, x: Any, *rest: Any) -> Any:
        if not isinstance(x, Proxy):
            return self._compute(x, *rest) if rest else self._compute(x)  # unpacking slows the call
        inputs, tracer = (x, *rest), x.tracer
        if not isinstance(tracer, Tracer) or tracer.root is self:
            return self._compute(*inputs)
        if not type(self).forward.__module__.startswith("dropout_ext."):
            return self._compute(*inputs)  # a user's own forward is being traced, as for PyTorch's subclasses
        path = tracer.path_of_module(self)
        if has_forward_hooks(self):
            # The tracer is already recording the hooks, and calling the module would run them again.
            return tracer.create_proxy("get_attr", path, (), {}).forward(*inputs)
        return tracer.create_proxy("call_module", path, inputs, {})
