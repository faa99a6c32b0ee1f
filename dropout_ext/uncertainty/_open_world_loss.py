"""The loss of the open-world softmax (Wang et al., 2021), with its replay buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._core.torch_private import WideBuffers
from ._checks import check_batch, check_non_negative, check_positive, check_probability
from ._logits import pick, wide_default_dtype, widen
from ._sgld import evaluating, head_logits, sample_latents


class OpenWorldLoss(WideBuffers):
    """The loss of the open-world softmax, which teaches the last logit to mean "none of these" (Wang et al. 2021).

    Call it with ``(logits, target, head)``, where ``head`` is the part of the model that maps a latent to ``logits``.
    The loss is the cross-entropy over K + 1 logits, plus ``weight * -log(u)`` on latents that `sample_latents` finds,
    where u is the last probability. In eval mode it is the cross-entropy alone.

    Args:
        latent_shape: The shape of one input of the head.
        weight: The weight of the term on sampled latents.
        samples: The number of chains that each training call advances.
        steps, step_size, noise: As for `sample_latents`.
        buffer_size: The number of chains that are kept between calls, in the buffer ``replay``, in float32 or wider.
        restart_probability: The probability that a chain starts again from near zero.

    Example:
        >>> head, criterion = OpenWorldHead(32, classes=10), OpenWorldLoss(latent_shape=32, steps=20)
        >>> criterion(head(torch.randn(8, 32)), torch.randint(10, (8,)), head).backward()
    """

    replay: Tensor

    def __init__(
        self,
        latent_shape: int | Sequence[int],
        weight: float = 0.1,
        *,
        samples: int = 64,
        steps: int = 100,
        step_size: float = 2.0,
        noise: float = 0.001,
        buffer_size: int = 10_000,
        restart_probability: float = 0.05,
    ) -> None:
        super().__init__()
        shape = (latent_shape,) if isinstance(latent_shape, int) else tuple(latent_shape)
        if min(shape, default=0) < 1:
            raise ValueError(f"latent_shape must hold positive sizes, got {latent_shape}")
        check_positive(samples=samples)
        check_non_negative(weight=weight, steps=steps, step_size=step_size, noise=noise)
        check_probability(restart_probability=restart_probability)
        if buffer_size < samples:
            raise ValueError(f"buffer_size is {buffer_size}, too small to draw samples={samples} chains from")
        self.weight = weight
        self.samples = samples
        self.steps = steps
        self.step_size = step_size
        self.noise = noise
        self.restart_probability = restart_probability
        self.register_buffer("replay", _restart(torch.empty(buffer_size, *shape, dtype=wide_default_dtype())))

    def forward(self, logits: Tensor, target: Tensor, head: nn.Module) -> Tensor:
        check_batch("logits", logits, target)
        # Slicing off the last class makes it an error as a label, which catches a head of only K logits.
        loss = -pick(widen(logits).log_softmax(1)[:, :-1], target).mean()
        if not self.training:
            return loss
        if self.replay.itemsize < 4:  # a loader or a mixed-precision wrapper has put its own tensor there
            self.replay = widen(self.replay)
        self._check_head(head, logits)
        rows = torch.randperm(len(self.replay), device=self.replay.device)[: self.samples]
        start = self.replay[rows]
        restarted = torch.rand(self.samples, device=start.device) < self.restart_probability
        start = _where_rows(restarted, _restart(torch.empty_like(start)), start)
        latents = sample_latents(head, start, self.steps, self.step_size, self.noise)
        # One bad step must not poison the buffer for the rest of the run.
        finite = latents.isfinite().flatten(1).all(1)
        self.replay[rows] = _where_rows(finite, latents.to(start.dtype), start)
        # In training mode the samples would enter the head's batch statistics.
        with evaluating(head):
            return loss - self.weight * head_logits(head, latents).log_softmax(1)[:, -1].mean()

    def _check_head(self, head: nn.Module, logits: Tensor) -> None:
        if self.replay.device != logits.device:
            raise ValueError(
                f"the replay buffer is on {self.replay.device} but logits is on {logits.device}; "
                "move the loss with .to(device)"
            )
        with evaluating(head):
            try:
                shape = head_logits(head, self.replay[:1].clone()).shape
            except RuntimeError as error:
                raise ValueError(
                    f"head fails on a latent of latent_shape {tuple(self.replay.shape[1:])}: {error}"
                ) from error
        if shape[1:] != logits.shape[1:]:
            raise ValueError(f"head gives shape {tuple(shape[1:])} a latent but logits has {tuple(logits.shape)}")

    def extra_repr(self) -> str:
        return (
            f"latent_shape={tuple(self.replay.shape[1:])}, weight={self.weight}, "
            f"samples={self.samples}, steps={self.steps}"
        )


def _restart(latents: Tensor) -> Tensor:
    return latents.uniform_(-0.1, 0.1)


def _where_rows(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition.view(-1, *[1] * (chosen.dim() - 1)), chosen, other)
