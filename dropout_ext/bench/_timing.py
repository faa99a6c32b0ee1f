"""Times contenders side by side, and says how far the ratios of their times can be trusted."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from .._core.torch_private import spin_gpu

Call = Callable[[], object]

_ROUNDS, _MOST_ROUNDS = 7, 99
# The chance that a ratio's range misses the true ratio. Seven rounds are the fewest that can keep below it.
_RISK = 0.02
# More rounds are taken while the two ends of some range are further apart than this factor.
_PRECISION = 1.04
# glibc gives the first ten or so outputs of a new size fresh pages, whose faults would be timed instead.
_SETTLING_CALLS = 16
# A GPU's launch queue holds about a thousand kernels, and a full one would stall the host.
_MOST_QUEUED_CALLS = 32
_GPU_CYCLES_A_SECOND = 2e9


@dataclass(frozen=True)
class Timing:
    """Times for one call."""

    seconds: float  # the median of the rounds, by the wall clock
    spread: float  # their interquartile range over the median
    device_seconds: float | None = None  # on a GPU, with the host's share taken out
    rounds: tuple[float, ...] = ()  # the wall time in each round; files from before 0.3.0 lack them


class Ratio(NamedTuple):
    """One contender's time over another's, and the range in which the noise leaves it."""

    value: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return not self.low <= 1 <= self.high

    def __str__(self) -> str:
        value, low, high = (f"{x:,.0f}" if x >= 100 else f"{x:#.3g}".rstrip(".") for x in self)
        return f"{f'{value}x' if self.is_clear else 'no clear difference'} ({low} to {high})"


def ratio(theirs: Timing, ours: Timing) -> Ratio:
    """The range is the sign test's for the median of the rounds' own ratios, so it assumes nothing about the noise."""
    value, count = theirs.seconds / ours.seconds, len(ours.rounds)
    if not count or len(theirs.rounds) != count:
        return Ratio(value, value, value)
    ratios = sorted(a / b for a, b in zip(theirs.rounds, ours.rounds, strict=True))
    chances = accumulate(2 * math.comb(count, below) / 2**count for below in range(count // 2))
    left_out = max(0, sum(chance <= _RISK for chance in chances) - 1)
    return Ratio(value, min(value, ratios[left_out]), max(value, ratios[-1 - left_out]))


def _wall(call: Call, count: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / count


def _on_device(call: Call, count: int, wall: float, device: torch.device) -> float:
    """The GPU spins while the host queues the calls, so it then runs them back to back."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(device):
        spin_gpu(int(1.5 * count * wall * _GPU_CYCLES_A_SECOND))
        start.record()
        for _ in range(count):
            call()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / count


def _timing(rounds: list[float], on_device: list[float]) -> Timing:
    kept = tuple(float(f"{seconds:.4g}") for seconds in rounds)  # which keeps the files small
    low, median, high = statistics.quantiles(kept, n=4, method="inclusive")
    return Timing(median, (high - low) / median, statistics.median(on_device) if on_device else None, kept)


def time_interleaved(
    calls: Mapping[str, Call],
    device: torch.device,
    seconds: float = 0.1,
    contexts: Mapping[str, Callable[[], AbstractContextManager]] | None = None,
    patience: float = 0.0,
) -> dict[str, Timing]:
    """Warms each call up, then times them in turn for several rounds, about ``seconds`` each in all.

    Taking turns in a shuffled order spreads any drift of the machine over all contenders alike. A contender's context,
    if it has one, is open during its turns. While a ratio to the first contender is uncertain by more than about 2%,
    more rounds follow, for at most ``patience`` seconds.
    """
    shuffler = random.Random(0)

    def turns() -> Iterator[tuple[str, Call]]:
        for name in shuffler.sample(list(calls), len(calls)):
            with (contexts or {}).get(name, nullcontext)():
                yield name, calls[name]

    counts = {}
    for name, call in turns():
        _wall(call, 1, device)  # compiles and loads
        deadline = time.perf_counter() + seconds
        for _ in range(_SETTLING_CALLS):
            if _wall(call, 1, device) + time.perf_counter() > deadline:
                break
        counts[name] = 1
        while (taken := _wall(call, counts[name], device) * counts[name]) < seconds / _ROUNDS / 4:
            counts[name] *= 4
        counts[name] = max(1, round(counts[name] * seconds / _ROUNDS / taken))

    walls: dict[str, list[float]] = {name: [] for name in calls}
    on_device: dict[str, list[float]] = {name: [] for name in calls}

    def take_round() -> None:
        for name, call in turns():
            if counts[name] > 1:
                call()  # or the first call would pay for the caches and the heap that the last contender left
            walls[name].append(_wall(call, counts[name], device))
            if device.type == "cuda":
                count = min(counts[name], _MOST_QUEUED_CALLS)
                on_device[name].append(_on_device(call, count, walls[name][-1], device))

    start = time.perf_counter()
    for _ in range(_ROUNDS):
        take_round()
    now = time.perf_counter()
    last_start = now + patience - (now - start) / _ROUNDS
    while True:
        first, *others = (timings := {name: _timing(walls[name], on_device[name]) for name in calls}).values()
        is_precise = all(high < _PRECISION * low for _, low, high in (ratio(other, first) for other in others))
        if is_precise or len(first.rounds) == _MOST_ROUNDS or time.perf_counter() > last_start:
            return timings
        take_round()
