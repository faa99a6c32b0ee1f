"""BatchBALD (Kirsch et al. 2019): picks examples whose labels are informative together."""

import torch
from torch import Tensor

from .._core.checks import check_count, sum_dtype

# Joint probabilities are computed for about this many entries at a time.
_BLOCK = 2**20


def _entropy_of_mixtures(posteriors: Tensor, weights: Tensor, candidates: Tensor) -> Tensor:
    """For each candidate, the entropy of its label given the labels of the picks.

    Each labelling of the picks has a weight, and a row of ``posteriors`` over the samples.
    """
    samples, count, classes = candidates.shape
    mixtures = posteriors @ candidates.reshape(samples, -1)
    terms = mixtures.clamp_min_(torch.finfo(mixtures.dtype).tiny).log().mul_(mixtures)
    return -(weights @ terms).view(count, classes).sum(1)


def _labellings(picked: Tensor, most: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The posteriors and weights of all labellings of the picks, or of ``most`` drawn ones if there are more."""
    samples, count, classes = picked.shape
    logs = picked.clamp_min(torch.finfo(picked.dtype).tiny).log()
    if classes**count <= most:
        joint = logs.new_zeros(1, samples)
        for own in logs.unbind(1):
            joint = (joint[:, None] + own.T).flatten(0, 1)
        return joint.softmax(1), joint.exp().mean(1)
    # Each sample draws its share of the labellings.
    drawer = torch.arange(most, device=picked.device) * samples // most
    labels = torch.multinomial(picked[drawer].flatten(0, 1), 1, generator=generator).view(most, count)
    joint = sum((own[:, label].T for own, label in zip(logs.unbind(1), labels.T, strict=True)), logs.new_zeros(()))
    return joint.softmax(1), joint.new_full((most,), 1 / most)


@torch.no_grad()
def batch_bald(probabilities: Tensor, k: int, *, labellings: int = 1024, seed: int = 0) -> Tensor:
    """Greedily picks the ``k`` examples whose labels together say most about the model.

    The first pick has the highest mutual information. Later ones avoid examples that would say the same again.

    Args:
        probabilities: Shape (samples, examples, classes). Each sample has to use one mask for all examples, as
            ``MCPredictor(model, consistent=True).predict_loader(pool, keep_samples=True).samples`` does.
        k: How many to pick.
        labellings: The joint entropy is exact while the picks have at most this many labellings. After that it is
            estimated from this many drawn ones.
        seed: For those draws. PyTorch's generator is left alone.

    Returns:
        The indices of the picks, in order.

    Example:
        >>> picks = dx.batch_bald(torch.randn(20, 500, 10).softmax(-1), 5)
    """
    if not (isinstance(probabilities, Tensor) and probabilities.is_floating_point()):
        kind = getattr(probabilities, "dtype", type(probabilities).__name__)
        raise TypeError(f"probabilities has to be a floating-point Tensor, but got {kind}")
    if probabilities.dim() != 3 or len(probabilities) < 2 or probabilities.shape[2] < 2:
        raise ValueError(
            "probabilities has to be (samples, examples, classes), with at least two samples and two classes, "
            f"but has shape {tuple(probabilities.shape)}"
        )
    (samples, examples, classes), dtype = probabilities.shape, sum_dtype(probabilities.dtype)
    check_count("k", k, 0)
    check_count("labellings", labellings, 1)
    if k > examples:
        raise ValueError(f"k is {k}, but there are only {examples} examples")

    noise, gains = [], []
    for block in probabilities.split(max(1, _BLOCK // (samples * classes)), 1):
        block = block.to(dtype)
        if not ((block >= 0).all() and ((block.sum(2) - 1).abs() < 0.02).all()):
            raise ValueError("probabilities has to be at least 0 and to sum to 1 over the classes: are these logits?")
        noise.append(torch.special.entr(block).sum(2).mean(0))
        gains.append(torch.special.entr(block.mean(0)).sum(1) - noise[-1])
    expected_entropy, bounds = torch.cat(noise), torch.cat(gains)

    generator, picks = torch.Generator(probabilities.device).manual_seed(seed), list[int]()
    while len(picks) < k:
        if picks:
            posteriors, weights = _labellings(probabilities[:, picks].to(dtype), labellings, generator)
            best, fresh = -torch.inf, torch.full_like(bounds, -torch.inf)
            # A gain only shrinks as picks are added, so most examples are ruled out by their last one.
            order = bounds.argsort(descending=True, stable=True)[: examples - len(picks)]
            for block in order.split(max(1, _BLOCK // (max(len(weights), samples) * classes))):
                if bounds[block[0]] <= best:
                    break
                entropy = _entropy_of_mixtures(posteriors, weights, probabilities[:, block].to(dtype))
                fresh[block] = bounds[block] = entropy - expected_entropy[block]
                best = max(best, fresh[block].max().item())
        picks.append(int((fresh if picks else bounds).argmax()))
        bounds[picks[-1]] = -torch.inf
    return torch.tensor(picks, dtype=torch.int64, device=probabilities.device)
