"""DropBlock as a module."""

from collections.abc import Sequence

from torch import Tensor, nn

from .. import functional as DF
from .._core.checks import check_p
from ..functional._drop_block import check_block_size
from ._base import LeafModule


class DropBlock2d(LeafModule, nn.Dropout):
    """In training, zeroes square blocks of feature maps of shape (N, C, H, W) (Ghiasi et al. 2018).

    Neighbouring pixels carry much the same information, so dropping them one by one hides little from a convolution.
    `functional.drop_block2d` says how the blocks are drawn. In eval mode the layer returns its input.

    Args:
        p: The share of elements to drop. It can be changed at any time, for example to raise it as training goes on.
        block_size: The side of a block.
        shared_dims: ``(1,)`` gives all channels of an example the same blocks. By default every map has its own.

    Example:
        >>> layer = dx.DropBlock2d(p=0.1, block_size=5)
        >>> layer(torch.randn(8, 16, 28, 28)).shape
        torch.Size([8, 16, 28, 28])
    """

    def __init__(self, p: float, block_size: int, *, shared_dims: Sequence[int] = ()) -> None:
        check_p(p)
        check_block_size(block_size)
        super().__init__(p)
        self.block_size, self.shared_dims = block_size, tuple(shared_dims)

    def _compute(self, input: Tensor) -> Tensor:
        return DF.drop_block2d(input, self.p, self.block_size, training=self.training, shared_dims=self.shared_dims)

    def extra_repr(self) -> str:
        return f"p={self.p}, block_size={self.block_size}, shared_dims={self.shared_dims}"
