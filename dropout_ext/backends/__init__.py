"""The four backends behind one interface, and the choice among them."""

from ._choice import (
    NAMES,
    backend_for,
    default_name,
    load,
    masked_matmul_for,
    softmax_moments_for,
    use_backend,
    why_unavailable,
)
from ._interface import Backend, Connections, Fusion, Gradients
from ._reference import apply_values
from ._softmax import SoftmaxSums, add_deviations

__all__ = [
    "NAMES",
    "Backend",
    "Connections",
    "Fusion",
    "Gradients",
    "SoftmaxSums",
    "add_deviations",
    "apply_values",
    "backend_for",
    "default_name",
    "load",
    "masked_matmul_for",
    "softmax_moments_for",
    "use_backend",
    "why_unavailable",
]
