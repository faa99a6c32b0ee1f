"""The base of the modules that drop in eval mode too."""

from typing import Any

from torch import nn

from .._core.torch_private import keep_called, without_keep_called


class StaysOn(nn.Module):
    """In eval mode an encoder layer runs one fused kernel in place of its parts, unless one of them has a hook."""

    _stays_on = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_forward_pre_hook(keep_called)

    def __getstate__(self) -> dict[str, Any]:
        return without_keep_called(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.register_forward_pre_hook(keep_called)
