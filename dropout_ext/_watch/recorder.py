"""What a pass tells its recorder."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from .generators import Stream
from .memory import Origins
from .operators import Operator

Execute = Callable[[Operator, tuple, dict[str, Any]], Any]


class CannotRecord(Exception):
    """The model cannot finish the pass while it is recorded. The message completes "because ..."."""


class Recorder:
    """This one records nothing. One that does may hand the model stand-ins for the tensors that depend on a mask."""

    refusal: str | None = None  # why the pass cannot be replayed
    has_begun = False  # whether the model holds stand-ins

    def __init__(self, origins: Origins) -> None:
        self._origins = origins

    def take_inputs(self, inputs: dict[int, Tensor]) -> None:
        """Called before the model runs, with the copy of each input by the id of its original."""

    def reads_sampled(self, values: Iterable[Any]) -> bool:
        """Whether there is a stand-in among an operator's arguments."""
        return False

    def values(self, value: Any) -> Any:
        """An argument, or a nest of them, with this pass's value for each stand-in."""
        return value

    def should_decompose(self, operator: Operator) -> bool:
        return False

    def record(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], execute: Execute, stream: Stream | None = None
    ) -> Any:
        """Runs an operator that reads a stand-in, or that draws from a stream."""
        return execute(operator, args, kwargs)

    def refuse(self, reason: str) -> None:
        """Ends the record, since the line of the model that is running cannot be replayed."""

    def restart(self) -> None:
        """Makes all that was computed so far a constant."""

    def set_outputs(self, outputs: list[Tensor]) -> None:
        """Called once the model has returned."""

    def finish(self) -> None:
        """Turns each stand-in into an ordinary tensor. It may be called at any point, and again."""

    def check(self, error: Exception | None) -> None:
        """After `finish`: raises `CannotRecord` if the stand-ins may have caused this error, or a wrong result."""
