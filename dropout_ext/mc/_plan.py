"""Finds a model's sites by comparing a pass in eval mode with one in train mode, and works out how to turn them on.

A site that eval mode calls just as train mode does, but with ``training=False``, is *forced*: the pass flips that
argument and no flag changes. Any other needs *gates*, modules whose training flag is set, and those are checked
to change nothing but dropout.
"""

import re
import warnings
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from ._pass import Inputs, Pass
from ._trail import Switches, Visit

_DEPTH_CLASS = re.compile("drop_?path|stochastic_?depth|layer_?drop", re.IGNORECASE)
_DROPOUT_CLASS = re.compile("drop", re.IGNORECASE)
_RATE_ATTRIBUTE = re.compile("^p$|drop", re.IGNORECASE)


def is_dropout_class(module: nn.Module) -> bool:
    """By its name, which is all that tells a hand-written dropout from other noise."""
    name = type(module).__name__
    return bool(_DROPOUT_CLASS.search(name)) and not _DEPTH_CLASS.search(name)


def _matches(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}[.:]*")


def _listed(names: Iterable[str]) -> str:
    ordered = sorted({name or "the model itself" for name in names})
    return ", ".join(ordered[:8]) + (f" and {len(ordered) - 8} more" if len(ordered) > 8 else "")


def _same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    # Train mode may pick other kernels, in reduced precision.
    tolerance = 3e-2 if first.dtype.itemsize < 4 or torch.is_autocast_enabled(first.device.type) else 1e-3
    scale = first.nan_to_num(0, 0, 0).abs().mean().item()
    return torch.allclose(first, second.to(first.dtype), tolerance, tolerance * scale, equal_nan=True)


def _calls_of(owner: str, visits: list[Visit]) -> set[tuple]:
    return {(visit.place, visit.rate) for visit in visits if visit.owner == owner and visit.is_dropout}


def _is_extra_branch(visit: Visit, base: Pass) -> bool:
    """Whether the call is in a part of the network that only training runs, such as an auxiliary head."""
    return any(name not in base.trail.callers and list(base.inputs.modules[name].parameters()) for name in visit.path)


