"""Our operators in PyTorch's ``FlopCounterMode``."""

import sys
from collections.abc import Callable
from typing import Any

from .torch_private import dispatch_modes


def teach_flop_counters(operator: Any, formula: Callable[..., int]) -> None:
    """Gives the formula to each active counter. To register it for all, we would have to import Triton."""
    if module := sys.modules.get("torch.utils.flop_counter"):
        for mode in dispatch_modes():
            if isinstance(counter := getattr(mode, "counter", None), module.FlopCounterMode):
                counter.flop_registry.setdefault(operator, formula)
