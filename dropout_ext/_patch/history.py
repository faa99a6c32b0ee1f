"""Whether a dropout call is ours. For a replay that is not the patch's present state, but what it was in the first run.

Any replay of a forward pass, by ``checkpoint`` or by other code, first rewinds the generator. So the generator's
*position* at a call names that call, in whichever thread and however deeply nested it runs again. This file remembers
for each position whose kernel ran there.

An *ordinary* call has gradients and is in no checkpoint, so nothing should replay it. It is noted more cheaply.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import is_grad_enabled

from .._core import torch_private
from .._core.keys import position_of
from .._core.torch_private import inside_backward, may_be_checkpointed

# Positions are forgotten this many at a time, so at least this many of the latest are known.
REMEMBERED = 2**16
_MOST_PERIODS = 15
_CPU = torch.device("cpu")


class _Period(NamedTuple):
    """A stretch of time in one thread, in which calls are all ours or all PyTorch's."""

    ours: bool
    # Autograd numbers each thread's nodes in turn. This is the first number in the period, or 0 if that is unknown.
    first_node: int


_lock = threading.Lock()
open_patches: dict[object, bool] = {}  # and whether each takes attention
# The thread that last switched the patch, the period that began there, and the period in every other thread.
_now = 0, (_Period(False, 0),), (_Period(False, 0),)
# A position has several periods if the generator was seeded alike with and without the patch.
_recent: dict[int, tuple[_Period, ...]] = {}
_older: dict[int, tuple[_Period, ...]] = {}
# The calls that ran without gradients, which forward code may replay with them: PyTorch's, and ours.
without_gradients: tuple[set[int], set[int]] = set(), set()
ordinary_calls: deque[int] = deque(maxlen=REMEMBERED)  # only ours
_attention_left: OrderedDict[int, None] = OrderedDict()  # the calls in which a patch left attention to PyTorch
_being_replayed: dict[int, bool] = {}
_forgotten: set[bool] = set()
_last_in_capture: bool | None = None
_has_replayable_calls = False  # of ours


def _switch(ours: bool) -> None:
    global _now
    # A checkpoint's node is older than a block that opens inside it, so there the nodes' numbers say nothing.
    first_node = 0 if may_be_checkpointed() else torch_private.next_node_number()
    _now = get_ident(), (_Period(ours, first_node),), (_Period(ours, 0),)


def begin(patch: object, attention: bool) -> None:
    with _lock:
        if not open_patches:
            _switch(True)
        open_patches[patch] = attention


def end(patch: object) -> None:
    with _lock:
        if open_patches.keys() == {patch}:
            _switch(False)
        open_patches.pop(patch, None)


def _forget_oldest() -> None:
    global _recent, _older
    with _lock:
        if len(_recent) >= REMEMBERED:
            _forgotten.update(periods[-1].ours for periods in set(_older.copy().values()))
            _older, _recent = _recent, {}
            for positions in without_gradients:
                positions.intersection_update(_older.copy())


def is_ordinary_call(ours: bool) -> bool:
    """Whether a call that the patch's state gives to this side is ordinary, and is no replay either."""
    return is_grad_enabled() and not (without_gradients[not ours] or may_be_checkpointed() or inside_backward())


def may_be_replayed() -> bool:
    """Whether any call of ours ever ran in a checkpoint, in a graph capture or without gradients."""
    return _has_replayable_calls


def forget_all() -> None:
    """For when calls can no longer be noted, after which what is known would go out of date."""
    for known in _all_known():
        known.clear()


def _all_known() -> tuple[Any, ...]:
    return _recent, _older, *without_gradients, _forgotten, ordinary_calls, _attention_left


@contextmanager
def put_back() -> Iterator[None]:
    """Forgets the calls in the block, whose generators are going to be rewound."""
    global _has_replayable_calls
    had_replayable_calls, before = _has_replayable_calls, [known.copy() for known in _all_known()]
    forget_all()
    try:
        yield
    finally:
        forget_all()
        _has_replayable_calls = had_replayable_calls
        for known, values in zip(_all_known(), before, strict=True):
            (known.extend if known is ordinary_calls else known.update)(values)


def _note_forward_call(position: int, ours: bool) -> None:
    global _has_replayable_calls
    _has_replayable_calls |= ours and (not is_grad_enabled() or may_be_checkpointed())
    thread, own, others = _now
    period: tuple[_Period, ...] = own if thread == get_ident() else others
    if period[0].ours != ours:  # it is a replay, or another thread has just switched the patch
        period = (_Period(ours, 0),)
    if known := _recent.get(position) or _older.get(position):
        _being_replayed.pop(position, None)
        without_gradients[not ours].discard(position)
        same = known[-1].ours == ours
        period = (*known[:-1], min(known[-1], period[0])) if same else (*known[-_MOST_PERIODS:], *period)
    _recent[position] = period
    if not is_grad_enabled():
        without_gradients[ours].add(position)
    if len(_recent) >= REMEMBERED:
        _forget_oldest()


def _recall(position: int) -> bool:
    """For a call in backward."""
    periods = _recent.get(position) or _older.get(position)
    if periods is None:
        if position in ordinary_calls.copy():
            return True
        if len(_forgotten) > 1:
            raise RuntimeError(
                "dx.patch() cannot tell whether this dropout in backward repeats a patched call or an unpatched one: "
                f"it remembers {REMEMBERED:,} calls, and has forgotten some of each kind. Keep the patch on throughout"
            )
        # Unless it has been forgotten, the call is a new one or repeats one from before the first patch.
        return True in _forgotten
    for positions in without_gradients:  # it has had its replay, so a forward call here starts a new run
        positions.discard(position)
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
    global _last_in_capture, _has_replayable_calls
    ours = bool(open_patches)
    _has_replayable_calls |= ours
    if not inside_backward():
        _last_in_capture = ours
    elif _last_in_capture not in (None, ours):
        raise RuntimeError("dx.patch() began or ended between a forward pass and its backward in a CUDA graph capture")
    return ours


def _may_have_gradients() -> bool:
    """An autograd Function, such as a reentrant checkpoint, hides whether its caller has them."""
    return is_grad_enabled() or not (torch_private.is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def is_ours(device: torch.device) -> bool:
    """Whether the next dropout on this device is ours. It does not move the generator."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return _during_capture()
    position = position_of(device)
    if inside_backward():
        return _recall(position)
    ours = bool(open_patches)
    if position in without_gradients[not ours] and _may_have_gradients():
        ours = not ours
    _note_forward_call(position, ours)
    return ours


def takes_attention(allowed: bool = True) -> bool:
    """Whether a call of attention that `is_ours` gets our fused kernel, which draws the mask that our dropout would."""
    if inside_backward():
        return position_of(_CPU) not in _attention_left
    wanted = allowed and [True, *open_patches.copy().values()][-1]
    if not wanted:
        with _lock:
            _attention_left[position := position_of(_CPU)] = None
            _attention_left.move_to_end(position)
            if len(_attention_left) > REMEMBERED:
                _attention_left.popitem(last=False)
    elif _attention_left:
        _attention_left.pop(position_of(_CPU), None)
    return wanted
