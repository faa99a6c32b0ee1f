"""The four backends behind one interface, and the choice among them."""

from ._choice import NAMES, backend_for, default_name, load, masked_matmul_for, use_backend, why_unavailable
from ._connections import Connections, Gradients
from ._interface import Backend, Fusion
from ._reference import apply_values

__all__ = [
    "NAMES",
    "Backend",
    "Connections",
    "Fusion",
    "Gradients",
    "apply_values",
    "backend_for",
    "default_name",
    "load",
    "masked_matmul_for",
    "use_backend",
    "why_unavailable",
]
