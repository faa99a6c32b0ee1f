"""The random stream in plain PyTorch: the specification that every kernel follows (see docs/stream.md).

Unsigned words are held in int64, whose arithmetic wraps.
"""

import math

import torch
from torch import Tensor

from .noise_kinds import GAUSSIAN, UNIFORM

_LOW = 0xFFFFFFFF


def philox[Word: (int, Tensor)](seed: Word, offset: Word, block: Word) -> tuple[Word, Word, Word, Word]:
    """The four 32-bit words of a block: Philox4x32-10, on Python integers or on tensors that broadcast."""
    k0, k1 = seed & _LOW, (seed >> 32) & _LOW
    c0, c1, c2, c3 = offset & _LOW, (offset >> 32) & _LOW, block & _LOW, (block >> 32) & _LOW
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = ((second >> 32) ^ c1 ^ k0) & _LOW, ((first >> 32) ^ c3 ^ k1) & _LOW
        c1, c3 = second & _LOW, first & _LOW
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


def folded[Word: (int, Tensor)](seed: Word, offset: Word, n: Word) -> tuple[Word, Word]:
    """The key that block 2^63 + n spells."""
    w0, w1, w2, w3 = philox(seed, offset, n | -(2**63))
    return w0 | (w1 << 32), w2 | (w3 << 32)


def sample_keys(key: Tensor, samples: int) -> Tensor:
    """Keys of shape (..., samples, 2) from (..., 2): sample s has the offset plus s."""
    steps = torch.arange(samples, device=key.device)
    return key.unsqueeze(-2) + torch.stack([torch.zeros_like(steps), steps], -1)


def _words(keys: Tensor, per_block: int, first: int, count: int) -> Tensor:
    """Shape (..., blocks * 4): the words of the blocks that hold elements [first, first + count)."""
    blocks = torch.arange(first // per_block, -(-(first + count) // per_block), device=keys.device)
    return torch.stack(philox(keys[..., :1], keys[..., 1:], blocks), -1).flatten(-2)


def _draws(words: Tensor) -> Tensor:
    swapped = ((words << 16) | (words >> 16)) & _LOW
    return torch.stack([words, swapped], -1).flatten(-2)


def draws(keys: Tensor, count: int, first: int = 0) -> Tensor:
    """The 32-bit draws of elements [first, first + count), for keys of shape (..., 2)."""
    return _draws(_words(keys, 8, first, count)).narrow(-1, first % 8, count)


def _values(words: Tensor, distribution: int, threshold: int) -> Tensor:
    """The noise values of whole blocks."""
    if distribution == GAUSSIAN:
        top = words >> 8
        radius = (-2 * ((top[..., 0::2] + 1).float() / 2**24).log()).sqrt()
        angle = top[..., 1::2].float() * (2 * math.pi / 2**24)
        return torch.stack([radius * angle.cos(), radius * angle.sin()], -1).flatten(-2)
    u = _draws(words)
    return (u >> 8).float() / 2**24 if distribution == UNIFORM else (u >= threshold).float()


def noise_values(keys: Tensor, distribution: int, threshold: int, count: int, first: int = 0) -> Tensor:
    """The float32 noise values ``z`` of elements [first, first + count), for keys of shape (..., 2)."""
    per_block = 4 if distribution == GAUSSIAN else 8
    return _values(_words(keys, per_block, first, count), distribution, threshold).narrow(-1, first % per_block, count)


def noise_values_at(keys: Tensor, distribution: int, threshold: int, indices: Tensor) -> Tensor:
    """The same for the elements at these one-dimensional indices, at the price of a block for each."""
    per_block = 4 if distribution == GAUSSIAN else 8
    words = torch.stack(philox(keys[..., :1], keys[..., 1:], indices // per_block), -1).flatten(-2)
    places = torch.arange(len(indices), device=indices.device) * per_block + indices % per_block
    return _values(words, distribution, threshold)[..., places]
