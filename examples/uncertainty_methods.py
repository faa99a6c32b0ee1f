"""Six ways to get uncertainty from one small network, each trained and wrapped as a predictor."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from experiment import train
from image_data import CLASSES, Data
from torch import Tensor, nn
from tqdm import tqdm

import dropout_ext as dx
from dropout_ext import uncertainty as U

P = 0.2
WIDTH, LATENT = 256, 64
SAMPLES = 30

# Maps images to class probabilities and to a score that is higher for familiar ones.
Predictor = Callable[[Tensor], tuple[Tensor, Tensor]]


def backbone(data: Data) -> list[nn.Module]:
    return [nn.Linear(data.train.x.shape[1], WIDTH), nn.ReLU(), dx.Dropout(P), nn.Linear(WIDTH, LATENT)]


def hidden_layer() -> list[nn.Module]:
    """Return what OpenWorldHead has before its last layer, so that all the networks have one shape."""
    return [nn.ReLU(), nn.Linear(LATENT, LATENT), nn.ReLU()]


def with_largest(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    return probabilities, probabilities.amax(1)


def softmax_methods(data: Data, epochs: int, progress: tqdm) -> Iterator[tuple[str, Predictor]]:
    model = nn.Sequential(*backbone(data), *hidden_layer(), nn.Linear(LATENT, CLASSES))
    train(model, F.cross_entropy, data.train, epochs, progress)
    temperature = U.fit_temperature(model(data.validation.x), data.validation.target)
    predictor = dx.MCPredictor(model, samples=SAMPLES)

    def mc_dropout(x: Tensor) -> tuple[Tensor, Tensor]:
        result = predictor(x)
        return result.mean, -result.entropy

    def moment_propagation(x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = dx.propagate_moments(model, x)
        # Softmax has no closed form, so the logits are sampled.
        logits = mean + variance.sqrt() * torch.randn(SAMPLES, *mean.shape)
        probabilities = logits.softmax(-1).mean(0)
        return probabilities, -torch.special.entr(probabilities).sum(1)

    yield "max-softmax", lambda x: with_largest(model(x).softmax(1))
    yield "temperature scaling", lambda x: with_largest((model(x) / temperature).softmax(1))
    yield "MC dropout", mc_dropout
    yield "moment propagation", moment_propagation


def learned_confidence(data: Data, epochs: int, progress: tqdm) -> Iterator[tuple[str, Predictor]]:
    model = nn.Sequential(*backbone(data), *hidden_layer(), U.ConfidenceHead(LATENT, CLASSES))
    criterion = U.ConfidenceLoss()
    train(model, lambda output, target: criterion(*output, target), data.train, epochs, progress)

    def predict(x: Tensor) -> tuple[Tensor, Tensor]:
        logits, confidence_logit = model(x)
        return logits.softmax(1), confidence_logit.sigmoid()

    yield "learned confidence", predict


def open_world_softmax(data: Data, epochs: int, progress: tqdm) -> Iterator[tuple[str, Predictor]]:
    head = U.OpenWorldHead(LATENT, CLASSES, LATENT)
    # Chains start near zero, and do not reach latents that are free to grow.
    model = nn.Sequential(*backbone(data), nn.BatchNorm1d(LATENT, affine=False), head)
    # Chosen for ECE on the validation set.
    criterion = U.OpenWorldLoss(LATENT, weight=1.0, steps=20, step_size=0.3)
    train(model, lambda logits, target: criterion(logits, target, head), data.train, epochs, progress)

    def predict(x: Tensor) -> tuple[Tensor, Tensor]:
        scores = U.open_world_scores(model(x))
        # The logarithm keeps the ranking, and spreads the tiny values of u over the histogram.
        return scores.probabilities, -scores.uncertainty.clamp(min=1e-30).log()

    yield "open-world softmax", predict


TRAINERS = (softmax_methods, learned_confidence, open_world_softmax)
