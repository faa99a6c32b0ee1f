"""Benchmark results, and the JSON file that keeps them with the hardware and versions behind them."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from .._cli.info import environment
from ._timing import Ratio, Timing, ratio

FORMAT = 1
_MOST_SAVED_ROUNDS = 1000


@dataclass(frozen=True)
class Result:
    """The measurements of one benchmark case.

    Args:
        labels: What was measured, such as ``{"op": "dropout", "shape": "64x1024"}``.
        timings: A `Timing` for each contender. The first one is ours.
        figures: Other measurements, each with its unit in its name.

    Example:
        >>> Result({"op": "dropout"}, {"ours": Timing(0.25, 0.01), "torch": Timing(1.0, 0.02)}).speedup("torch")
        4.0
    """

    labels: dict[str, str]
    timings: dict[str, Timing]
    figures: dict[str, float] = field(default_factory=dict)

    def speedup(self, contender: str, on_device: bool = False) -> float:
        """The contender's time over ours."""
        ours, theirs = next(iter(self.timings.values())), self.timings[contender]
        if on_device and ours.device_seconds and theirs.device_seconds:
            return theirs.device_seconds / ours.device_seconds
        return theirs.seconds / ours.seconds

    def ratio(self, contender: str) -> Ratio:
        """`speedup`, with the range in which the noise leaves it."""
        return ratio(self.timings[contender], next(iter(self.timings.values())))

    def torch_contenders(self) -> list[str]:
        """The other contenders that run on PyTorch alone, which the benchmarks mark with the word "torch"."""
        return [name for name in list(self.timings)[1:] if "torch" in name.replace(",", " ").split()]

    def speedup_over_best(self) -> float:
        """The speed-up over the fastest of `torch_contenders`, or infinity if there is none."""
        return min(map(self.speedup, self.torch_contenders()), default=math.inf)


def save_results(path: str | Path, results: list[Result], device: torch.device) -> None:
    """Writes results to a JSON file, with the hardware and the versions that they were measured on.

    Each result takes one line, so that a new run makes a readable diff.

    Args:
        path: The file. Missing folders are created.
        results: What to save.
        device: Where the results were measured.

    Example:
        >>> save_results("results.json", [Result({"op": "copy"}, {"ours": Timing(0.25, 0.01)})], torch.device("cpu"))
    """
    rows = ",\n".join(json.dumps(asdict(result)) for result in results)
    header = f'"format": {FORMAT},\n"environment": {json.dumps(environment(device))}'
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f'{{{header},\n"results": [\n{rows}\n]}}\n')


def _entry(parent: Any, name: str, kind: type) -> Any:
    if not isinstance(parent, dict) or not isinstance(parent.get(name), kind):
        raise ValueError(f"{name!r} is missing or is not a JSON {'array' if kind is list else 'object'}")
    return parent[name]


def _number(name: str, value: Any) -> float:
    if type(value) not in (int, float):
        raise ValueError(f"{name!r} has to be a number, but is {value!r}")
    return float(value)


def _timing(saved: dict[str, Any]) -> Timing:
    seconds, spread = (_number(name, saved.get(name)) for name in ("seconds", "spread"))
    on_device = None if saved.get("device_seconds") is None else _number("device_seconds", saved["device_seconds"])
    rounds = tuple(_number("rounds", x) for x in (_entry(saved, "rounds", list) if "rounds" in saved else ()))
    for name, value in (("seconds", seconds), *(("rounds", x) for x in rounds)):
        if not 0 < value < math.inf:
            raise ValueError(f"{name!r} has to be positive and finite, but is {value}")
    if len(rounds) > _MOST_SAVED_ROUNDS:
        raise ValueError(f"'rounds' has {len(rounds):,} entries; the limit is {_MOST_SAVED_ROUNDS:,}")
    return Timing(seconds, spread, on_device, rounds)


def _texts(saved: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in saved.items()}


def _result(saved: Any) -> Result:
    timings = _entry(saved, "timings", dict)
    if not timings:
        raise ValueError("'timings' is empty")
    return Result(
        _texts(_entry(saved, "labels", dict)),
        {name: _timing(_entry(timings, name, dict)) for name in timings},
        {name: _number(name, value) for name, value in _entry(saved, "figures", dict).items()},
    )


def load_results(path: str | Path) -> tuple[dict[str, str], list[Result]]:
    """Reads a file that `save_results` wrote.

    Args:
        path: The file. If it is malformed, a ``ValueError`` says where.

    Returns:
        The hardware and the versions, and the results.

    Example:
        >>> environment, results = load_results("benchmarks/results/elementwise-cpu.json")
    """
    content, place = Path(path).read_bytes(), ""
    try:
        saved = json.loads(content)
        if (version := saved.get("format") if isinstance(saved, dict) else None) != FORMAT:
            raise ValueError(f"it has results format {version!r}; this release reads format {FORMAT}")
        environment, results = _texts(_entry(saved, "environment", dict)), []
        for number, row in enumerate(_entry(saved, "results", list), 1):
            place = f"in result {number}, "
            results.append(_result(row))
    except RecursionError:
        raise ValueError(f"cannot read benchmark results from {path}: its JSON is nested too deeply") from None
    except (ValueError, OverflowError) as error:
        raise ValueError(f"cannot read benchmark results from {path}: {place}{error}") from None
    return environment, results
