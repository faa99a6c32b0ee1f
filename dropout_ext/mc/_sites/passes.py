"""One forward pass of a model, which leaves the model and its inputs as they were."""

import copy
import threading
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import torch_private
from ..._core.keys import Key
from ...functional._overridable import observer
from .._sampling.recorder import Recorder
from .inputs import copy_of_tensor, map_inputs
from .memory import Origins
from .observer import Observer
from .sandbox import Sandbox
from .streams import Stream
from .visits import Choice, Read, Visit, Visits, matches

# Stands for whatever an overridden ``train()`` does besides setting flags.
TRAIN_METHOD = Read("", "train()")

DROPOUT_LAYERS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout),
    *(nn.MultiheadAttention, nn.RNN, nn.LSTM, nn.GRU),
    *(nn.TransformerEncoderLayer, nn.TransformerEncoder),  # in eval mode these take a fused path that skips dropout
)
_NEED_EVAL = nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm1d, nn.RReLU
# The answer for code that is known to use the flag for dropout alone, or never for dropout. No pass has to test it.
_KNOWN_READERS = {
    **{layer.forward.__code__: True for layer in DROPOUT_LAYERS},
    **{layer.forward.__code__: False for layer in _NEED_EVAL},
}


@dataclass
class Call:
    """A call of a model, with all that its passes share."""

    model: nn.Module
    args: tuple
    kwargs: dict[str, Any]
    choice: Choice = field(default_factory=Choice)
    stream: Stream = Stream(0, 0)  # noqa: RUF009 (a tuple)
    method: str = "forward"
    select: Callable[[Any], Any] = lambda output: output

    def on(self, args: tuple, kwargs: dict[str, Any]) -> "Call":
        """The same call on other inputs."""
        other = copy.copy(self)
        other.args, other.kwargs = args, kwargs
        return other

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        return dict(self.model.named_modules())

    @cached_property
    def left_in_eval(self) -> set[str] | None:
        """The modules that ``model.train()`` leaves in eval mode, or None if no module overrides that method."""
        if all(type(m).train is nn.Module.train and "train" not in vars(m) for m in self.modules.values()):
            return None
        trial = Pass(self, Settings())
        try:
            return trial.sandboxed(lambda: {name for name, m in self.model.train().named_modules() if not m.training})
        except NotImplementedError:  # an exported program has one mode
            return None


class _Everything:
    def __contains__(self, _: object) -> bool:
        return True


EVERY_SITE = _Everything()


@dataclass(frozen=True)
class Settings:
    """What differs between the passes of one call."""

    is_training: Callable[[Read], bool] = lambda read: False  # the answer to each read by code that we do not know
    sample: int = 0
    real: Container[str] = ()  # the sites that draw this sample's masks; the others return their input
    records: bool = False
    unscaled: Container[str] = ()  # modules in which scaling by a number is left out, as hand-written masks are
    eval_norms: Container[str] = ()
    last: tuple[str, int] | None = None  # for sites="last", once it is known
    batch_dims: Mapping[tuple, tuple[int, ...]] | None = None  # for consistent=True: where each mask repeats
    exported_keys: Tensor | None = None  # for export: a key for each mask


