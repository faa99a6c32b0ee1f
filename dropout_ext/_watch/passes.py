"""One forward pass of a copy of the model, and what it showed."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from .._core import torch_private
from ..functional._overridable import observer as function_observer
from ..modules._base import LeafModule
from .blame import for_the_model, user_line
from .call import ModelCall, Read, Settings
from .generators import SEEDING, Stream
from .model_copy import ModelCopy, ModelTensors, RunAgain, TrainingFlags
from .observer import Observer
from .recorder import Recorder
from .thread_state import ThreadState, mode_for, without_mode
from .unwatched import unwatched, watched
from .visits import Visit

# Stands for whatever an overridden ``train()`` does besides setting flags.
_TRAIN_METHOD = Read("", "train()")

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
_OUR_MODULES = LeafModule.__module__.rpartition(".")[0] + "."
# These functions, by file and name, use the flag for stochastic depth alone.
_DEPTH_READERS = (
    ("torchvision.ops.stochastic_depth", "StochasticDepth.forward"),
    ("timm.layers.drop", "DropPath.forward"),
)


@dataclass(frozen=True)
class Pass:
    """What one pass showed. If the model raised, it has the error, and what was seen until then."""

    error: Exception | None
    leaves: list[Any]  # of the output
    structure: Any
    makers: list[str]  # the operator that made each tensor of the output
    visits: list[Visit]
    reads: dict[Read, bool]  # by code that we do not know, with their answers
    last_true: Read | None
    called: set[str]  # the modules that ran
    eval_norms: set[str]
    mask_shapes: dict[tuple, torch.Size]
    used_draws: dict[tuple[str, int], str]
    streams: dict[Stream, int]
    mask_origins: dict[Stream, tuple[bool, bool]]
    python_draws: str | None  # how the model drew from Python or NumPy, if it did
    tensors: ModelTensors
    recorder: Any
    has_record: bool  # whether the recorder saw all that a sample does, even if it then refused

    @property
    def outputs(self) -> list[Tensor]:
        return [x for x in self.leaves if isinstance(x, Tensor)]


def run_pass(call: ModelCall, settings: Settings, recorder: type[Recorder] = Recorder) -> Pass:
    while True:
        try:
            return _Run(call, settings, recorder).result()
        except RunAgain:
            continue


def training_visits(call: ModelCall) -> list[Visit]:
    """Each dropout call of a pass in train mode."""
    result = run_pass(call, Settings(lambda read: True))
    if result.error:
        raise result.error
    return [visit for visit in result.visits if visit.is_live and visit.is_dropout]


def _is_plain_list(value: Any) -> bool:
    """A list of numbers or strings is one value, whose length may differ between samples."""
    return type(value) is list and all(isinstance(x, (int, float, str)) or _is_plain_list(x) for x in value)


class _Run:
    def __init__(self, call: ModelCall, settings: Settings, recorder: type[Recorder]) -> None:
        self._call, self._settings, self._thread = call, settings, threading.get_ident()
        self._copy = ModelCopy(call, settings.sample, settings.exported)
        self._observer = Observer(call, settings, self._copy, recorder)
        self._reads: dict[Read, bool] = {}
        self._refusal: RuntimeError | None = None  # raised at the end, since the model might catch it
        choice = call.choice
        self._skips_depth = isinstance(choice.sites, str) and not (
            choice.stochastic_depth or choice.rates or call.lists_sites
        )

    def _answer(self, module: str, frame: FrameType) -> bool:
        if module in (self._call.left_in_eval or ()):
            return False
        if (known := _KNOWN_READERS.get(frame.f_code)) is not None:
            return known
        file = frame.f_globals.get("__name__", "")
        if self._skips_depth and (file, frame.f_code.co_qualname) in _DEPTH_READERS:
            return False
        return file.startswith(_OUR_MODULES) or self._ask(Read(module, (frame.f_code, frame.f_lasti)))

    def _ask(self, read: Read) -> bool:
        observer = self._observer
        answer = self._reads[read] = self._settings.is_training(read)
        if answer:
            observer.visits.cause = read
        elif self._settings.expects_trial and observer.recorder.has_begun:
            observer.recorder.finish()
            observer.is_faithful = False
        return answer

    def _on_seeding(self, frame: FrameType) -> None:
        if frame.f_code not in SEEDING:
            return self._copy.python_generators.on_entropy(frame, user_line())
        self._refusal = RuntimeError(
            f"the model seeds or rewinds PyTorch's generator with {frame.f_code.co_name}(){user_line()}. Each sample "
            "has masks of its own, which cannot follow that. For fixed noise, pass generator= to the call that draws it"
        )
        raise self._refusal

    def _at_model_level(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For the observer's methods that the model's code calls, which expect their operators to be watched."""
        return partial(watched, function) if self._settings.watches_only_randomness else function

    def _call_module(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            self._refusal = RuntimeError(f"{name} ran in another thread, where its dropout cannot be sampled")
            return call(*args, **kwargs)
        visits, choice = self._observer.visits, self._call.choice
        visits.called.add(name)
        visits.stack.append((name, []))
        try:
            out = for_the_model(call, args, kwargs)
            if choice.insert and (p := choice.inserted_rate(name)) is not None:
                return self._at_model_level(self._observer.insert)(out, p)
            return out
        finally:
            visits.stack.pop()

    def _run_train_method(self) -> None:
        """Setting the flags is left to `TrainingFlags`, but an overridden ``train()`` may do more."""
        call, model, modules = self._call, self._copy.model, self._copy.modules
        if all(type(x).train is nn.Module.train and "train" not in vars(x) for x in modules.values()):
            return
        if call.left_in_eval is None:
            try:
                model.train()
            except NotImplementedError:  # an exported program has one mode
                return
            call.left_in_eval = {name for name, module in modules.items() if not module.training}
        for_the_model(model.train, (self._ask(_TRAIN_METHOD),), {})

    def _forward(self, flags: TrainingFlags) -> tuple[list[Any], Any, list[str]]:
        call, copy, origins = self._call, self._copy, self._observer.origins
        for x in copy.tensors.clones:
            origins.claim(x, is_new=False).is_activation = x.dim() > 1
        for x in copy.inputs.values():
            origins.claim(x).is_activation = True
        torch_private.unobserved(self._observer.recorder.take_inputs, copy.inputs)
        copy.inputs.clear()
        self._run_train_method()
        for name, module in copy.modules.items():
            table = vars(module)
            if "training" in table:
                flags.take_over(name, table)
            elif isinstance(module, torch.jit.ScriptModule):  # which reads its flag in C++
                module.training = name not in (call.left_in_eval or ()) and self._ask(Read(name, module.original_name))
            if name:
                table[torch_private.CALL_OVERRIDE] = partial(self._call_module, name, torch_private.eager_call(module))
            if call.choice.rates and isinstance(module, nn.MultiheadAttention):  # with a rate of 0 it calls no dropout
                module.dropout = call.choice.rate(f"{name}:dropout", module.dropout)
        method = torch_private.eager_call(copy.model) if call.method == "forward" else getattr(copy.model, call.method)
        if self._settings.watches_only_randomness:
            method = partial(unwatched, self._observer.thread_state, method)
        output = copy.select(for_the_model(method, copy.args, copy.kwargs))
        return without_mode(self._flattened, output)

    def _flattened(self, output: Any) -> tuple[list[Any], Any, list[str]]:
        leaves, structure = torch_private.pytree.tree_flatten(output, is_leaf=_is_plain_list)
        recorder, origins = self._observer.recorder, self._observer.origins
        recorder.set_outputs([x for x in leaves if isinstance(x, Tensor)])
        leaves = [recorder.values(x).detach() if isinstance(x, Tensor) else x for x in leaves]
        return leaves, structure, [getattr(origins.memory_of(x), "maker", "") for x in leaves if isinstance(x, Tensor)]

    def _watched_forward(self) -> tuple[list[Any], Any, list[str]]:
        observer, flags, outer = self._observer, TrainingFlags(self._answer), function_observer.call
        observer.mode = mode_for(observer.dispatch)
        state = observer.thread_state = ThreadState(self._on_seeding)

        def clean_up() -> None:
            function_observer.call = outer
            state.restore()
            observer.recorder.finish()

        # Ctrl-C may interrupt the clean-up, so that runs twice.
        try:
            try:
                function_observer.call = self._at_model_level(observer.function)
                return state.watch(observer.mode, partial(self._forward, flags))
            finally:
                clean_up()
        finally:
            clean_up()
            # Reference cycles would keep the pass's tensors alive until the next garbage collection.
            flags.release()
            for module in self._copy.modules.values():
                vars(module).pop(torch_private.CALL_OVERRIDE, None)
            del observer.mode, observer.thread_state

    def result(self) -> Pass:
        observer, error = self._observer, None
        try:
            leaves, structure, makers = self._watched_forward()
        except Exception as raised:
            if isinstance(raised, SystemError) and isinstance(raised.__cause__, KeyboardInterrupt):
                raise raised.__cause__ from None  # how CPython reports Ctrl-C during the lookup of a flag
            leaves, structure, makers, error = [], None, [], raised
        if self._refusal:
            raise self._refusal
        observer.recorder.check(error)
        return Pass(
            error=error,
            leaves=leaves,
            structure=structure,
            makers=makers,
            visits=observer.visits.all,
            reads=self._reads,
            last_true=observer.visits.cause,
            called=observer.visits.called,
            eval_norms=observer.eval_norms,
            mask_shapes=observer.mask_shapes,
            used_draws=observer.used_draws,
            streams=observer.streams,
            mask_origins=observer.mask_origins,
            python_draws=self._copy.python_generators.what_drew(),
            tensors=self._copy.tensors,
            recorder=observer.recorder,
            has_record=observer.is_faithful and type(observer.recorder) is not Recorder,
        )
