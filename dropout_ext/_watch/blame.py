"""Tells the user's code from ours and from PyTorch's, in a stack or a traceback."""

import sys
from collections.abc import Callable, Iterable, Sequence
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any

_OURS = __name__.partition(".")[0]
_LIBRARIES = {_OURS, "torch", "numpy", *sys.stdlib_module_names}


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def user_line(error: BaseException | None = None) -> str:
    """The innermost line of the user's that is running, or that led to the error, as the end of a sentence."""
    frames: Iterable[tuple[FrameType, int]]
    frames = reversed(list(walk_tb(error.__traceback__))) if error else walk_stack(sys._getframe(1))
    lines = (
        f", at {frame.f_code.co_filename}:{line}" for frame, line in frames if _package_of(frame) not in _LIBRARIES
    )
    return next(lines, "")


def for_the_model(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Makes a call that the model asked for. An error from inside it is the model's."""
    return function(*args, **kwargs)


def is_our_error(error: BaseException) -> bool:
    """Whether the code that watches and records raised it, and not the model or a call that it made."""
    for frame, _ in reversed(list(walk_tb(error.__traceback__))):
        if frame.f_code is for_the_model.__code__ or _package_of(frame) not in _LIBRARIES:
            return False
        if frame.f_globals["__name__"].startswith((f"{__package__}.", f"{_OURS}.mc.")):
            return True
    return False
