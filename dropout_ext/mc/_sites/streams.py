"""The random numbers of one site, for every sample."""

from typing import Any, NamedTuple

import torch

from ..._core import stream
from ..._core.keys import signed
from .operators import Operator, tensors_in


class Stream(NamedTuple):
    """The masks of one call of one site. Sample s has the key (seed, offset + s)."""

    seed: int
    offset: int

    def key(self, sample: int) -> list[int]:
        return [self.seed, signed(self.offset + sample)]

    def folded(self, n: int) -> "Stream":
        return Stream(*map(signed, stream.folded(self.seed, self.offset, n)))


def draw_with(key: list[int], operator: Operator, call: dict[str, Any]) -> Any:
    """Any random operator, on a generator of its own that the key seeds."""
    device = call.get("device") or next((x.device for x in tensors_in(call.values())), "cpu")
    return operator.with_generator(**call | {"generator": torch.Generator(device).manual_seed(sum(key) % 2**64)})