class Pass:
    def __init__(self, call: Call, settings: Settings) -> None:
        self.call, self.settings = call, settings
        self.visits, self.origins = Visits(call.modules, call.choice), Origins()
        self.recorder = Recorder(self.origins, settings.records)
        self.sandbox = Sandbox(call.modules, self._answer)
        self._observer = Observer(self)
        self.mode = torch_private.mode_for(self._observer)

        self.reads: dict[Read, bool] = {}  # by code that we do not know, with their answers
        self.eval_norms: set[str] = set()
        self.mask_shapes: dict[tuple, torch.Size] = {}
        self.used_draws: set[tuple[str, int]] = set()
        self.has_drawn = self.has_drawn_in_python = self.has_written = False
        self.is_faithful = True  # False once an operator of the model's own has been left out
        self.streams: dict[Stream, int] = {}  # numbered in the order of their first use
        self._in_other_thread: str | None = None

    def _answer(self, module: str, frame: FrameType) -> bool:
        if module in self._left_in_eval:
            return False
        known = _KNOWN_READERS.get(frame.f_code)
        if known is None and frame.f_globals.get("__name__", "").startswith("dropout_ext.modules."):
            known = True
        return self._ask(Read(module, (frame.f_code, frame.f_lasti))) if known is None else known

    def _ask(self, read: Read) -> bool:
        answer = self.reads[read] = self.settings.is_training(read)
        if answer:
            self.visits.cause = read
        return answer

    def _wrap_call(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        visits, thread = self.visits, self.sandbox.thread
        inserted = self.call.choice.inserted_rate(name) if self.call.choice.insert else None

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                self._in_other_thread = name
                return call(*args, **kwargs)
            visits.enter(name)
            try:
                out = call(*args, **kwargs)
                return out if inserted is None else self._with_dropout(name, out, inserted)
            finally:
                visits.leave()

        return wrapped

    def _with_dropout(self, name: str, out: Any, p: float) -> Any:
        """Dropout on the first floating-point tensor in a module's output."""
        leaves, structure = torch_private.pytree.tree_flatten(out)
        at = next((i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()), None)
        if at is None:
            raise ValueError(f"insert: {name} returns a {type(out).__name__} that holds no floating-point tensor")
        leaves[at] = self._observer.insert(leaves[at], p)
        return torch_private.pytree.tree_unflatten(leaves, structure)

    # ---- What the observer asks

    def visit(self, kind: str, rate: float, training: bool) -> Visit:
        visit = self.visits.dropout(kind, rate, bool(training))
        if self.call.choice.sites == "last" and visit.is_on:
            if self.settings.last is None and not self.has_drawn:
                self.recorder.restart()  # all that came before is then the same in every sample
            elif self.settings.last is None:
                self.is_faithful = False
            elif self.settings.last != (visit.site, visit.turn):
                visit.why_off = "not the last"
        return visit

    def is_real(self, visit: Visit) -> bool:
        return visit.site in self.settings.real

    def key_for(self, own: Stream) -> Key:
        keys = self.settings.exported_keys
        index = self.streams.setdefault(own, len(self.streams))
        return own.key(self.settings.sample) if keys is None else keys[index]

    def batch_dims(self, visit: Visit | None, part: int, shape: torch.Size) -> tuple[int, ...]:
        """Notes the shape of a mask, and returns the dimensions along which it has to repeat."""
        if visit is None:
            return ()
        self.mask_shapes[place := (visit.site, visit.turn, part)] = shape
        if self.settings.batch_dims is None:
            return ()
        if place not in self.settings.batch_dims:
            raise ValueError(f"consistent=True needs every example to reach the same sites, but some skip {visit.site}")
        return self.settings.batch_dims[place]

    def with_autograd(self) -> Any:
        return self._thread_state.with_autograd()

    # ---- Running

    def sandboxed(self, function: Callable[[], Any]) -> Any:
        self._thread_state, outer = torch_private.ThreadState(), observer.call

        def clean_up() -> None:
            observer.call = outer
            self._thread_state.restore()
            self.recorder.finish()
            torch_private.unobserved(self.sandbox.close)

        # Ctrl-C can come at any point, the clean-up included. It interrupts only one of the two.
        try:
            try:
                torch_private.unobserved(self.sandbox.open, self._wrap_call)
                observer.call = self._observer.function
                return self._thread_state.watch(self.mode, function)
            finally:
                clean_up()
        finally:
            clean_up()
            del self._observer, self.mode, self.sandbox  # cycles, which would keep the pass's tensors alive

    def _prepare_model(self) -> None:
        call = self.call
        if call.left_in_eval is not None:
            call.model.train(self._ask(TRAIN_METHOD))
        for name in self.sandbox.scripted:
            module = call.modules[name]
            place = Read(name, getattr(module, "original_name", name))
            module.training = name not in self._left_in_eval and self._ask(place)
        for name, module in call.modules.items() if call.choice.rates else ():
            # With a rate of 0 it would not call dropout at all.
            if isinstance(module, nn.MultiheadAttention) and any(
                matches(p, f"{name}:dropout") for p in call.choice.rates
            ):
                module.dropout = call.choice.rate(f"{name}:dropout", module.dropout)
        self.sandbox.is_running = True

    def _forward(self) -> None:
        call, recorder = self.call, self.recorder
        self._prepare_model()
        args, kwargs = map_inputs((call.args, call.kwargs), self._own_copy)
        method = torch_private.eager_call(call.model) if call.method == "forward" else getattr(call.model, call.method)
        output = call.select(method(*args, **kwargs))
        self.sandbox.is_running = False
        self.has_drawn_in_python, self.has_written = self.sandbox.has_drawn_in_python(), self.sandbox.has_written
        self.leaves, self.structure = torch_private.pytree.tree_flatten(output, is_leaf=_is_plain_list)
        torch_private.without_mode(self._keep_outputs, recorder)

    def _own_copy(self, x: Tensor) -> Tensor:
        copy = copy_of_tensor(x)
        if memory := self.origins.memory_of(copy):
            memory.is_activation = True
        return copy.requires_grad_() if x.requires_grad and self.settings.exported_keys is None else copy

    def _keep_outputs(self, recorder: Recorder) -> None:
        self.operands = [recorder.operand(x) for x in self.outputs] if self.settings.records else []
        self.makers = [getattr(self.origins.memory_of(recorder.values(x)), "maker", "") for x in self.outputs]
        # What the sandbox is about to put back may be among the outputs.
        keep = Tensor.clone if self.has_written else Tensor.detach
        self.leaves = [keep(recorder.values(x)) if isinstance(x, Tensor) else x for x in self.leaves]

    def run(self) -> "Pass":
        self._left_in_eval = self.call.left_in_eval or ()
        self.sandboxed(self._forward)
        self.recorder.check_nothing_escaped()
        if name := self._in_other_thread:
            raise RuntimeError(f"{name} ran in another thread, where its dropout cannot be sampled")
        return self

    @property
    def outputs(self) -> list[Tensor]:
        return [x for x in self.leaves if isinstance(x, Tensor)]


def _is_plain_list(value: Any) -> bool:
    """A list of numbers or strings is one value, whose length may differ between samples."""
    return type(value) is list and all(isinstance(x, (int, float, str)) or _is_plain_list(x) for x in value)
