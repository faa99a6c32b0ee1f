"""Noise that PyTorch has no function for. ``key`` and ``generator`` are as for `dropout`."""

from collections.abc import Sequence

from torch import Generator, Tensor

from .._core.checks import check_count, check_strength, check_supported
from .._core.entry import Entry, Plan, defer
from .._core.keys import Source, checked_source
from .._core.layout import Dims, checked_dims, choose_walk, dims_from, order_of
from .._core.plain import is_plain
from .._ops.noise import NOISE
from .._shards.dtensors import is_dtensor
from ._noise_call import add_noise
from ._overridable import overridable

MC_KINDS = ("bernoulli", "alpha", "gaussian", "uniform", "gaussian_noise")


def _noise(
    input: Tensor,
    kind: str,
    p: float,
    training: bool,
    inplace: bool,
    key: Tensor | None,
    generator: Generator | None,
    shared_dims: Sequence[int],
) -> Tensor:
    check_strength(kind, p)
    if not training or p == 0:
        return input
    shared = () if shared_dims == () else checked_dims(shared_dims, input.dim())
    return add_noise(input, kind, p, shared, inplace, key, generator)


@overridable
def gaussian_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
    shared_dims: Sequence[int] = (),
) -> Tensor:
    """Multiplies by normal noise with the mean (1) and variance (``p / (1 - p)``) of dropout's mask.

    Args:
        p: The rate of the dropout that the noise stands for. It has to be below 1.
        input, training, inplace, key, generator, shared_dims: As for `dropout`.

    Example:
        >>> y = DF.gaussian_dropout(torch.randn(8, 16), 0.2)
    """
    return _noise(input, "gaussian", p, training, inplace, key, generator, shared_dims)


@overridable
def uniform_dropout(
    input: Tensor,
    p: float = 0.25,
    training: bool = True,
    inplace: bool = False,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
    shared_dims: Sequence[int] = (),
) -> Tensor:
    """Multiplies by uniform noise with mean 1 and variance ``p / (1 - p)``. The default is U(0, 2).

    Args:
        p: The rate of the dropout that the noise stands for. It has to be below 1.
        input, training, inplace, key, generator, shared_dims: As for `dropout`.

    Example:
        >>> y = DF.uniform_dropout(torch.randn(8, 16), 0.2)
    """
    return _noise(input, "uniform", p, training, inplace, key, generator, shared_dims)


@overridable
def gaussian_noise(
    input: Tensor,
    std: float = 0.1,
    training: bool = True,
    inplace: bool = False,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
    shared_dims: Sequence[int] = (),
) -> Tensor:
    """Adds normal noise with mean 0.

    Args:
        std: The standard deviation of the noise.
        input, training, inplace, key, generator, shared_dims: As for `dropout`.

    Example:
        >>> y = DF.gaussian_noise(torch.randn(8, 16), 0.05)
    """
    return _noise(input, "gaussian_noise", std, training, inplace, key, generator, shared_dims)


@overridable
def drop_path(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    scale_by_keep: bool = True,
    inplace: bool = False,
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Stochastic depth: zeroes each example, which is an entry of dimension 0, with probability ``p``.

    Args:
        scale_by_keep: Whether to divide the other examples by ``1 - p``, as in timm.

    Example:
        >>> x = torch.randn(8, 16)
        >>> y = x + DF.drop_path(x.tanh(), 0.1)
    """
    kind = "bernoulli" if scale_by_keep else "unscaled"
    return _noise(input, kind, p, training, inplace, key, generator, dims_from(1, input.dim()))


def _plan_copies(x: Tensor, source: Source, p: float, kind: str, samples: int, shared: Dims) -> Plan:
    shape = samples, *x.shape
    walk, _ = choose_walk(shape, order_of(x.expand(shape)), shared, True, isinstance(source, Tensor), False)
    return Plan(lambda x, source, p, *_: NOISE.direct.enter(x.expand(shape), source, kind, p, *walk), None, 1, 1, False)


_COPIES = Entry(_plan_copies, ("x", "source", "p", "kind", "samples", "shared"), 1)


@overridable
def mc_dropout(
    x: Tensor,
    p: float,
    samples: int,
    *,
    kind: str = "bernoulli",
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Independent noisy copies of ``x``, from one launch that reads it once.

    Args:
        x: Of any shape.
        p: The drop probability, or for ``"gaussian_noise"`` the standard deviation.
        samples: How many copies to draw.
        kind: ``"bernoulli"``, ``"alpha"``, ``"gaussian"``, ``"uniform"`` or ``"gaussian_noise"``.
        shared_dims: Each mask repeats along these dimensions of ``x``.
        key: Fixes the masks. Sample ``s`` then equals a single call whose key has ``s`` added to its offset.
        generator: Takes the place of PyTorch's default generator.

    Returns:
        A tensor of shape ``(samples, *x.shape)``.

    Example:
        >>> DF.mc_dropout(torch.randn(8, 16), 0.2, samples=100).shape
        torch.Size([100, 8, 16])
    """
    if kind not in MC_KINDS:
        raise ValueError(f"kind has to be one of {MC_KINDS}, but got {kind!r}")
    check_strength(kind, p)
    check_count("samples", samples, 1)
    if not is_dtensor(x):
        check_supported(x)
    shared = tuple(dim + 1 for dim in checked_dims(shared_dims, x.dim()))
    if p != 0 and x.numel() and is_plain(x, key):
        return defer(_COPIES, x, checked_source(key, generator), float(p), kind, samples, shared)
    copies = x.expand(samples, *x.shape)
    return copies.clone() if p == 0 else add_noise(copies, kind, p, shared, False, key, generator, None, True)
