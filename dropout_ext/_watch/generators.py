"""The random numbers of a pass: our streams, and the generators that a model may use besides."""

import inspect
import random
import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from .._core.keys import folded_key, signed
from .operators import Operator, tensors_in


class Stream(NamedTuple):
    """The masks of one call of one site. Sample s has the key (seed, offset + s * step)."""

    seed: int
    offset: int
    step: int = 1
    # The numbers that were folded into the prediction's stream to give this one. None if it comes from the model's key.
    path: tuple[int, ...] | None = ()

    def key(self, sample: int) -> list[int]:
        return [self.seed, signed(self.offset + sample * self.step)]

    def folded(self, n: int) -> "Stream":
        seed, offset = folded_key(self.seed, self.offset, n)
        return Stream(seed, offset, self.step, None if self.path is None else (*self.path, n))

    def generator(self, sample: int, device: Any) -> torch.Generator:
        return torch.Generator(device).manual_seed(sum(self.key(sample)) % 2**64)

    def draw(self, sample: int, operator: Operator, named: dict[str, Any]) -> Any:
        """Runs any random operator on this sample's generator."""
        device = named.get("device") or next((x.device for x in tensors_in(named.values())), "cpu")
        return operator.with_generator(**named | {"generator": self.generator(sample, device)})


def key_at(root: Stream, path: tuple[int, ...], sample: int) -> list[int]:
    """The key of a sample in the stream with this path from ``root``."""
    seed, offset, _, _ = root
    for n in path:
        seed, offset = folded_key(seed, offset, n)
    return [seed, signed(offset + sample)]


def is_default_generator(generator: torch.Generator | None) -> bool:
    return generator is None or any(generator is x for x in (torch.default_generator, *torch.cuda.default_generators))


def _python_generator_types() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    return random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ())


def is_python_generator(cls: type) -> bool:
    return issubclass(cls, _python_generator_types())


def _state_of(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return not isinstance(generator, random.SystemRandom) and generator.getstate()
    state = generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state
    return [x.tobytes() if hasattr(x, "tobytes") else x for x in (*state.pop("state").values(), *state.values())]


def _code_of(*functions: Any) -> frozenset[CodeType]:
    return frozenset(inspect.unwrap(function).__code__ for function in functions)


# These seed or rewind a default generator of PyTorch's. `fork_rng` and the functions for all GPUs call them.
SEEDING = _code_of(
    *(torch.manual_seed, torch.seed, torch.set_rng_state),
    *(torch.cuda.manual_seed, torch.cuda.manual_seed_all, torch.cuda.set_rng_state),
)
# Through these, Python's and NumPy's new generators get their seeds from the system.
ENTROPY = _code_of(random.SystemRandom.getrandbits, random.SystemRandom.random, random.Random.seed)


class PythonGenerators:
    """Notices when a pass takes random numbers from Python or NumPy, which no operator shows."""

    def __init__(self, held: list[Any], scopes: Iterable[dict[str, Any]]) -> None:
        """``scopes`` has the global variables of the files that define the model."""
        kinds, numpy = set(_python_generator_types()), sys.modules.get("numpy.random")
        self._all = [random, *([numpy] if numpy else ()), *held]
        for values in (list(scope.values()) for scope in scopes):
            if not kinds.isdisjoint(map(type, values)):
                self._all += [x for x in values if type(x) in kinds]
        self._states = list(map(_state_of, self._all))
        self._made_one: str | None = None

    def on_entropy(self, frame: FrameType, line: str) -> None:
        if frame.f_locals.get("a") is None:  # the argument of `Random.seed`
            self._made_one = f"it seeds a generator from the system's randomness{line}"

    def what_drew(self) -> str | None:
        """None if the pass has drawn nothing so far."""
        has_moved = list(map(_state_of, self._all)) != self._states
        return self._made_one or ("Python's or NumPy's generator moves while it runs" if has_moved else None)
