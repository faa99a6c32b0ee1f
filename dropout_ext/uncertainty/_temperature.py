"""Temperature scaling (Guo et al., 2017), the baseline for calibration."""

import math

from torch import Tensor

from ._logits import pick
from ._predictions import as_logits


def fit_temperature(logits: Tensor, target: Tensor, *, ignore_index: int = -100) -> float:
    """Finds the temperature T that makes ``softmax(logits / T)`` best calibrated (Guo et al. 2017).

    The result is the T between 0.01 and 100 with the lowest negative log likelihood. Fit it on held-out data.

    Args:
        logits: Shape (N, C), or (N, C, ...) for a prediction at each pixel or token. A class may be masked with -inf.
            A binary model may give one logit, with C = 1 or in the shape of ``target``; use ``sigmoid(logits / T)``.
        target: The class indices, of shape (N,) or (N, ...).
        ignore_index: Predictions with this label are left out, as in ``cross_entropy``.

    Example:
        >>> logits, target = torch.tensor([[2.0, 0.0]] * 4), torch.tensor([0, 0, 0, 1])
        >>> round(fit_temperature(logits, target), 2)
        1.82
    """
    logits, target = as_logits(logits, target, ignore_index)
    of_label = pick(logits, target)
    if masked := int(of_label.isneginf().sum()):
        raise ValueError(
            f"the label's own logit is masked with -inf in {masked} predictions, which no temperature fits"
        )
    # A masked class has probability 0 at every temperature. A finite margin keeps its term in the slope 0, not NaN.
    margins = (logits - of_label[:, None]).clamp_min(-1e300)
    # The NLL is convex in 1 / T, so bisecting on the sign of its slope needs no step size and cannot diverge.
    low, high = 0.01, 100.0
    while high / low > 1 + 1e-6:
        middle = math.sqrt(low * high)
        if ((margins / middle).softmax(1) * margins).sum() > 0:
            low = middle
        else:
            high = middle
    return high
