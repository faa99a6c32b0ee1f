"""Works out which reads of a ``training`` flag switch on dropout and nothing else.

The *base* pass answers every read with False. If the model has reads that we do not know, a *trial* answers them with
True. Dropout returns its input in both, so the two outputs differ only if training does something more. The reads are
then tried one place at a time. Nothing is kept from one call to the next.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..._core import torch_private
from ...modules._held_rates import parts_of
from .passes import EVERY_SITE, Call, Pass, Settings
from .visits import DEPTH, MASK, Read, Visit, listed, matches


@dataclass
class Plan:
    """How to run one call's samples."""

    call: Call
    answers: dict[Read, bool] = field(default_factory=dict)
    eval_norms: set[str] = field(default_factory=set)
    seen: dict[str, Visit] = field(default_factory=dict)  # a visit to each site, from any pass
    last: tuple[str, int] | None = None
    batch_dims: dict[tuple, tuple[int, ...]] | None = None
    why_unrecorded: str | None = None
    latest: Pass | None = None  # while it runs, and after it has raised
    error_in_training: str | None = None

    def settings(self, **changes: object) -> Settings:
        """For a pass with real masks."""
        answer = lambda read: self.answers.get(read, False)  # noqa: E731
        common = Settings(
            answer, real=EVERY_SITE, eval_norms=self.eval_norms, last=self.last, batch_dims=self.batch_dims
        )
        return replace(common, **changes)  # type: ignore[arg-type]

    def run(self, settings: Settings) -> Pass:
        """If a recorded pass fails, the model may have wanted a sampled tensor's memory. It then runs unrecorded."""
        if settings.records and not self.why_unrecorded:
            recorded = Pass(self.call, settings)
            try:
                return recorded.run()
            except Exception as error:
                if not recorded.recorder.was_begun or isinstance(error, torch.OutOfMemoryError):
                    raise
                result = self.run(replace(settings, records=False))
                self.why_unrecorded = f"with its sampled tensors out of reach it raised {error!r}"
                return result
        self.latest = Pass(self.call, replace(settings, records=False))
        result, self.latest = self.latest.run(), None
        return result

    def sample(self, index: int) -> Pass:
        """One sample from the model itself. If its masks lead to code that no pass has run, the plan grows."""
        for _ in range(3):
            result = self.run(self.settings(sample=index))
            if not result.reads.keys() <= self.answers.keys():
                _Search(self, self.settings(sample=index, real={v.site for v in result.visits.all})).complete()
            elif self.call.choice.sites != "last" or self.last == (last := _last_of(result)):
                return result
            else:
                self.last = last
        raise RuntimeError(
            "which dropout runs depends on the masks in a way that has no end: name the sites with sites="
        )


def _last_of(result: Pass) -> tuple[str, int] | None:
    live = [v for v in result.visits.all if v.rate is not None and v.is_live and v.why_off in (None, "not the last")]
    return (live[-1].site, live[-1].turn) if live else None


def _same(first: Tensor, second: Tensor) -> bool:
    if hasattr(first, "placements") and hasattr(second, "placements"):  # all ranks have to reach one verdict
        first, second = first.full_tensor(), second.full_tensor()  # type: ignore[attr-defined]
    if first.shape != second.shape or not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    # Train mode may pick other kernels, in reduced precision.
    tolerance = 3e-2 if first.dtype.itemsize < 4 or torch.is_autocast_enabled(first.device.type) else 1e-3
    scale = first.nan_to_num(0, 0, 0).abs().mean().item()
    return torch.allclose(first, second.to(first.dtype), tolerance, tolerance * scale, equal_nan=True)


def _same_output(base: Pass, trial: Pass) -> bool:
    return len(base.outputs) == len(trial.outputs) and all(map(_same, base.outputs, trial.outputs))


def _mark(visit: Visit) -> tuple:
    """What a call has in common with the same call in a pass with other answers."""
    return visit.path, visit.kind, visit.rate


def _wanted(result: Pass) -> Counter:
    """The calls that are, or may be, dropout that the user wants."""
    return Counter(_mark(v) for v in result.visits.all if v.is_on and (v.may_be_dropout or v.rate is None))


class _Rescale(Exception):
    """A hand-written mask has turned up, so the comparison starts again without its module's scaling."""


