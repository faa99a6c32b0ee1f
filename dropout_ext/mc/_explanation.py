"""What `MCPredictor.explain` reports."""

from dataclasses import dataclass
from typing import NamedTuple

from ._plan import Plan
from ._sampler import Draws


class Site(NamedTuple):
    """A place in a model that draws noise."""

    name: str  # as sites= takes it
    kind: str
    rate: float | None  # p, or the deviation of additive noise; None for an operator that is not dropout
    on: bool
    note: str  # why it is off, or how often it is sampled


def sites_of(plan: Plan, draws: Draws) -> tuple[Site, ...]:
    sites = []
    for name, known in plan.sites.items():
        visits = [visit for visit in draws.first.trail.visits if visit.site == name]
        rate = next((visit.rate for visit in visits if visit.training and name not in plan.off), known.rate)
        sampled = sum(visit.sampled for visit in visits)
        if sampled:
            note = f"{sampled} of {len(visits)} calls" if len(visits) > 1 else ""
        elif rate == 0:
            note = "its rate is 0"
        else:
            note = plan.off.get(name, "not the last" if visits else "not reached by this call")
        sites.append(Site(name, known.kind, rate, bool(sampled), note))
    return tuple(sites)


def batching_of(draws: Draws, unbatched: set) -> str:
    if not draws.is_random():
        return "No site changes the output, so there is nothing to sample."
    if draws.why_looped or draws.replay is None:
        return f"The whole model runs once a sample, because {draws.why_looped}."
    steps = draws.replay.steps
    text = f"The model runs once. {len(steps)} operators depend on a mask and run in chunks of {draws.chunk_size}."
    looped = sorted({step.name for step in steps if step.op in unbatched})
    return f"{text} Within a chunk, these run once a sample: {', '.join(looped)}." if looped else text


@dataclass(frozen=True, repr=False)
class Explanation:
    sites: tuple[Site, ...]
    chunk_size: int | None  # None if the whole model runs once a sample
    batching: str

    def __repr__(self) -> str:
        rows = [("site", "kind", "rate", "state")]
        for name, kind, rate, on, note in self.sites:
            state = ("on" if on else "off") + (f" ({note})" if note else "")
            rows.append((name, kind, "" if rate is None else f"{rate:g}", state))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), self.batching])
