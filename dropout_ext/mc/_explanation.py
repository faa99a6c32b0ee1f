"""What `MCPredictor.explain` reports."""

from dataclasses import dataclass
from typing import NamedTuple

from .._core.text import aligned
from ._draws import Draws


class Site(NamedTuple):
    """A place in a model that draws noise."""

    name: str  # as sites= takes it
    kind: str
    rate: float | None  # p, or the deviation of additive noise; None for an operator that is not dropout
    on: bool
    note: str  # why it is off, or how often it is sampled


def sites_of(draws: Draws) -> tuple[Site, ...]:
    sites, first, runner = [], draws.first, draws.runner
    order = {visit.site: index for index, visit in reversed(list(enumerate(first.visits)))}
    for name, known in sorted(runner.seen.items(), key=lambda item: order.get(item[0], len(order))):
        if known.kind == "attention" and not known.is_live:
            continue  # attention has no training argument, so without a rate it is no site at all
        visits = [visit for visit in first.visits if visit.site == name and visit.kind == known.kind]
        # A draw that the pass has made is sampled, whatever it is for.
        on = [v for v in visits if v.rate is None or (v.is_on and runner.last in (None, (name, v.call_index)))]
        if on and not draws.reaches_output(on):
            on, note = [], "the output does not use it"
        elif on:
            note = f"{len(on)} of {len(visits)} calls" if len(visits) > 1 else ""
        elif known.rate == 0:
            note = "its rate is 0"
        else:
            note = known.why_off or ("not the last" if visits and runner.last else "only training reaches it")
        sites.append(Site(name, known.kind, known.rate, bool(on), note))
    return tuple(sites)


def why_not_random(draws: Draws) -> str:
    remedy = "Add dropout with insert={'a module': 0.1}, or raise a rate of 0 with rates={'*': 0.1}"
    if error := draws.runner.error_in_training:
        return f"cannot tell whether training turns on any dropout: the model then {error}"
    if not (sites := sites_of(draws)):
        return f"no dropout runs in this model on these inputs, even in train mode. {remedy}"
    states = "; ".join(f"{site.name}: {site.note}" for site in sites[:8]) + ("; ..." if sites[8:] else "")
    return f"no dropout changes the output, so every sample would be the same ({states}). {remedy}"


def batching_of(draws: Draws) -> str:
    if not draws.is_random():
        return "No site changes the output, so there is nothing to sample."
    if draws.why_not_replayed or draws.replay is None:
        if draws.may_be_one_batch:
            return f"Up to {draws.chunk_size} samples run as one larger batch, because {draws.why_not_replayed}."
        return f"The whole model runs once a sample, because {draws.why_not_replayed}."
    steps, looped = draws.replay.operators, sorted(draws.replay.looped)
    text = f"The model runs once. {steps} operators depend on a mask and run in chunks of {draws.chunk_size}."
    text += f" It is watched in every call, because {draws.why_watched}." if draws.why_watched else ""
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
        return f"{aligned(rows)}\n{self.batching}"
