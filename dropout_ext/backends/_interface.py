"""What a backend is given."""

from typing import NamedTuple, Protocol

from torch import Tensor

from .._keys import Key
from .._layout import Geometry
from .._noise import Noise

# The gradients for x, the weight and the bias. Each is None if the factor that it needs was not given.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class Fusion(NamedTuple):
    """Forward is ``other + gain * activation(x + bias)``; backward ``other * gain * activation'(x + bias)``."""

    bias: Tensor | None
    other: Tensor | None
    activation: str | None
    backward: bool


class Connections(NamedTuple):
    """dx::Connections. Backward takes ``x`` only for the parameters' gradients, and ``weight`` only for that of x."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    key: Key
    threshold: int
    gain: float
    rows: int
    in_features: int
    out_features: int

    @property
    def row_blocks(self) -> int:
        """The Philox blocks that mask the weights and the bias of one output for one row."""
        return self.in_features // 8 + 1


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

    def dropconnect(self, call: Connections) -> Tensor:
        """The linear layer with a mask for each row."""

    def dropconnect_backward(self, call: Connections, grad_out: Tensor) -> Gradients: ...


class MaskedMatmul(Protocol):
    """Matmuls with one mask on the weight, for the sizes that `masked_matmul_for` accepts."""

    def masked_matmul(self, call: Connections) -> Tensor: ...

    def masked_matmul_backward(self, call: Connections, grad_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The gradients for x and the weight."""
