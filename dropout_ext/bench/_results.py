"""Benchmark results, and the JSON file that keeps them with the hardware and versions behind them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from .._cli.info import environment
from ._timing import Timing

FORMAT = 1


@dataclass(frozen=True)
class Result:
    """One case. The first contender in ``timings`` is ours."""

    labels: dict[str, str]
    timings: dict[str, Timing]
    figures: dict[str, float] = field(default_factory=dict)  # other measurements, with the unit in the name

    def speedup(self, contender: str, on_device: bool = False) -> float:
        """The contender's time over ours."""
        ours, theirs = next(iter(self.timings.values())), self.timings[contender]
        if on_device and ours.device_seconds and theirs.device_seconds:
            return theirs.device_seconds / ours.device_seconds
        return theirs.seconds / ours.seconds

    def speedup_over_best(self) -> float:
        """Over the fastest contender that runs on PyTorch alone."""
        return min(self.speedup(name) for name in self.timings if "torch" in name)


def save_results(path: str | Path, results: list[Result], device: torch.device) -> None:
    """Writes one result a line, so that a new run is a readable diff."""
    rows = ",\n".join(json.dumps(asdict(result)) for result in results)
    header = f'"format": {FORMAT},\n"environment": {json.dumps(environment(device))}'
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f'{{{header},\n"results": [\n{rows}\n]}}\n')


def load_results(path: str | Path) -> tuple[dict[str, str], list[Result]]:
    """The environment and the results that `save_results` wrote."""
    saved = json.loads(Path(path).read_text())
    if (version := saved.get("format") if isinstance(saved, dict) else None) != FORMAT:
        raise ValueError(f"{path} has results format {version!r}; this release reads format {FORMAT}")
    return saved["environment"], [
        Result(row["labels"], {name: Timing(**timing) for name, timing in row["timings"].items()}, row["figures"])
        for row in saved["results"]
    ]
