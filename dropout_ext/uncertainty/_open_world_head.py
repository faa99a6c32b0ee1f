"""The K + 1 head of the open-world softmax (Wang et al., 2021), and how to read its logits."""

from typing import NamedTuple

from torch import Tensor, nn

from ._checks import check_positive
from ._logits import widen


class OpenWorldHead(nn.Module):
    """ReLU, Linear, ReLU, Linear: maps a latent to ``classes + 1`` logits, the last for "none of these".

    The backbone should end *before* its last ReLU. If real latents were never negative, the head could tell
    sampled ones by their signs alone. This head is sampled in closed form, without autograd.
    """

    def __init__(self, in_features: int, classes: int, hidden_features: int = 128) -> None:
        super().__init__()
        check_positive(in_features=in_features, classes=classes, hidden_features=hidden_features)
        self.hidden = nn.Linear(in_features, hidden_features)
        self.classifier = nn.Linear(hidden_features, classes + 1)

    def forward(self, latent: Tensor) -> Tensor:
        return self.classifier(self.hidden(latent.relu()).relu())


class OpenWorldScores(NamedTuple):
    probabilities: Tensor
    """The first K entries of the softmax, not renormalised: they sum to ``1 - uncertainty``."""
    confidence: Tensor
    """The largest of ``probabilities``."""
    uncertainty: Tensor
    """The last entry of the softmax."""


def open_world_scores(logits: Tensor) -> OpenWorldScores:
    """Read logits of shape (..., K + 1)."""
    if logits.dim() == 0 or logits.shape[-1] < 2:
        raise ValueError(f"logits must have shape (..., classes + 1), got {tuple(logits.shape)}")
    softmax = widen(logits).softmax(-1)
    probabilities = softmax[..., :-1]
    return OpenWorldScores(probabilities, probabilities.amax(-1), softmax[..., -1])
