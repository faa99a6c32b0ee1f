"""Works out which reads of a ``training`` flag switch on dropout and nothing else.

The *base* pass answers every read with False. If the model has reads that we do not know, a *trial* answers them with
True. Dropout returns its input in both, so the two outputs differ only if training does something more. The reads are
then tried one place in the code at a time. Nothing is kept from one call to the next.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import torch_private
from ..modules._extra import DropPath, GaussianNoise
from ..modules._held_rates import HoldsRates, parts_of
from .blame import is_our_error
from .call import DEPTH, MASK, ModelCall, Read, Settings, matches
from .passes import DROPOUT_LAYERS, Pass, run_pass
from .recorder import CannotRecord, Recorder
from .visits import Visit, listed


@dataclass
class Runner:
    """What a search has found out, which is all that it takes to run a sample."""

    call: ModelCall
    answers: dict[Read, bool] = field(default_factory=dict)
    eval_norms: set[str] = field(default_factory=set)
    seen: dict[str, Visit] = field(default_factory=dict)  # a visit to each site, from any pass
    last: tuple[str, int] | None = None
    batch_dims: dict[tuple, tuple[int, ...]] | None = None
    why_unrecorded: str | None = None
    error_in_training: str | None = None

    def settings(self, **changes: Any) -> Settings:
        """For a pass with real masks."""
        answer = lambda read: self.answers.get(read, False)  # noqa: E731
        return Settings(answer, eval_norms=self.eval_norms, last=self.last, batch_dims=self.batch_dims, **changes)

    def attempt(self, settings: Settings, recorder: type[Recorder] = Recorder) -> Pass:
        """A pass, recorded if that is possible. It may hold an error."""
        try:
            return run_pass(self.call, settings, Recorder if self.why_unrecorded else recorder)
        except CannotRecord as reason:
            why = str(reason)
        result = run_pass(self.call, settings)
        self.why_unrecorded = None if result.error else why
        return result

    def run(self, recorder: type[Recorder] = Recorder, **changes: Any) -> Pass:
        return _checked(self.attempt(self.settings(**changes), recorder))

    def on(self, call: ModelCall) -> "Runner":
        """The same answers, for another call of the same model."""
        call.left_in_eval, call.cloned_tensors = self.call.left_in_eval, self.call.cloned_tensors
        return Runner(call, self.answers, self.eval_norms.copy(), self.seen.copy(), self.last)

    def learn(self, other: "Runner") -> None:
        """Takes over the answers that a runner from `on` has found since."""
        if other.answers is not self.answers:
            self.eval_norms, self.answers = self.eval_norms | other.eval_norms, self.answers | other.answers

    def sample(self, index: int, recorder: type[Recorder] = Recorder, **changes: Any) -> Pass:
        """One sample from the model's own code. If its masks lead to reads that no pass has made, those are tried."""
        for _ in range(3):
            result = self.run(recorder, sample=index, **changes)
            if not result.reads.keys() <= self.answers.keys():
                _Search(self, self.settings(sample=index, real_sites={v.site for v in result.visits})).complete()
            elif self.call.choice.sites != "last" or self.last == (last := _last_of(result)):
                return result
            else:
                self.last = last
        raise RuntimeError(
            "which dropout runs depends on the masks in a way that has no end: name the sites with sites="
        )


def _checked(result: Pass) -> Pass:
    if result.error:
        raise result.error
    return result


def _last_of(result: Pass) -> tuple[str, int] | None:
    live = [v for v in result.visits if v.rate is not None and v.is_live and v.why_off in (None, "not the last")]
    return (live[-1].site, live[-1].call_index) if live else None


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


def _identity(visit: Visit) -> tuple:
    """What a call has in common with the same call in a pass with other answers."""
    return visit.path, visit.kind, visit.rate


def _wanted(result: Pass) -> Counter:
    """The calls that are, or may be, dropout that the user wants."""
    return Counter(_identity(v) for v in result.visits if v.is_on and (v.may_be_dropout or v.rate is None))


def _unwanted(base: Pass, trial: Pass) -> list[Visit]:
    """The trial's own draws that are no dropout or are switched off. Only a flag can stop those."""
    drawn = Counter(visit.site for visit in base.visits if visit.rate is None)
    own = [v for v in trial.visits if v.rate is None and v.call_index >= drawn[v.site]]
    return [v for v in own if v.why_off and (v.site, v.call_index) not in trial.used_draws]


class _StartAgain(Exception):
    """The base pass is out of date."""


