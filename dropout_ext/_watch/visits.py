"""Names each call of a site, and decides whether it is on."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from torch import nn

from ..modules._held_rates import parts_of
from .call import DEPTH, MASK, Choice, Read


@dataclass(slots=True)
class Visit:
    """One call of a site."""

    site: str
    call_index: int  # counts the calls of this site
    path: tuple[str, ...]  # the modules that were running, outermost first
    kind: str
    rate: float | None  # None for a draw that the model's own code makes
    training: bool = True
    why_off: str | None = None
    cause: Read | None = None  # the latest read that was answered with True
    may_be_dropout: bool = True  # False for a draw that has not been used as a mask
    operator: str = ""  # that draws its mask, or "dropout_ext" for one of our functions
    device: str = "cpu"
    elements: int = 0
    streams: set = field(default_factory=set)  # of the masks that our operators have drawn for it

    @property
    def is_live(self) -> bool:
        """Whether it would drop something, if the user's options let it."""
        return self.training and self.rate != 0

    @property
    def is_on(self) -> bool:
        return self.is_live and self.why_off is None

    @property
    def is_dropout(self) -> bool:
        return self.rate is not None or self.kind in (MASK, DEPTH)

    @property
    def number(self) -> int:
        """Keys follow names, so that a site's masks do not depend on which other sites are on."""
        return _number(self.site) + (self.call_index << 16)


@lru_cache(maxsize=4096)
def _number(site: str) -> int:
    return int.from_bytes(hashlib.blake2b(site.encode(), digest_size=8).digest(), "little") >> 2


def listed(names: Iterable[str]) -> str:
    ordered = sorted({name or "the model itself" for name in names})
    return ", ".join(ordered[:8]) + (f" and {len(ordered) - 8} more" if len(ordered) > 8 else "")


class Visits:
    """Follows a pass through the model's modules."""

    def __init__(self, modules: Mapping[str, nn.Module], choice: Choice) -> None:
        self.all: list[Visit] = []
        self.called = {""}
        self.cause: Read | None = None
        # Each module that is running, with the kinds of the dropout calls that it has made itself.
        self.stack: list[tuple[str, list[str]]] = [("", [])]
        self._modules, self._choice = modules, choice
        self._calls: dict[str, int] = {}

    @property
    def owner(self) -> str:
        return self.stack[-1][0]

    def _add(self, site: str, kind: str, rate: float | None, training: bool, why_off: str | None) -> Visit:
        index = self._calls[site] = self._calls.get(site, -1) + 1
        path = tuple([name for name, _ in self.stack])
        self.all.append(visit := Visit(site, index, path, kind, rate, training, why_off, self.cause))
        return visit

    def dropout(self, kind: str, rate: float, training: bool) -> Visit:
        owner, kinds = self.stack[-1]
        kinds.append(kind)
        if owner and kind != "inserted" and len(kinds) == 1 and not parts_of(self._modules[owner]):
            site = owner
        else:
            site = f"{owner}:{kind}" + (f"#{count}" if (count := kinds.count(kind)) > 1 else "")
        rate = self._choice.rate(site, rate) if self._choice.rates else rate
        return self._add(site, kind, rate, training, self._choice.why_off(site, kind))

    def draw(self, kind: str) -> Visit:
        """A random draw of the model's own. Until it is used as a mask, it is not dropout."""
        site = f"{self.owner}:random"
        visit = self._add(site, kind, None, True, None if self._choice.names(site) else "not dropout")
        visit.may_be_dropout = False
        return visit

    def mask(self, kind: str) -> Visit:
        """The product of an activation and such a draw."""
        site = f"{self.owner}:random"
        return self._add(site, kind, None, True, self._choice.why_off(site, kind))
