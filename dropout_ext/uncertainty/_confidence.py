"""Learned confidence (DeVries and Taylor, 2018): the head, its loss and input pre-processing."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.torch_private import WideBuffers
from ._checks import check_batch, check_non_negative, check_positive, check_probability
from ._logits import pick, wide_default_dtype, widen

# A budget that cannot be met would otherwise take the penalty to 0 or inf, and it would never return.
_PENALTY_RANGE = (1e-12, 1e12)


class ConfidenceHead(nn.Module):
    """Takes the place of a classifier's last linear layer, and predicts a confidence beside the class logits.

    A call returns ``(logits, confidence_logit)``, of shapes (batch, classes) and (batch,). The confidence is
    ``confidence_logit.sigmoid()``. Train the head with `ConfidenceLoss`.

    Args:
        in_features: The size of the features that the head takes.
        classes: The number of classes.

    Example:
        >>> logits, confidence_logit = ConfidenceHead(64, classes=10)(torch.randn(8, 64))
    """

    def __init__(self, in_features: int, classes: int) -> None:
        super().__init__()
        check_positive(in_features=in_features, classes=classes)
        self.classifier = nn.Linear(in_features, classes)
        self.confidence = nn.Linear(in_features, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.classifier(features), self.confidence(features).squeeze(-1)


class ConfidenceLoss(WideBuffers):
    """Cross-entropy in which the model may buy hints by lowering its confidence c (DeVries & Taylor 2018).

    Call it with ``(logits, confidence_logit, target)``. A hinted example is scored on
    ``c * softmax(logits) + (1 - c) * onehot(target)``, and every example pays ``penalty * -log(c)``. In eval mode the
    hints are averaged instead of drawn, and the penalty does not move.

    Args:
        budget: The mean of ``-log(c)`` to aim for. Each call in training mode moves the penalty by 1% towards it.
        penalty: The penalty to start from. It is kept in the buffer ``penalty``, in float32 or wider.
        hint_probability: The share of examples that get a hint.
        process_group: Under ``torch.distributed``, the ranks that share one penalty; by default all of them. Each of
            them has to make every training call.

    Example:
        >>> head, criterion = ConfidenceHead(64, classes=10), ConfidenceLoss(budget=0.3)
        >>> criterion(*head(torch.randn(8, 64)), torch.randint(10, (8,))).backward()
    """

    penalty: Tensor

    def __init__(
        self,
        budget: float = 0.3,
        penalty: float = 0.1,
        hint_probability: float = 0.5,
        *,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        check_positive(budget=budget, penalty=penalty)
        check_probability(hint_probability=hint_probability)
        self.budget = budget
        self.hint_probability = hint_probability
        self.process_group = process_group
        self.register_buffer("penalty", torch.tensor(float(penalty), dtype=wide_default_dtype()))

    def forward(self, logits: Tensor, confidence_logit: Tensor, target: Tensor) -> Tensor:
        check_batch("logits", logits, target)
        if confidence_logit.shape not in (target.shape, (*target.shape, 1)):
            raise ValueError(
                f"confidence_logit has shape {tuple(confidence_logit.shape)} but logits has "
                f"{tuple(logits.shape)}; expected one value an example"
            )
        if self.penalty.itemsize < 4:  # a loader or a mixed-precision wrapper has put its own tensor there
            self.penalty = widen(self.penalty).clamp(*_PENALTY_RANGE)
        z = widen(confidence_logit).flatten()
        log_confidence = F.logsigmoid(z)
        unaided = pick(widen(logits).log_softmax(1), target)
        hinted = torch.logaddexp(log_confidence + unaided, F.logsigmoid(-z))
        if self.training:
            likelihood = torch.where(torch.rand_like(z) < self.hint_probability, hinted, unaided)
        else:
            likelihood = torch.lerp(unaided, hinted, self.hint_probability)
        # Backward needs the penalty as it is before this call moves it.
        loss = -likelihood.mean() - self.penalty.clone() * log_confidence.mean()
        if self.training:
            self._move_penalty(-log_confidence.detach())
        return loss

    def _move_penalty(self, cost: Tensor) -> None:
        # A sum, unlike a mean, weighs ranks with batches of different sizes correctly.
        overspend = (cost - self.budget).sum()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(overspend, group=self.process_group)
        self.penalty.div_(torch.where(overspend < 0, 1.01, 0.99)).clamp_(*_PENALTY_RANGE)

    def extra_repr(self) -> str:
        return f"budget={self.budget}, hint_probability={self.hint_probability}"


def preprocess_input(model: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor, epsilon: float = 0.001) -> Tensor:
    """Moves each element of ``x`` by ``epsilon`` in the direction that raises the model's confidence.

    Familiar inputs tend to gain more confidence than outliers, so score the result in place of ``x``. The call costs a
    forward and a backward pass, leaves the model's gradients alone, and works under ``no_grad`` and ``inference_mode``.

    Args:
        model: Returns ``(logits, confidence_logit)``, and should be in eval mode.
        x: A batch of inputs. In half precision, a step as small as the default is lost to rounding on large values.
        epsilon: The size of the step.

    Example:
        >>> model = ConfidenceHead(64, classes=10).eval()
        >>> confidence = model(preprocess_input(model, torch.randn(8, 64)))[1].sigmoid()
    """
    check_non_negative(epsilon=epsilon)
    if not x.is_floating_point():
        raise TypeError(f"x must be floating point to have a gradient, got {x.dtype}")
    with torch.inference_mode(False), torch.enable_grad():
        leaf = x.detach().clone().requires_grad_()
        output = model(leaf)
        if isinstance(output, Tensor):
            raise TypeError(
                f"model must return (logits, confidence_logit), got one tensor of shape {tuple(output.shape)}"
            )
        # The logit's gradient has the signs of log(c)'s, and does not vanish where c rounds to 1.
        (gradient,) = torch.autograd.grad(output[1].sum(), leaf)
    return x.detach() + epsilon * gradient.sign()
