"""`patch`: PyTorch's own dropout on our kernels."""

from . import history, overrides


class Patch:
    """An active `patch`. It ends with its ``with`` block or with `undo`."""

    def __init__(self, attention: bool = True) -> None:
        if not isinstance(attention, bool):
            raise TypeError(f"attention has to be True or False, but got {attention!r}")
        with overrides.lock:
            overrides.install()
            history.begin(self, attention)

    def undo(self) -> None:
        """Ends this patch. PyTorch's kernels return once every open patch has ended."""
        history.end(self)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch(*, attention: bool = True) -> Patch:
    """Sends all of PyTorch's dropout to our kernels, in every thread, eager and compiled.

    It reaches modules, the ``F.dropout*`` functions, and the dropout inside attention and RNNs on the CPU. The model
    is not changed. Whatever ``checkpoint`` recomputes in backward draws the masks of its first run, even if the patch
    has begun or ended since.

    Args:
        attention: If False, PyTorch computes attention itself, and only the dropout of its weights is ours. Of
            several open patches, the latest decides.

    Returns:
        A handle. Call its ``undo()``, use it in a ``with`` block, or leave the patch on for good.

    Example:
        >>> model = torch.nn.TransformerEncoderLayer(64, 4)
        >>> with dx.patch():
        ...     model(torch.randn(10, 2, 64)).sum().backward()
    """
    return Patch(attention)
