"""Where pickles from earlier releases look for classes that have since moved."""

import pkgutil
import sys
from types import ModuleType

# An old module, and for each class that pickles name in it, where that class is now.
_MOVED = {
    "bench._report": {name: f"_report:{name}" for name in ("Report", "Site", "Step")},
    "mc._sampler": {"Sampler": "_watch:Choice"},
    "mc._sites.visits": {"Choice": "_watch:Choice"},
}


def _install() -> None:
    for old, homes in _MOVED.items():
        module = sys.modules[f"{__package__}.{old}"] = ModuleType(f"{__package__}.{old}")
        for name, home in homes.items():
            setattr(module, name, pkgutil.resolve_name(f"{__package__}.{home}"))


_install()
