"""What to run: a call of a model, the user's choice of sites, and the settings of one pass."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._core import torch_private
from .generators import Stream

# The kinds of a mask that the model's own code draws.
MASK, DEPTH = "mask", "stochastic depth"


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers for compiling and data parallelism, which would hide the model's operators."""
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrapped(model.module)
    compiled = torch_private.uncompiled(model)
    return model if compiled is None else unwrapped(compiled)


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern names this site, or a module that holds it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}[.:]*")


@dataclass(frozen=True)
class Choice:
    """The user's options that say which sites are on, and at what rate. The last pattern that matches wins."""

    sites: str | Sequence[str] = "all"
    stochastic_depth: bool = False
    rates: dict[str, float] = field(default_factory=dict)
    insert: dict[str, float] = field(default_factory=dict)

    def names(self, site: str) -> bool:
        return not isinstance(self.sites, str) and site in self.sites

    def why_off(self, site: str, kind: str) -> str | None:
        if self.names(site):
            return None
        is_chosen = isinstance(self.sites, str) or any(matches(pattern, site) for pattern in self.sites)
        if not is_chosen or (kind == MASK and self.sites == "last"):
            return "not in sites="
        return "stochastic_depth=False" if kind in ("drop_path", DEPTH) and not self.stochastic_depth else None

    def rate(self, site: str, own: float) -> float:
        return next((rate for pattern, rate in reversed(self.rates.items()) if matches(pattern, site)), own)

    def inserted_rate(self, module: str) -> float | None:
        return next((rate for pattern, rate in reversed(self.insert.items()) if fnmatchcase(module, pattern)), None)


@dataclass
class ModelCall:
    """A call of a model, with all that its passes share."""

    model: nn.Module
    args: tuple
    kwargs: dict[str, Any]
    choice: Choice = field(default_factory=Choice)
    stream: Stream = Stream(0, 0)  # noqa: RUF009 (a tuple)
    method: str = "forward"
    select: Callable[[Any], Any] = lambda output: output
    lists_sites: bool = False  # also those that are known to stay off, which may take another pass
    serves_other_inputs: bool = False  # then only a read that is seen to run dropout is answered with True

    # The passes find these out.
    left_in_eval: set[str] | None = None  # the modules that an overridden ``train()`` leaves in eval mode
    cloned_tensors: int = 0  # see `ModelTensors`


class Read(NamedTuple):
    """One place in a model's code that reads one module's ``training`` flag."""

    module: str
    place: object


class Exported(NamedTuple):
    """For a pass that is traced, on tensors that have no values."""

    keys: Tensor  # one for each mask
    state: Mapping[int, Tensor]  # what stands for each of the model's tensors, by its id
    mask_origins: Mapping[Stream, tuple[bool, bool]]  # from a real pass


class Settings(NamedTuple):
    """What differs between the passes of one call."""

    is_training: Callable[[Read], bool]  # the answer to each read by code that we do not know
    sample: int = 0
    real_sites: Container[str] | None = None  # those that draw their masks, or None for all; others return their input
    unscaled: Container[str] = ()  # modules in which scaling by a number is left out, as hand-written masks are
    eval_norms: Container[str] = ()  # modules whose norms use their running statistics, whatever their flags say
    last: tuple[str, int] | None = None  # for sites="last": the site, and the index of its call
    batch_dims: Mapping[tuple, tuple[int, ...]] | None = None  # for consistent=True: where each mask repeats
    exported: Exported | None = None
    watches_only_randomness: bool = False  # for a larger batch: other operators run at their full speed
    expects_trial: bool = False  # if the model reads a flag, a later pass will probably be recorded instead