class _Search:
    def __init__(self, plan: Plan, settings: Settings, group: Callable[[Read], Hashable] | None = None) -> None:
        """Reads are tried in groups: by default those at one place in the code, and first of all every read at once."""
        self._plan, self._settings, self._group = plan, settings, group
        self._unscaled: set[str] = set()
        self._asked: dict[Read, None] = {}
        self._last_true: Read | None = None

    def complete(self) -> Pass:
        """Adds the answers to the plan, and returns a pass that gave them."""
        while True:
            try:
                result = self._search()
                break
            except _Rescale:
                continue
        self._plan.answers = dict.fromkeys(self._asked, False) | self._plan.answers | result.reads
        return result

    def _run(self, is_training: Callable[[Read], bool], records: bool = False) -> Pass:
        plan = self._plan

        def answer(read: Read) -> bool:
            self._asked[read] = None
            result = plan.answers.get(read, is_training(read))
            self._last_true = read if result else self._last_true
            return result

        records = records and self._settings.records and not self._unscaled
        result = plan.run(replace(self._settings, is_training=answer, records=records, unscaled=set(self._unscaled)))
        for visit in result.visits.all:
            known = plan.seen.get(visit.site)
            if visit.training and (
                known is None or (visit.is_live, visit.may_be_dropout) > (known.is_live, known.may_be_dropout)
            ):
                plan.seen[visit.site] = visit
        owners = {
            v.path[-1] for v in result.visits.all if v.kind in (MASK, DEPTH) and not result.is_real(v) and v.is_on
        }
        if self._asked and not owners <= self._unscaled:
            self._unscaled |= owners
            raise _Rescale
        return result

    def _search(self) -> Pass:
        self._asked.clear()
        base = self._run(lambda read: False, records=True)
        if base.reads.keys() <= self._plan.answers.keys():
            return base
        if self._group is None:
            self._plan.eval_norms |= base.eval_norms
            if not base.has_drawn_in_python:
                trial, fault = self._attempt(base, lambda read: True, records=True)
                if trial and not fault and not trial.has_drawn_in_python:
                    return trial

        group = self._group or (lambda read: read.place)
        chosen: set[Hashable] = set()
        tried: set[Hashable] = set()
        while (candidate := next((g for g in map(group, base.reads) if g not in tried), None)) is not None:
            tried.add(candidate)
            trial, fault = self._attempt(base, lambda read: group(read) in chosen or group(read) == candidate)
            if fault and (revealed := self._revealed):
                raise RuntimeError(
                    f"cannot turn on {listed(visit.site for visit in revealed)}: the training flag that runs it also "
                    f"{fault}. Test the flag separately for the dropout, or leave the dropout out with sites="
                )
            if trial and not fault and (self._revealed or trial.reads.keys() - base.reads.keys()):
                chosen.add(candidate)
                base = trial
        return base

    def _attempt(
        self, base: Pass, allowed: Callable[[Read], bool], records: bool = False
    ) -> tuple[Pass | None, str | None]:
        """A trial, and what it does besides dropout. Reads that are plainly to blame are taken back first."""
        refused: set[Read] = set()
        self._revealed: list[Visit] = []
        lost: Counter = Counter()
        fault = None

        def is_training(read: Read) -> bool:
            return allowed(read) and read not in refused

        def reveal(trial: Pass) -> list[Visit]:
            new = _wanted(trial) - _wanted(base)
            found = [v for v in trial.visits.all if v.is_on and _mark(v) in new and self._matters(v, base)]
            self._revealed += found
            lost.update({mark: _wanted(trial)[mark] - lost[mark] for mark in map(_mark, found)})
            return found

        while True:
            self._last_true = self._plan.latest = None
            try:
                trial = self._run(is_training, records)
            except (_Rescale, torch.OutOfMemoryError, torch_private.ChangedPyTorch):
                raise
            except Exception as error:
                # Training may need more inputs, such as targets for a loss.
                fault = self._plan.error_in_training = f"raises {error!r}"
                if self._plan.latest:
                    reveal(self._plan.latest)
                if self._last_true is None or self._last_true in refused:
                    return None, fault
                refused.add(self._last_true)
                continue
            revealed = reveal(trial)
            unwanted = self._unwanted(base, trial)
            if not (blamed := {visit.cause for visit in unwanted if visit.cause} - refused):
                break
            fault = f"draws other random numbers ({listed(visit.site for visit in unwanted)})"
            refused |= blamed

        if unwanted or lost - _wanted(trial):
            return trial, fault or "draws other random numbers"
        if any(self._plan.call.choice.names(v.site) and v.rate is None for v in revealed):
            return trial, None  # the user asked for this noise, whatever it does
        if not _same_output(base, trial):
            if base.has_drawn_in_python:
                return trial, "cannot be checked, because the model draws from Python's or NumPy's generator"
            return trial, "changes the output when no dropout is applied"
        if trial.has_drawn_in_python and not base.has_drawn_in_python and not trial.used_draws and not records:
            return trial, "draws from Python's or NumPy's generator"
        return trial, None

    def _matters(self, visit: Visit, base: Pass) -> bool:
        """False in a part of the network that only training runs, such as an auxiliary head, and for other noise."""
        modules = self._plan.call.modules
        is_extra = any(name not in base.visits.called and list(modules[name].parameters()) for name in visit.path)
        return not is_extra and (visit.may_be_dropout or self._plan.call.choice.names(visit.site))

    def _unwanted(self, base: Pass, trial: Pass) -> list[Visit]:
        """The trial's own draws that are no dropout or are switched off. Only a flag can stop those."""
        drawn = Counter(visit.site for visit in base.visits.all if visit.rate is None)
        own = [v for v in trial.visits.all if v.rate is None and v.turn >= drawn[v.site]]
        return [v for v in own if v.why_off and (v.site, v.turn) not in trial.used_draws]


def _check_names(plan: Plan, result: Pass) -> None:
    choice, modules = plan.call.choice, plan.call.modules
    unreached = {name for name in modules.keys() - result.visits.called if not parts_of(modules[name])}
    sites = {*plan.seen, *(visit.site for visit in result.visits.all)}
    patterns = {"sites": () if isinstance(choice.sites, str) else choice.sites, "rates": choice.rates}
    for option, own in patterns.items():
        for pattern in own:
            if not any(matches(pattern, name) for name in sites | unreached):
                known = listed(plan.seen) or "none"
                raise ValueError(f"{option}: {pattern!r} matches no site; the model has: {known}")


def search(call: Call, records: bool = False, group: Callable[[Read], Hashable] | None = None) -> tuple[Plan, Pass]:
    """The plan for a call, and a pass that follows it. With ``records``, that pass is recorded if it can be."""
    plan = Plan(call)
    result = _Search(plan, Settings(records=records, eval_norms=plan.eval_norms), group).complete()
    _check_names(plan, result)
    if call.choice.sites == "last":
        plan.last = _last_of(result)
    if records and not plan.why_unrecorded and not (result.is_faithful and result.settings.records):
        result = plan.run(plan.settings(records=True))
    return plan, result
