"""The six dropout functions of ``torch.nn.functional``, with its signatures and defaults.

Each also takes ``key``, which fixes the mask (see `make_key`), or ``generator``, from which a key is drawn.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Generator, Tensor

from .._core.checks import check_p
from .._core.entry import completed
from .._core.layout import checked_dims, dims_from
from ._noise_call import Stock, add_noise
from ._overridable import overridable

MODES = ("upscale_in_train", "downscale_in_infer")


def check_mode(mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"mode has to be one of {MODES}, but got {mode!r}")


@overridable
def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
    shared_dims: Sequence[int] = (),
    mode: str = "upscale_in_train",
) -> Tensor:
    """Zeroes each element with probability ``p`` and divides the rest by ``1 - p``.

    Args:
        input: A float32, float64, float16 or bfloat16 tensor, in any layout.
        p: The drop probability.
        training: If False, nothing is dropped.
        inplace: Whether to overwrite ``input``.
        key: Fixes the mask; see `make_key`.
        generator: Takes the place of PyTorch's default generator.
        shared_dims: The mask repeats along these dimensions.
        mode: With ``"downscale_in_infer"``, training does not scale, and evaluation multiplies by ``1 - p``.

    Example:
        >>> DF.dropout(torch.ones(1000), 0.5).unique()
        tensor([0., 2.])
    """
    check_p(p)
    inverted = mode == "upscale_in_train"
    if not inverted:
        check_mode(mode)
        if not training and p != 0:
            return input.mul_(1 - p) if inplace else input * (1 - p)
    if not training or p == 0:
        return input
    shared = () if shared_dims == () else checked_dims(shared_dims, input.dim())
    stock = F.dropout if inverted and not shared else None
    return add_noise(input, "bernoulli" if inverted else "unscaled", p, shared, inplace, key, generator, stock)


def _channel_noise(
    input: Tensor,
    kind: str,
    p: float,
    mask_rank: int,
    inplace: bool,
    key: Tensor | None,
    generator: Generator | None,
    stock: Stock,
) -> Tensor:
    """One draw for each entry of the first ``mask_rank`` dimensions."""
    rank = input.dim()
    if rank < mask_rank and p < 1 and input.numel():
        raise RuntimeError(f"channel dropout needs at least {mask_rank} dimensions, but got shape {tuple(input.shape)}")
    return add_noise(input, kind, p, dims_from(mask_rank, rank), inplace, key, generator, stock)


@overridable
def dropout1d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Drops whole channels of sequences, and divides the rest by ``1 - p``.

    Args:
        input: Of shape (N, C, L) or (C, L).
        p: The probability that a channel of an example is dropped.
        training, inplace, key, generator: As for `dropout`.

    Example:
        >>> y = DF.dropout1d(torch.randn(4, 8, 16), 0.2)
    """
    check_p(p)
    rank = input.dim()
    if rank not in (2, 3):
        F.dropout1d(input, p, False)  # for PyTorch's error
    if not training or p == 0:
        return input
    return _channel_noise(input, "bernoulli", p, rank - 1, inplace, key, generator, F.dropout1d)


@overridable
def dropout2d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Drops whole channels of images, and divides the rest by ``1 - p``.

    Args:
        input: Of shape (N, C, H, W). As in PyTorch, three dimensions are read as (N, C, L).
        p: The probability that a channel of an example is dropped.
        training, inplace, key, generator: As for `dropout`.

    Example:
        >>> y = DF.dropout2d(torch.randn(4, 8, 16, 16), 0.2)
    """
    check_p(p)
    if input.dim() != 4:
        F.dropout2d(input, p, False)  # for PyTorch's warnings
    if not training or p == 0:
        return input
    call = _channel_noise(input, "bernoulli", p, 2, inplace, key, generator, F.dropout2d)
    return call if input.dim() == 4 else completed(call)  # so that the next call warns too


@overridable
def dropout3d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Drops whole channels of volumes, and divides the rest by ``1 - p``.

    Args:
        input: Of shape (N, C, D, H, W) or (C, D, H, W).
        p: The probability that a channel of an example is dropped.
        training, inplace, key, generator: As for `dropout`.

    Example:
        >>> y = DF.dropout3d(torch.randn(4, 8, 6, 6, 6), 0.2)
    """
    check_p(p)
    rank = input.dim()
    if rank not in (4, 5):
        F.dropout3d(input, p, False)  # for PyTorch's warning
    if not training or p == 0:
        return input
    call = _channel_noise(input, "bernoulli", p, 2 if rank == 5 else 1, inplace, key, generator, F.dropout3d)
    return call if rank in (4, 5) else completed(call)  # so that the next call warns too


@overridable
def alpha_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Dropout for SELU networks, which keeps a mean of 0 and a variance of 1.

    A dropped element takes SELU's lowest value, and then all elements are scaled and shifted.

    Args:
        input: Of any shape.
        p: The drop probability.
        training: False by default, as in PyTorch.
        inplace, key, generator: As for `dropout`.

    Example:
        >>> y = DF.alpha_dropout(F.selu(torch.randn(8, 16)), 0.1, training=True)
    """
    check_p(p)
    if not training or p == 0:
        return input
    return add_noise(input, "alpha", p, (), inplace, key, generator, F.alpha_dropout)


@overridable
def feature_alpha_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """`alpha_dropout` of whole channels.

    Args:
        input: Of shape (N, C, ...).
        p: The probability that a channel of an example is dropped.
        training: False by default, as in PyTorch.
        inplace, key, generator: As for `dropout`.

    Example:
        >>> y = DF.feature_alpha_dropout(F.selu(torch.randn(4, 8, 16, 16)), 0.1, training=True)
    """
    check_p(p)
    if not training or p == 0:
        return input
    return _channel_noise(input, "alpha", p, 2, inplace, key, generator, F.feature_alpha_dropout)
