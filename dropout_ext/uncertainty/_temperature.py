"""Temperature scaling (Guo et al., 2017), the baseline for calibration."""

import math

from torch import Tensor

from ._checks import as_predictions
from ._logits import pick


def fit_temperature(logits: Tensor, target: Tensor) -> float:
    """Return the T in [0.01, 100] that minimises the NLL of ``softmax(logits / T)`` on held-out data."""
    logits = logits.detach().cpu().double()
    if bad := int((~logits.isfinite()).sum()):
        raise ValueError(f"logits has {bad} NaN or infinite values")
    _, target = as_predictions(logits.softmax(-1), target)
    margins = logits - pick(logits, target)[:, None]
    # The NLL is convex in 1 / T, so bisecting on the sign of its slope needs no step size and cannot diverge.
    low, high = 0.01, 100.0
    while high / low > 1 + 1e-6:
        middle = math.sqrt(low * high)
        if ((margins / middle).softmax(1) * margins).sum() > 0:
            low = middle
        else:
            high = middle
    return high
