"""One forward pass of a model, which leaves the model as it was."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._pytree import tree_flatten

from ._interception import Interception
from ._state import SavedState
from ._tape import Tape
from ._trail import Switches, Trail


class Inputs(NamedTuple):
    """A call of a model."""

    model: nn.Module
    modules: dict[str, nn.Module]
    args: tuple
    kwargs: dict[str, Any]
    select: Callable[[Any], Any]  # picks from the model's output


class Pass:
    def __init__(self, inputs: Inputs, switches: Switches, key: list[int], sample: int) -> None:
        self.inputs, self._switches, self.key, self.sample = inputs, switches, key, sample
        self.tape, self.trail = Tape(), Trail(inputs.modules, switches)

    def run(self, audit: bool = False) -> "Pass":
        """With ``audit``, it also notes which of the model's tensors the pass changed."""
        model, modules, args, kwargs, select = self.inputs
        state = SavedState(modules, (args, kwargs))
        with ExitStack() as stack:
            stack.callback(state.restore)
            state.set_flags(self._switches.training)
            stack.enter_context(register_module_forward_pre_hook(self.trail.enter))
            stack.enter_context(register_module_forward_hook(self.trail.leave))
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                if any(name.endswith("._orig_mod") for name in modules):
                    stack.enter_context(warnings.catch_warnings())
                    warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")
            with Interception(self.trail, self.tape, state, self.key, self.sample).active():
                output = select(model(*args, **kwargs))
            if name := self.trail.in_other_thread:
                raise RuntimeError(f"{name} ran in another thread, where its dropout cannot be sampled")

            self.leaves, self.structure = tree_flatten(output)
            self.slots = [self.tape.slot(x) for x in self.outputs]
            self.changed = state.changed() if audit else set()
            if state.overwritten:
                # What is about to be put back may be among the outputs, or the tape's constants.
                self.leaves = [x.clone() if isinstance(x, Tensor) else x for x in self.leaves]
                for x, _ in state.overwritten.values():
                    self.tape.freeze(x)
        return self

    @property
    def outputs(self) -> list[Tensor]:
        return [x for x in self.leaves if isinstance(x, Tensor)]
