"""The K + 1 head of the open-world softmax (Wang et al., 2021), and how to read its logits."""

from typing import NamedTuple

from torch import Tensor, nn

from ._checks import check_positive
from ._logits import widen


class OpenWorldHead(nn.Module):
    """Maps a latent to ``classes + 1`` logits, the last of which stands for "none of these".

    The layers are ReLU, Linear, ReLU and Linear. End the backbone *before* its last ReLU: if real latents were never
    negative, the head could tell sampled ones by their signs alone. Train it with `OpenWorldLoss`, which samples this
    head faster than any other.

    Args:
        in_features: The size of a latent.
        classes: The number of real classes.
        hidden_features: The width of the hidden layer.

    Example:
        >>> OpenWorldHead(32, classes=10)(torch.randn(8, 32)).shape
        torch.Size([8, 11])
    """

    def __init__(self, in_features: int, classes: int, hidden_features: int = 128) -> None:
        super().__init__()
        check_positive(in_features=in_features, classes=classes, hidden_features=hidden_features)
        self.hidden = nn.Linear(in_features, hidden_features)
        self.classifier = nn.Linear(hidden_features, classes + 1)

    def forward(self, latent: Tensor) -> Tensor:
        return self.classifier(self.hidden(latent.relu()).relu())


class OpenWorldScores(NamedTuple):
    """What `open_world_scores` returns."""

    probabilities: Tensor
    """The first K entries of the softmax, not renormalised: they sum to ``1 - uncertainty``."""
    confidence: Tensor
    """The largest of ``probabilities``."""
    uncertainty: Tensor
    """The last entry of the softmax."""


def open_world_scores(logits: Tensor) -> OpenWorldScores:
    """Splits an open-world head's logits into class probabilities, a confidence and an uncertainty.

    Args:
        logits: Shape (..., K + 1), for K classes.

    Example:
        >>> probabilities, confidence, uncertainty = open_world_scores(torch.randn(8, 11))
        >>> probabilities.shape
        torch.Size([8, 10])
    """
    if logits.dim() == 0 or logits.shape[-1] < 2:
        raise ValueError(f"logits must have shape (..., classes + 1), got {tuple(logits.shape)}")
    softmax = widen(logits).softmax(-1)
    probabilities = softmax[..., :-1]
    return OpenWorldScores(probabilities, probabilities.amax(-1), softmax[..., -1])