class Plan:
    def __init__(self, selection: str | Sequence[str], stochastic_depth: bool, may_force: bool = True) -> None:
        self._selection, self._stochastic_depth, self._may_force = selection, stochastic_depth, may_force
        way_out = "leave it out with sites=" if may_force else "try MCPredictor, which needs fewer flags"
        self._remedy = f"Put the dropout in a module of its own, or {way_out}"
        self.sites: dict[str, Visit] = {}
        self.off: dict[str, str] = {}  # the reason for each site that stays off
        self.gates: set[str] = set()
        self._forced: dict[str, str] = {}  # each site with its module
        self._last: tuple[str, int] | None = None
        self._seen: set[tuple] = set()
        self._zero_rates: list[tuple[nn.Module, str]] = []

    def is_stale(self) -> bool:
        """Whether a rate that was zero, which can hide its site, has been raised since."""
        return any(getattr(module, name, 0) != 0 for module, name in self._zero_rates)

    def run(self, inputs: Inputs, key: list[int], sample: int) -> Pass:
        """One sample. If it goes where the plan has not been, the plan grows and the sample runs again."""
        moves = 0
        while True:
            result = Pass(inputs, Switches(self.gates, self._forced, self._is_sampled), key, sample).run()
            if not (result.trail.seen <= self._seen and self._seen) and self._extend(result):
                continue
            if self._selection != "last":
                return result
            live = [(v.site, v.turn) for v in result.trail.visits if v.live and v.is_dropout and v.site not in self.off]
            if not live or live[-1] == self._last:
                return result
            if (moves := moves + 1) > 2:
                raise RuntimeError(f"which dropout runs last depends on the masks ({live[-1][0]}): name the sites")
            self._last = live[-1]

    def _is_sampled(self, site: str, turn: int) -> bool:
        if self._selection == "last":
            return (site, turn) == self._last
        return site in self.sites and site not in self.off

    def _extend(self, base: Pass) -> bool:
        """Adds the sites on the path that ``base`` took, and says whether any is to be turned on."""
        modules = base.inputs.modules
        probed = self._probe(base)
        trained = [visit for visit in probed if not _is_extra_branch(visit, base)]
        # Attention has no training argument, so without a rate it is no site at all.
        visits = [v for v in (*base.trail.visits, *trained) if v.live or (v.training and v.kind != "attention")]
        new = {v.site: v for v in visits if not (v.site in self.sites and self.sites[v.site].live)}
        off = self.off | {site: reason for site, visit in new.items() if (reason := self._why_off(visit, base))}
        self._check_names(base, {*self.sites, *new})

        gates, forced = set(self.gates), dict(self._forced)
        already = {visit.place for visit in base.trail.visits if visit.live}
        needed = [visit for visit in visits if visit.live and visit.site not in off and visit.place not in already]
        # Nothing can stand in for a hand-written dropout, so its module cannot be checked.
        unchecked = {visit.owner for visit in needed if not visit.is_dropout}
        owners = {visit.owner for visit in needed} - unchecked
        alike = {
            name
            for name in owners
            if self._may_force and _calls_of(name, base.trail.visits) == _calls_of(name, trained)
        }
        forced |= {visit.site: visit.owner for visit in needed if visit.owner in alike}
        gated = [visit for visit in needed if visit.owner in owners - alike]
        if gated:
            gates, seen = self._open_gates(base, gated, forced)
            self._seen |= seen

        self.gates = gates | unchecked
        self._forced = {site: owner for site, owner in forced.items() if owner not in self.gates}
        self.sites |= new
        self.off = off
        self._seen |= base.trail.seen | {("", "")}
        self._zero_rates = [
            (module, name)
            for module in modules.values()
            for name, value in vars(module).items()
            if type(value) in (int, float) and value == 0 and _RATE_ATTRIBUTE.search(name)
        ]
        return bool(needed) or any(visit.live and site not in off for site, visit in new.items())

    def _probe(self, base: Pass) -> list[Visit]:
        """What train mode calls. A module that then raises, or skips another, goes back to eval for a new try."""
        inputs = base.inputs._replace(select=lambda output: None)
        training = {name for name, module in inputs.modules.items() if not isinstance(module, _NormBase)}
        visits: list[Visit] = []
        failures: dict[str, Exception] = {}
        while True:
            probe = Pass(inputs, Switches(training, (), self._is_sampled), base.key, base.sample)
            try:
                probe.run()
            except Exception as error:
                culprit = next((name for name in reversed(probe.trail.path) if name in training), None)
                if culprit is None or isinstance(error, torch.OutOfMemoryError):
                    raise
                failures[culprit] = error
                culprits = {culprit}
            else:
                skipping = {caller for name, caller in base.trail.callers.items() if name not in probe.trail.callers}
                culprits = {name for name in training if name in skipping and name in probe.trail.callers}
            visits += [v for v in probe.trail.visits if v.owner in training or v.training]
            if not culprits:
                break
            training = training - culprits

        probed = {visit.site for visit in visits}
        for visit in base.trail.visits:
            if visit.owner in failures and visit.rate and visit.site not in probed and self._is_named(visit.site):
                raise RuntimeError(
                    f"cannot tell whether training turns on {visit.site}, since its module fails in train mode on "
                    "these inputs; leave it out with sites="
                ) from failures[visit.owner]
        return visits

    def _is_named(self, site: str) -> bool:
        return isinstance(self._selection, str) or any(_matches(pattern, site) for pattern in self._selection)

    def _why_off(self, visit: Visit, base: Pass) -> str | None:
        owner = base.inputs.modules[visit.owner]
        if not visit.is_dropout and any(other.site == visit.site for other in base.trail.visits):
            return None  # eval mode draws it too
        if not self._is_named(visit.site) or (not visit.is_dropout and self._selection == "last"):
            return "not in sites="
        if not isinstance(self._selection, str) and visit.site in self._selection:
            return None
        if visit.kind == "drop_path" or _DEPTH_CLASS.search(type(owner).__name__):
            return None if self._stochastic_depth else "stochastic_depth=False"
        if visit.is_dropout or (is_dropout_class(owner) and not owner._modules):
            return None
        if visit.kind.startswith("bernoulli") and self._selection == "all":
            warnings.warn(
                f"{visit.site} draws a mask in training, but is not known to be dropout and stays off. To sample it "
                f"too, pass sites=['*', {visit.site!r}]; to silence this, name the sites",
                stacklevel=2,
            )
        return "not known to be dropout"

    def _check_names(self, base: Pass, sites: set[str]) -> None:
        if not isinstance(self._selection, str):
            unreached = base.inputs.modules.keys() - base.trail.callers.keys()
            callable_later = {name for name in unreached if not base.inputs.modules[name]._modules}
            for pattern in self._selection:
                if not any(_matches(pattern, name) for name in sites | callable_later):
                    raise ValueError(f"sites: {pattern!r} matches no site; the model has: {_listed(sites) or 'none'}")

    def _open_gates(self, base: Pass, visits: list[Visit], forced: dict[str, str]) -> tuple[set[str], set]:
        """Sets the flags of the sites' modules, and then of their callers in turn until every site fires."""
        modules, gates, missing = base.inputs.modules, set(self.gates), visits
        base = Pass(base.inputs, Switches(self.gates, self._forced, self._is_sampled), base.key, base.sample).run(True)
        for depth in range(1, max(len(visit.path) for visit in visits) + 1):
            opened = {visit.path[-depth] for visit in missing if len(visit.path) >= depth}
            dropouts = {n for n, m in modules.items() if isinstance(m, _DropoutNd) and n.rpartition(".")[0] in opened}
            gates |= opened | dropouts
            trial = Pass(base.inputs, Switches(gates, forced, self._is_sampled), base.key, base.sample)
            try:
                cause = _side_effect(base, trial.run(True))
            except Exception as error:
                cause = f"raises {error!r}"
            if cause:
                raise RuntimeError(
                    f"cannot turn on {_listed(visit.site for visit in missing)}: train mode in {_listed(opened)} "
                    f"also {cause}. {self._remedy}"
                )
            live = {visit.place for visit in trial.trail.visits if visit.live}
            if not (missing := [visit for visit in missing if visit.place not in live]):
                return gates, trial.trail.seen
        raise RuntimeError(
            f"cannot turn on {_listed(visit.site for visit in missing)}: it runs in train mode, but the training "
            f"flag that decides so is not that of a module that calls it. {self._remedy}"
        )


def _side_effect(base: Pass, trial: Pass) -> str | None:
    """What ``trial``, with more flags set but no more dropout, does that ``base`` does not."""
    draws = [{visit.site for visit in run.trail.visits if not visit.is_dropout} for run in (base, trial)]
    if extra := draws[1] - draws[0]:
        return f"draws other random numbers ({_listed(extra)})"
    if changed := trial.changed - base.changed:
        return f"changes {_listed(changed)}"
    if len(base.outputs) != len(trial.outputs) or not all(map(_same, base.outputs, trial.outputs)):
        return "changes the output when no dropout is applied"
    return None
