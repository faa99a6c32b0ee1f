"""Where pickles from earlier releases look for classes that have since moved."""

import importlib
import sys
from types import ModuleType

# An old module, and for each class that pickles name in it, the module that has it now.
_MOVED = {
    "bench._report": dict.fromkeys(("Report", "Site", "Step"), "_report"),
}


def _install() -> None:
    for old, homes in _MOVED.items():
        module = sys.modules[f"{__package__}.{old}"] = ModuleType(f"{__package__}.{old}")
        for name, home in homes.items():
            setattr(module, name, getattr(importlib.import_module(f".{home}", __package__), name))


_install()
