"""Our operators in PyTorch's ``FlopCounterMode``."""

import sys
from collections.abc import Callable
from typing import Any

from .torch_private import find

_dispatch_modes = find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")


def teach_flop_counters(operator: Any, formula: Callable[..., int]) -> None:
    """Gives the formula to each active counter. To register it for all, we would have to import Triton."""
    if module := sys.modules.get("torch.utils.flop_counter"):
        for mode in _dispatch_modes():
            if isinstance(counter := getattr(mode, "counter", None), module.FlopCounterMode):
                counter.flop_registry.setdefault(operator, formula)
