"""What a backend is given."""

from typing import NamedTuple, Protocol

from torch import Tensor

from .._keys import Key
from .._layout import Geometry
from .._noise import Noise


class Fusion(NamedTuple):
    """Forward is ``other + gain * activation(x + bias)``; backward ``other * gain * activation'(x + bias)``."""

    bias: Tensor | None
    other: Tensor | None
    activation: str | None
    backward: bool


class Backend(Protocol):
    """Tensors arrive validated, on one device, not empty, and dense in one common order of dimensions."""

    def noise(
        self,
        x: Tensor,
        out: Tensor,
        x_stride: int,
        key: Key,
        noise: Noise,
        geometry: Geometry,
        fusion: Fusion | None,
    ) -> None:
        """Writes ``out``, which may be ``x``. Samples of ``x`` are ``x_stride`` elements apart."""
