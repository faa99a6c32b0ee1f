"""Times contenders side by side."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from .._core.torch_private import spin_gpu

Call = Callable[[], object]

_ROUNDS = 7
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


def time_interleaved(
    calls: Mapping[str, Call],
    device: torch.device,
    seconds: float = 0.1,
    contexts: Mapping[str, Callable[[], AbstractContextManager]] | None = None,
) -> dict[str, Timing]:
    """Warms each call up, then times them in turn for several rounds, about ``seconds`` each in all.

    Taking turns spreads any drift of the machine over all contenders alike. A contender's context, if it has one,
    is open during its turns.
    """

    def turns() -> Iterator[tuple[str, Call]]:
        for name, call in calls.items():
            with (contexts or {}).get(name, nullcontext)():
                yield name, call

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
    for _ in range(_ROUNDS):
        for name, call in turns():
            if counts[name] > 1:
                call()  # or the first call would pay for the caches and the heap that the last contender left
            walls[name].append(_wall(call, counts[name], device))
            if device.type == "cuda":
                count = min(counts[name], _MOST_QUEUED_CALLS)
                on_device[name].append(_on_device(call, count, walls[name][-1], device))

    timings = {}
    for name, rounds in walls.items():
        low, median, high = statistics.quantiles(rounds, n=4, method="inclusive")
        device_seconds = statistics.median(on_device[name]) if on_device[name] else None
        timings[name] = Timing(median, (high - low) / median, device_seconds)
    return timings