class _Trial(NamedTuple):
    result: Pass
    revealed: list[Visit]  # the dropout that it runs, and the base pass does not
    fault: str | None  # what else it does


class _Search:
    def __init__(
        self, runner: Runner, settings: Settings, recorder: type[Recorder] = Recorder, by_module: bool = False
    ) -> None:
        """With ``by_module``, all reads of one module's flag are tried together."""
        self._runner, self._settings, self._recorder, self._by_module = runner, settings, recorder, by_module
        self._unscaled: set[str] = set()
        self._asked: set[Read] = set()
        self._retries = 2

    def complete(self) -> Pass:
        """Adds the answers to the runner, and returns a pass that gave them."""
        while True:
            try:
                result = self._search()
                break
            except _StartAgain:
                self._asked.clear()
        self._runner.answers = dict.fromkeys(self._asked, False) | self._runner.answers | result.reads
        return result

    def _run(self, is_training: Callable[[Read], bool], records: bool = False, is_base: bool = False) -> Pass:
        runner, real = self._runner, self._settings.real_sites or ()
        settings = self._settings._replace(
            is_training=lambda read: runner.answers[read] if read in runner.answers else is_training(read),
            unscaled=self._unscaled,
            expects_trial=is_base,
        )
        result = runner.attempt(settings, self._recorder if records and not self._unscaled else Recorder)
        self._asked.update(result.reads)
        if result.error:
            return result
        for visit in (visit for visit in result.visits if visit.training):
            known = runner.seen.get(visit.site)
            if known is None or (visit.is_live, visit.may_be_dropout) > (known.is_live, known.may_be_dropout):
                runner.seen[visit.site] = visit
        # A hand-written mask comes with a scaling, which the passes have to leave out as they leave out the mask.
        owners = {v.path[-1] for v in result.visits if v.kind in (MASK, DEPTH) and v.site not in real and v.is_on}
        if self._asked and not owners <= self._unscaled:
            self._unscaled |= owners
            raise _StartAgain
        return result

    def _unit_of(self, read: Read) -> Hashable:
        return read.module if self._by_module else read

    def _search(self) -> Pass:
        base = _checked(self._run(lambda read: False, records=True, is_base=True))
        if base.reads.keys() <= self._runner.answers.keys():
            return base
        if not self._by_module:
            self._runner.eval_norms |= base.eval_norms
            if not (base.python_draws or self._runner.call.serves_other_inputs):
                trial = self._try(base, lambda read: True, records=True)
                if not (trial.fault or trial.result.python_draws):
                    return trial.result

        chosen: set[Hashable] = set()
        tried: set[Hashable] = set()
        while untried := [read for read in base.reads if self._unit_of(read) not in tried]:
            units = list(dict.fromkeys(self._unit_of(read) for read in untried if read.place == untried[0].place))
            tried.update(units)
            base = self._choose(base, chosen, units)
        return base

    def _choose(self, base: Pass, chosen: set[Hashable], units: list[Hashable]) -> Pass:
        """Adds those units to ``chosen`` that switch on dropout, and returns the new base pass."""
        candidates = chosen.union(units)
        result, revealed, fault = self._try(base, lambda read: self._unit_of(read) in candidates)
        if not fault and (revealed or result.reads.keys() - base.reads.keys()):
            chosen.update(units)
            return result
        if not (fault and revealed):
            return base
        if len(units) > 1:  # one place in the code may do one thing in some modules, and another in others
            half = len(units) // 2
            return self._choose(self._choose(base, chosen, units[:half]), chosen, units[half:])
        if not (
            base.python_draws or _same_output(base, _checked(self._run(lambda read: self._unit_of(read) in chosen)))
        ):
            if self._retries:  # another thread may have loaded new weights
                self._retries -= 1
                raise _StartAgain
            fault = "cannot be checked, because the model's output differs from run to run even without dropout"
        raise RuntimeError(
            f"cannot turn on {listed(visit.site for visit in revealed)}: the training flag that runs it also "
            f"{fault}. Test the flag separately for the dropout, or leave the dropout out with sites="
        )

    def _try(self, base: Pass, allowed: Callable[[Read], bool], records: bool = False) -> _Trial:
        """A trial. If an error or unwanted noise follows a read, that read gets False and the trial is repeated."""
        refused: set[Read] = set()
        revealed: list[Visit] = []
        expected: Counter = Counter()  # how often each revealed call ran
        fault, in_base = None, _wanted(base)

        def is_training(read: Read) -> bool:
            return allowed(read) and read not in refused

        while True:
            differs = any(is_training(read) for read, answer in base.reads.items() if not answer)
            trial = self._run(is_training, records) if differs else base
            in_trial = _wanted(trial)
            new = in_trial - in_base
            found = [v for v in trial.visits if v.is_on and _identity(v) in new and self._matters(v, base)]
            revealed += found
            expected |= Counter({identity: in_trial[identity] for identity in map(_identity, found)})
            unwanted = _unwanted(base, trial)
            if error := trial.error:  # training may need more inputs, such as targets for a loss
                if is_our_error(error) or isinstance(error, (torch.OutOfMemoryError, torch_private.ChangedPyTorch)):
                    raise error
                fault = self._runner.error_in_training = f"raises {error!r}"
                if not (cause := trial.last_true) or cause in refused:
                    return _Trial(trial, revealed, fault)
                # Norms stay in eval mode anyway, and in train mode every one of them may refuse a batch of one.
                norms = base.eval_norms if cause.module in base.eval_norms else ()
                refused |= {cause, *(Read(name, cause.place) for name in norms)}
            elif blamed := {visit.cause for visit in unwanted if visit.cause} - refused:
                fault = f"draws other random numbers ({listed(visit.site for visit in unwanted)})"
                refused |= blamed
            elif unwanted or expected - in_trial:
                return _Trial(trial, revealed, fault or "draws other random numbers")
            else:
                return _Trial(trial, revealed, self._other_effect(base, trial, found, records))

    def _other_effect(self, base: Pass, trial: Pass, revealed: list[Visit], records: bool) -> str | None:
        if any(self._runner.call.choice.names(v.site) and v.rate is None for v in revealed):
            return None  # the user asked for this noise, whatever it does
        if not _same_output(base, trial):
            if base.python_draws:
                return "cannot be checked, because the model draws from Python's or NumPy's generator"
            return "changes the output when no dropout is applied"
        if trial.python_draws and not (base.python_draws or trial.used_draws or records):
            return "draws from Python's or NumPy's generator"
        return None

    def _matters(self, visit: Visit, base: Pass) -> bool:
        """False in a part of the network that only training runs, such as an auxiliary head, and for other noise."""
        call = self._runner.call
        extra = (call.model.get_submodule(name) for name in visit.path if name not in base.called)
        return (visit.may_be_dropout or call.choice.names(visit.site)) and not any(list(x.parameters()) for x in extra)


