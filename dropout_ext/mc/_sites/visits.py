"""Names each call of a site, and decides whether it is on."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from torch import nn

from ...modules._held_rates import parts_of

# The kinds of a random draw that the model's own code makes, by what becomes of it.
MASK, DEPTH = "mask", "stochastic depth"


class Read(NamedTuple):
    """One place in a model's code that reads one module's ``training`` flag."""

    module: str
    place: object


@dataclass
class Visit:
    """One call of a site."""

    site: str
    turn: int  # counts the calls of this site
    path: tuple[str, ...]  # the modules that were running, outermost first
    kind: str
    rate: float | None  # None for a draw that the model's own code makes
    training: bool = True
    why_off: str | None = None
    cause: Read | None = None  # the last read that was told that training is on
    may_be_dropout: bool = True  # False for a draw that has not been used as a mask
    operator: str = ""  # that draws its mask, or "dropout_ext" for one of our functions
    device: str = "cpu"
    elements: int = 0
    streams: set = field(default_factory=set)  # of the masks that our operators have drawn for it

    @property
    def is_live(self) -> bool:
        return self.training and self.rate != 0

    @property
    def is_on(self) -> bool:
        return self.is_live and self.why_off is None

    @property
    def number(self) -> int:
        """Keys follow names, so that a site's masks do not depend on which other sites are on."""
        return _number(self.site) + (self.turn << 16)


@lru_cache(maxsize=4096)
def _number(site: str) -> int:
    return int.from_bytes(hashlib.blake2b(site.encode(), digest_size=8).digest(), "little") >> 2


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern names this site, or a module that holds it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}[.:]*")


def listed(names: Iterable[str]) -> str:
    ordered = sorted({name or "the model itself" for name in names})
    return ", ".join(ordered[:8]) + (f" and {len(ordered) - 8} more" if len(ordered) > 8 else "")


@dataclass(frozen=True)
class Choice:
    """The user's options that say which sites are on, and at what rate."""

    sites: str | Sequence[str] = "all"
    stochastic_depth: bool = False
    rates: Mapping[str, float] = field(default_factory=dict)
    insert: Mapping[str, float] = field(default_factory=dict)

    def names(self, site: str) -> bool:
        return not isinstance(self.sites, str) and site in self.sites

    def why_off(self, site: str, kind: str) -> str | None:
        if self.names(site):
            return None
        if not (isinstance(self.sites, str) or any(matches(pattern, site) for pattern in self.sites)):
            return "not in sites="
        if kind == MASK and self.sites == "last":
            return "not in sites="
        return "stochastic_depth=False" if kind in ("drop_path", DEPTH) and not self.stochastic_depth else None

    def rate(self, site: str, own: float) -> float:
        """The last pattern that matches wins."""
        return next((rate for pattern, rate in reversed(self.rates.items()) if matches(pattern, site)), own)  # type: ignore[call-overload]

    def inserted_rate(self, module: str) -> float | None:
        return next((rate for pattern, rate in reversed(self.insert.items()) if fnmatchcase(module, pattern)), None)  # type: ignore[call-overload]


class Visits:
    """Follows a pass through the model's modules."""

    def __init__(self, modules: Mapping[str, nn.Module], choice: Choice) -> None:
        self.all: list[Visit] = []
        self.path = [""]
        self.called = {""}
        self.cause: Read | None = None
        self._modules, self._choice = modules, choice
        self._ordinals: list[Counter | None] = [None]
        self._turns: Counter = Counter()

    def enter(self, name: str) -> None:
        self.path.append(name)
        self.called.add(name)
        self._ordinals.append(None)

    def leave(self) -> None:
        self.path.pop()
        self._ordinals.pop()

    def _add(self, site: str, kind: str, rate: float | None, training: bool = True) -> Visit:
        visit = Visit(site, self._turns[site], tuple(self.path), kind, rate, training, cause=self.cause)
        self._turns[site] += 1
        self.all.append(visit)
        return visit

    def dropout(self, kind: str, rate: float, training: bool) -> Visit:
        owner = self.path[-1]
        ordinals = self._ordinals[-1] = self._ordinals[-1] or Counter()
        ordinals[kind] += 1
        if owner and kind != "inserted" and ordinals.total() == 1 and not parts_of(self._modules[owner]):
            site = owner
        else:
            site = f"{owner}:{kind}" + (f"#{ordinals[kind]}" if ordinals[kind] > 1 else "")
        visit = self._add(site, kind, self._choice.rate(site, rate) if self._choice.rates else rate, training)
        visit.why_off = self._choice.why_off(site, kind)
        return visit

    def draw(self, kind: str) -> Visit:
        """A random draw of the model's own. Until it is used as a mask, it is not dropout."""
        visit = self._add(f"{self.path[-1]}:random", kind, None)
        visit.may_be_dropout = False
        visit.why_off = None if self._choice.names(visit.site) else "not dropout"
        return visit

    def mask(self, kind: str) -> Visit:
        """The product of an activation and such a draw."""
        visit = self._add(f"{self.path[-1]}:random", kind, None)
        visit.why_off = self._choice.why_off(visit.site, kind)
        return visit
