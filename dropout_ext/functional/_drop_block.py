"""DropBlock (Ghiasi et al. 2018), from the dropout kernel and a few passes over one byte for each element."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.autograd import Function
from torch.compiler import is_compiling

from .._core.checks import check_p, sum_dtype
from .._core.layout import checked_dims
from .._core.torch_private import inside_transform
from .._core.tracing import opaque_to_dynamo, prepare_dynamo
from ._extra import uniform_dropout
from ._overridable import overridable
from ._redrawn import check_readable, own_key
from ._standard import dropout

# The number of values that a uniform draw can take.
_STEPS = 2**24


def check_block_size(block_size: int) -> None:
    if isinstance(block_size, bool) or not hasattr(type(block_size), "__index__"):
        raise TypeError(f"block_size has to be an integer, but got {block_size!r}")
    if block_size < 1:
        raise ValueError(f"block_size has to be at least 1, but got {block_size}")


def _spread(kept: Tensor, length: int, stride: int) -> Tensor:
    """Entry i of the result is true if entries i, i + stride, ... of ``kept``, ``length`` in all, are true."""
    covered = 1
    while covered < length:  # each pass can double the span, so a block of 7 takes three
        step = min(covered, length - covered)
        kept = kept[step * stride :] & kept[: -step * stride]
        covered += step
    return kept


def _free_corners(x: Tensor, shape: tuple[int, ...], rate: int, key: Tensor) -> Tensor:
    """False where a block has its top left corner, which happens with probability ``rate / _STEPS``."""
    if is_compiling() or isinstance(rate, torch.SymInt):
        # Dropout's rate is a constant of the graph, so each size of map would be compiled anew. Uniform values come
        # from the same draws, and comparing them gives the same mask.
        return uniform_dropout(x.new_full(shape, _STEPS / 2, dtype=torch.float32), 0.25, key=key) >= rate
    # The mask does not depend on the dtype, and the narrowest moves the fewest bytes.
    return dropout(x.new_ones(shape, dtype=torch.bfloat16), rate / _STEPS, key=key, mode="downscale_in_infer").bool()


def _kept(x: Tensor, key: Tensor, p: float, block_size: int, shared: tuple[int, ...]) -> Tensor:
    """1 for the elements that no block covers and 0 for the others, as bytes, with size 1 on shared dimensions."""
    *maps, height, width = (1 if dim in shared else size for dim, size in enumerate(x.shape))
    # Unlike min, a comparison gives a plain integer when the compiler has made the size symbolic.
    tall, wide = (block_size if block_size <= size else size for size in (height, width))
    rows, columns = height - tall + 1, width - wide + 1
    rate = int(p * _STEPS) * height * width // (tall * wide * rows * columns)
    corners = _free_corners(x, (*maps, rows, columns), rate, key)

    # A block never crosses the edge of its map, so all maps can be treated as one long row. Shifting that row
    # takes one contiguous loop, however small the maps are.
    flat = F.pad(corners, (0, wide - 1, 0, tall - 1), value=True).reshape(-1)
    flat = torch.cat([flat.new_ones((tall - 1) * width + wide - 1), flat])
    return _spread(_spread(flat, wide, 1), tall, width).view(*maps, height, width).to(torch.uint8)


def _drop_blocks(x: Tensor, key: Tensor, p: float, block_size: int, shared: tuple[int, ...]) -> Tensor:
    factors = _kept(x, key, p, block_size, shared).to(sum_dtype(x.dtype))
    factors.mul_(factors.numel() / factors.sum().clamp_min(1))
    if not shared and x.is_contiguous():  # the result can take the place of the factors
        return factors.mul_(x).to(x.dtype)
    return (x * factors).to(x.dtype)


class _DropBlock(Function):
    """Saves only the key. The layer multiplies by a mask, so its gradient is the same layer on ``grad_out``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, key: Tensor, *settings: Any) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(key)
        return _drop_blocks(x, key, *settings)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        check_readable(grad_out)
        return _drop_blocks(grad_out, ctx.saved_tensors[0], *ctx.settings), None, None, None, None


@opaque_to_dynamo  # Dynamo cannot trace that backward
def _apply(*inputs: Any) -> Tensor:
    return _drop_blocks(*inputs) if inside_transform() else _DropBlock.apply(*inputs)


@overridable
def drop_block2d(
    input: Tensor,
    p: float,
    block_size: int,
    *,
    training: bool = True,
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Zeroes square blocks of each feature map, and scales the rest up to make up for them (Ghiasi et al. 2018).

    A block starts at each place where it fits whole, with the probability that would cover a share ``p`` of the map
    if no blocks overlapped. The elements that remain are multiplied by the number of all elements in the batch over
    the number kept. Backward draws the blocks again, so no mask is stored unless it is a small, shared one.

    Args:
        input: Feature maps of shape (N, C, H, W).
        p: The share of elements to drop. Blocks overlap, so the share that is dropped is a little lower.
        block_size: The side of a block. A side that is longer than the map's is cut to fit.
        training: If false, ``input`` itself is returned.
        shared_dims: ``(1,)`` gives all channels of an example the same blocks, as timm does, and ``(0,)`` all
            examples. By default every map has its own, as in torchvision.
        key: Fixes the blocks; see `make_key`.
        generator: Takes the place of PyTorch's default generator.

    Example:
        >>> DF.drop_block2d(torch.randn(8, 16, 28, 28), p=0.1, block_size=5).shape
        torch.Size([8, 16, 28, 28])
    """
    check_p(p)
    check_block_size(block_size)
    if input.dim() != 4:
        raise ValueError(f"drop_block2d takes a tensor of shape (N, C, H, W), but got {tuple(input.shape)}")
    shared = checked_dims(shared_dims, 4)
    if 2 in shared or 3 in shared:
        raise ValueError(f"blocks can be shared only along dimensions 0 and 1, but shared_dims is {tuple(shared_dims)}")
    if not training or p == 0 or input.numel() == 0:
        return input
    p, key = float(p), own_key("drop_block2d", input, key, generator)
    # A shared mask is so small that autograd keeps it for less than a second draw would cost.
    if shared or not (input.requires_grad and torch.is_grad_enabled()):
        return _drop_blocks(input, key, p, block_size, shared)
    prepare_dynamo()
    return _apply(input, key, p, block_size, shared)
