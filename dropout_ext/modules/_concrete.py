"""Concrete dropout as a module that learns its rate, and the penalty that it is trained with."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional as DF
from .._core.checks import sum_dtype
from ..functional._concrete import check_temperature
from ._base import LeafModule

# The weight of the mask's entropy, times the number of examples. A squared error is twice a negative log likelihood.
_ENTROPY_WEIGHTS = {"classification": 1.0, "regression": 2.0}
# Above this logit the rate rounds to 1 in float32, and the layer would divide by 0.
_LARGEST_LOGIT = 15.0


class ConcreteDropout(LeafModule, nn.Dropout):
    """Dropout that learns its own rate (Gal et al. 2017). In eval mode it returns its input.

    The rate is the sigmoid of the parameter ``p_logit``. Add `penalty` to the loss, or the rate will fall to 0.
    Reading ``p`` gives the current rate as a number. Setting ``p = 0`` switches the layer off and freezes the learned
    rate, and setting another value switches it on at that rate.

    Args:
        p: The rate to start from, above 0 and below 1.
        temperature: How smooth the mask is; see `functional.concrete_dropout`.
        shared_dims: Dimensions along which the mask repeats, such as ``(2, 3)`` to drop whole channels of images.
        device, dtype: Where the parameter is created, and in which type.

    Example:
        >>> dropout, linear = dx.ConcreteDropout(), nn.Linear(64, 10)
        >>> x, target = torch.randn(8, 64), torch.randint(10, (8,))
        >>> loss = F.cross_entropy(linear(dropout(x)), target) + dropout.penalty(linear.weight, examples=50_000)
        >>> loss.backward()
    """

    def __init__(
        self,
        p: float = 0.1,
        temperature: float = 0.1,
        *,
        shared_dims: Sequence[int] = (),
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_temperature(temperature)
        nn.Module.__init__(self)  # nn.Dropout's own would set p before the parameter exists
        self.initial_p, self.temperature, self.shared_dims, self.inplace = p, temperature, tuple(shared_dims), False
        self._is_off, self._learns_when_on = False, True
        self.p_logit = nn.Parameter(torch.empty((), device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Goes back to the rate that the layer started from."""
        nn.init.constant_(self.p_logit, _logit(self.initial_p))

    def _bounded_logit(self) -> Tensor:
        return self.p_logit.to(sum_dtype(self.p_logit.dtype)).clamp_max(_LARGEST_LOGIT)

    @property
    def p(self) -> float:
        """The current rate. Reading it waits for the parameter's device."""
        return 0.0 if self._is_off else self._bounded_logit().sigmoid().item()

    @p.setter
    def p(self, p: float) -> None:
        if p == 0:
            if not self._is_off:
                # DistributedDataParallel would wait in vain for the gradient of a parameter that is not used.
                self._is_off, self._learns_when_on = True, self.p_logit.requires_grad
                self.p_logit.requires_grad_(False)
            return
        logit = _logit(p)
        if self._is_off:
            self._is_off = False
            self.p_logit.requires_grad_(self._learns_when_on)
        if self.p_logit.is_meta or p != self.p:  # putting back the rate that was read must not round the parameter
            nn.init.constant_(self.p_logit, logit)

    def _compute(self, input: Tensor) -> Tensor:
        p = 0.0 if self._is_off else self._bounded_logit().sigmoid()
        return DF.concrete_dropout(input, p, self.training, temperature=self.temperature, shared_dims=self.shared_dims)

    def penalty(
        self,
        weight: Tensor,
        examples: int,
        *,
        task: str = "classification",
        length_scale: float = 0.01,
        features: int | None = None,
    ) -> Tensor:
        """The term to add to a loss that is a mean over examples. It pulls the rate up, less so the more data there is.

        With ``q = 1 - p``, it is ``(length_scale^2 |weight|^2 / q + c features (p ln p + q ln q)) / examples``.

        Args:
            weight: The weight of the layer that takes this layer's output.
            examples: The size of the whole training set, not of a batch.
            task: ``"classification"`` for cross-entropy (c = 1), or ``"regression"`` for a squared error (c = 2).
            length_scale: The length scale of the prior on the weights. A larger one decays them more.
            features: The number of inputs that can be dropped. The default is ``weight.shape[1]``, which is right for
                ``nn.Linear`` and for convolutions that are neither transposed nor grouped.

        Returns:
            A scalar in float32 or wider.
        """
        if not isinstance(weight, Tensor):
            raise TypeError(f"weight has to be a Tensor, such as linear.weight, but got {type(weight).__name__}")
        if task not in _ENTROPY_WEIGHTS:
            raise ValueError(f"task has to be one of {tuple(_ENTROPY_WEIGHTS)}, but got {task!r}")
        if features is None and weight.dim() < 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}, so pass the number of its inputs as features")
        features = weight.shape[1] if features is None else features
        for name, value in (("examples", examples), ("features", features), ("length_scale", length_scale)):
            if not 0 < value < math.inf:
                raise ValueError(f"{name} has to be positive and finite, but got {value}")

        decay = length_scale**2 * weight.to(sum_dtype(weight.dtype)).square().sum()
        if self._is_off:
            return decay / examples
        logit = self._bounded_logit()
        p, q = logit.sigmoid(), (-logit).sigmoid()
        entropy = -(p * F.logsigmoid(logit) + q * F.logsigmoid(-logit))
        return (decay / q - _ENTROPY_WEIGHTS[task] * features * entropy) / examples

    def extra_repr(self) -> str:
        rate = "..." if self.p_logit.is_meta or torch.compiler.is_compiling() else f"{self.p:.4g}"
        return f"p={rate}, temperature={self.temperature}, shared_dims={self.shared_dims}"


def _logit(p: float) -> float:
    if not 0 < p < 1:
        raise ValueError(f"a learned rate has to be above 0 and below 1, but got p={p}")
    return math.log(p / (1 - p))
