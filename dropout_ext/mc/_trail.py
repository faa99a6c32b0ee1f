"""Follows a forward pass through the model's modules, and names and notes each call of a site."""

import threading
from collections import defaultdict
from collections.abc import Callable, Container
from itertools import count
from typing import Any, NamedTuple

from torch import nn


class Switches(NamedTuple):
    training: Container[str]  # the modules whose flag is set
    forced: Container[str]  # the sites that take their `training` argument as true
    sampled: Callable[[str, int], bool]  # for each turn of a live site


class Visit(NamedTuple):
    """One call of a site."""

    site: str
    turn: int  # counts the calls of this site
    path: tuple[str, ...]  # the modules that were running, outermost first
    repeat: int  # counts the calls of this site along this path
    kind: str
    rate: float | None  # None for a random operator that is not dropout
    training: bool
    sampled: bool

    @property
    def live(self) -> bool:
        return self.training and self.rate != 0

    @property
    def is_dropout(self) -> bool:
        return self.rate is not None

    @property
    def owner(self) -> str:
        return self.path[-1]

    @property
    def place(self) -> tuple:
        """The same for this call in any pass."""
        return self.site, self.path, self.repeat


class Trail:
    def __init__(self, modules: dict[str, nn.Module], switches: Switches) -> None:
        self.visits: list[Visit] = []
        self.seen: set[tuple[str, Any]] = set()  # modules with their types and operators, and sites
        self.callers: dict[str, str | None] = {"": None}  # each module that ran
        self.path = [""]  # the modules that are running, or that were when an exception came
        self.in_other_thread: str | None = None  # a module that ran there

        self._modules, self._switches, self._thread = modules, switches, threading.get_ident()
        self._names = {id(module): name for name, module in modules.items()}
        self._ordinals: list[dict[str, int]] = [{}]
        self._turns: defaultdict[Any, count] = defaultdict(count)

    def enter(self, module: nn.Module, args: tuple) -> None:
        if not (name := self._names.get(id(module))):
            return
        if threading.get_ident() != self._thread:
            self.in_other_thread = name
            return
        self.callers.setdefault(name, self.path[-1])
        self.seen.add((name, type(module)))
        self.path.append(name)
        self._ordinals.append({})

    def leave(self, module: nn.Module, args: tuple, output: Any) -> None:
        if (name := self._names.get(id(module))) and threading.get_ident() == self._thread:
            # Deeper entries remain if the module caught an exception.
            while self.path.pop() != name:
                self._ordinals.pop()
            self._ordinals.pop()

    def visit(self, kind: str, rate: float | None, training: bool) -> Visit:
        owner, ordinals = self.path[-1], self._ordinals[-1]
        if rate is None:
            site = f"{owner}:random"
        else:
            ordinal = ordinals[kind] = ordinals.get(kind, 0) + 1
            is_all_it_does = owner and sum(ordinals.values()) == 1 and not self._modules[owner]._modules
            site = owner if is_all_it_does else f"{owner}:{kind}" + (f"#{ordinal}" if ordinal > 1 else "")
        path = tuple(self.path)
        turn, repeat = next(self._turns[site]), next(self._turns[site, path])
        training = training or site in self._switches.forced
        sampled = rate is None or (training and rate != 0 and self._switches.sampled(site, turn))
        self.visits.append(Visit(site, turn, path, repeat, kind, rate, training, sampled))
        self.seen.add((site, "site" if rate != 0 else "site with a rate of 0"))
        return self.visits[-1]
