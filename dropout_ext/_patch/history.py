"""Whether a dropout call is ours. In backward that is not the patch's present state, but what it was in forward.

Any replay of a forward pass, by ``checkpoint`` or by other code, first rewinds the generator. So the generator's
*position* at a call names that call, in whichever thread and however deeply nested it runs again. This file remembers
for each position whose kernel ran there.
"""

import threading
from typing import NamedTuple

import torch

from .._core import torch_private
from .._core.keys import position_of

# Positions are forgotten this many at a time, so at least this many of the latest are known.
REMEMBERED = 2**16
_MOST_PERIODS = 15


class _Period(NamedTuple):
    """A stretch of time in one thread, in which calls are all ours or all PyTorch's."""

    ours: bool
    # Autograd numbers each thread's nodes in turn. This is the first number in the period, or 0 if that is unknown.
    first_node: int


_lock = threading.Lock()
open_patches: set[object] = set()
# The thread that last switched the patch, the period that began there, and the period in every other thread.
_now = 0, (_Period(False, 0),), (_Period(False, 0),)
# A position has several periods if the generator was seeded alike with and without the patch.
_recent: dict[int, tuple[_Period, ...]] = {}
_older: dict[int, tuple[_Period, ...]] = {}
_being_replayed: dict[int, bool] = {}
_forgotten: set[bool] = set()
_last_in_capture: bool | None = None


def _switch(ours: bool) -> None:
    global _now
    # A checkpoint's node is older than a block that opens inside it, so there the nodes' numbers say nothing.
    first_node = 0 if torch_private.may_be_checkpointed() else torch_private.next_node_number()
    _now = threading.get_ident(), (_Period(ours, first_node),), (_Period(ours, 0),)


def begin(patch: object) -> None:
    with _lock:
        if not open_patches:
            _switch(True)
        open_patches.add(patch)


def end(patch: object) -> None:
    with _lock:
        if open_patches == {patch}:
            _switch(False)
        open_patches.discard(patch)


def _note(position: int, period: tuple[_Period, ...]) -> None:
    global _recent, _older
    if known := _recent.get(position) or _older.get(position):
        _being_replayed.pop(position, None)
        same = known[-1].ours == period[0].ours
        period = (*known[:-1], min(known[-1], period[0])) if same else (*known[-_MOST_PERIODS:], *period)
    _recent[position] = period
    if len(_recent) >= REMEMBERED:
        with _lock:
            if len(_recent) >= REMEMBERED:
                _forgotten.update(periods[-1].ours for periods in set(_older.copy().values()))
                _older, _recent = _recent, {}


def note_forward_call(position: int, ours: bool) -> None:
    thread, own, others = _now
    period = own if thread == threading.get_ident() else others
    _note(position, period if period[0].ours == ours else (_Period(ours, 0),))  # another thread may just have switched


def _recall(position: int) -> bool:
    periods = _recent.get(position) or _older.get(position)
    if periods is None:
        if len(_forgotten) > 1:
            raise RuntimeError(
                "dx.patch() cannot tell whether this dropout in backward repeats a patched call or an unpatched one: "
                f"it remembers {REMEMBERED:,} calls, and has forgotten some of each kind. Keep the patch on throughout"
            )
        # Unless it has been forgotten, the call is a new one or repeats one from before the first patch.
        return True in _forgotten
    if len(periods) == 1:
        return periods[0].ours
    # The latest run is meant, unless the running node is older than that. A nested checkpoint makes new nodes and
    # replays the call once more, so the answer holds until this backward pass ends.
    if position not in _being_replayed:
        node = torch_private.running_node_number()
        _being_replayed[position] = next((p for p in reversed(periods) if p.first_node <= node), periods[0]).ours
        torch_private.after_backward(lambda: _being_replayed.pop(position, None))
    return _being_replayed[position]


def _during_capture() -> bool:
    """A generator has no position while a CUDA graph is being captured."""
    global _last_in_capture
    ours = bool(open_patches)
    if not torch_private.inside_backward():
        _last_in_capture = ours
    elif _last_in_capture not in (None, ours):
        raise RuntimeError("dx.patch() began or ended between a forward pass and its backward in a CUDA graph capture")
    return ours


def is_ours(device: torch.device) -> bool:
    """Whether the next dropout on this device is ours. It does not move the generator."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return _during_capture()
    position = position_of(device)
    if torch_private.inside_backward():
        return _recall(position)
    note_forward_call(position, ours := bool(open_patches))
    return ours