def _check_names(runner: Runner, result: Pass) -> None:
    choice = runner.call.choice
    patterns = {"sites": () if isinstance(choice.sites, str) else choice.sites, "rates": choice.rates}
    if not any(patterns.values()):
        return
    unreached = {name for name, x in runner.call.model.named_modules() if name not in result.called and not parts_of(x)}
    names = {*runner.seen, *(visit.site for visit in result.visits), *unreached}
    for option, own in patterns.items():
        for pattern in own:
            if not any(matches(pattern, name) for name in names):
                known = listed(runner.seen) or "none"
                raise ValueError(f"{option}: {pattern!r} matches no site; the model has: {known}")


def search(call: ModelCall, recorder: type[Recorder] = Recorder, by_module: bool = False) -> tuple[Runner, Pass]:
    """How to run the call's samples, and one pass that ran so. The recorder has seen that pass, if it could."""
    runner = Runner(call)
    result = _Search(runner, runner.settings(real_sites=()), recorder, by_module).complete()
    _check_names(runner, result)
    if call.choice.sites == "last":
        runner.last = _last_of(result)
    if recorder is not Recorder and not (runner.why_unrecorded or result.has_record):
        result = runner.run(recorder)
    return runner, result


def known_switches(model: nn.Module) -> set[nn.Module]:
    """The modules whose flags are known to switch on dropout, without running anything."""
    kinds = (*DROPOUT_LAYERS, GaussianNoise, HoldsRates)
    return {x for x in model.modules() if issubclass(type(x), kinds) and not isinstance(x, DropPath)}


def dropout_switches(call: ModelCall) -> set[nn.Module] | None:
    """The modules whose ``training`` flags turn dropout on, or None if no dropout runs. Some dropout needs no flag."""
    runner, result = search(call, by_module=True)
    if not any(visit.is_on for visit in result.visits):
        return None
    found = {call.model.get_submodule(read.module) for read, is_on in runner.answers.items() if is_on}
    return (known_switches(call.model) | found) - set(map(call.model.get_submodule, call.left_in_eval or ()))
