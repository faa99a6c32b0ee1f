"""Arithmetic on logits that stays finite in half precision."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """Return x in float32 or wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def wide_default_dtype() -> torch.dtype:
    """Return PyTorch's default dtype, or float32 if that is wider."""
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def pick(scores: Tensor, target: Tensor) -> Tensor:
    """Return each row's entry for its label. Unlike indexing, this refuses negative labels."""
    return scores.gather(1, target[:, None]).squeeze(1)
