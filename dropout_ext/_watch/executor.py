"""Runs the operators of a pass that are no dropout site, and follows the model's own random draws."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._core import torch_private
from .._core.checks import autocast
from .._core.keys import position_of
from . import handwritten
from .blame import for_the_model
from .call import ModelCall, Settings
from .generators import is_default_generator
from .memory import Origins
from .model_copy import ModelCopy
from .operators import USES_BATCH_STATISTICS, Operator, storage_of, tensors_in
from .recorder import Recorder
from .thread_state import ThreadState, autocast_dtypes, with_mode
from .visits import Visit, Visits


def refuse_key() -> NoReturn:
    raise RuntimeError("during a Monte Carlo prediction, a key has no value that an ordinary operator could read")


class Executor:
    """Each method that takes an `Operator` handles one kind of them, from inside the dispatch mode."""

    mode: Any
    thread_state: ThreadState

    def __init__(self, call: ModelCall, settings: Settings, copy: ModelCopy, recorder: type[Recorder]) -> None:
        self.call, self.settings, self.copy = call, settings, copy
        self.visits, self.origins = Visits(copy.modules, call.choice), Origins()
        self.recorder = recorder(self.origins)
        self.eval_norms: set[str] = set()  # the modules whose norms have used running statistics
        self.mask_shapes: dict[tuple, torch.Size] = {}  # by site, index of the call and part
        self.used_draws: dict[tuple[str, int], str] = {}  # the kind of mask that each of the model's draws became
        self.is_faithful = True  # False if the record is not that of a sample
        self._has_drawn = False
        self._site: Visit | None = None  # the site whose own operators are running

    def _watched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function from inside a handler, with its operators observed too."""
        return with_mode(self.mode, function, *args, **kwargs)

    def _decomposed(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        return with_mode(self.mode, for_the_model, partial(torch_private.decompose, operator.op), args, kwargs)

    def _is_real(self, visit: Visit) -> bool:
        return self.settings.real_sites is None or visit.site in self.settings.real_sites

    def _batch_dims(self, visit: Visit, part: int, shape: torch.Size) -> tuple[int, ...] | None:
        """Notes the shape of a mask. With consistent=True, it returns the dimensions along which that has to repeat."""
        self.mask_shapes[place := (visit.site, visit.call_index, part)] = shape
        try:
            return None if self.settings.batch_dims is None else self.settings.batch_dims[place]
        except KeyError:
            message = f"consistent=True needs every example to reach the same sites, but some skip {visit.site}"
            raise ValueError(message) from None

    def ordinary(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        if not (recorder.has_begun and recorder.reads_sampled((*args, *kwargs.values()) if kwargs else args)):
            return self._execute(operator, args, kwargs)
        if operator.is_factory:
            return self._execute(operator, *recorder.values((args, kwargs)))
        if recorder.should_decompose(operator):
            return self._decomposed(operator, args, kwargs)
        return recorder.record(operator, args, kwargs, self._execute)

    def _execute(self, operator: Operator, args: tuple, kwargs: dict[str, Any], compute: Any = None) -> Any:
        """Runs an operator, or ``compute`` in its place, on real tensors."""
        inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
        if self._site and any(hasattr(x, "dropout_ext_stream") for x in inputs):
            refuse_key()
        written = operator.written(args, kwargs) if operator.may_write else ()
        for x in written:
            if self.origins.memory_of(x) is None:
                if not self.copy.tensors.before_write(x) and storage_of(x) is not None:
                    self.recorder.refuse("it writes to a tensor that belongs neither to it nor to its inputs")
                self.origins.claim(x, is_new=False)
        if compute is None and (self._has_drawn or self.settings.unscaled):
            compute = self._without_own_mask(operator, args)
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            self.recorder.refuse("the model uses autograd inside forward")
            with self.thread_state.with_autograd():
                out = for_the_model(compute or operator.run, args, kwargs)
        else:
            out = for_the_model(compute or operator.run, args, kwargs)
        self.origins.note(operator, inputs, written, out)
        return out

    def _without_own_mask(self, operator: Operator, args: tuple) -> Callable[..., Any] | None:
        """Notes a hand-written mask. While passes are compared, it returns a function that leaves the mask out."""
        activation = None
        if product := handwritten.product_in(operator, args, self.origins):
            visit = self.visits.mask(kind := product.kind(self.used_draws))
            visit.elements = product.mask_elements(self.used_draws)
            self.used_draws |= dict.fromkeys(product.draws, kind)
            if not self._is_real(visit):
                visit.may_be_dropout, activation = handwritten.is_like_a_mask(product.mask), product.activation
        elif self.visits.owner in self.settings.unscaled:
            activation = handwritten.scaled_activation(operator, args, self.origins)
        if activation is None:
            return None
        self.is_faithful, kept = False, activation.clone()
        return lambda *args, **kwargs: operator.op(*args, **kwargs).copy_(kept)

    def cast_inside(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Autocast reaches such an operator only through those inside it, where a dispatch mode has switched it off."""
        return self.ordinary(operator, self._autocast(args), kwargs)

    def _autocast(self, args: tuple) -> tuple:
        if not (dtypes := autocast_dtypes()):
            return args

        def cast(x: Tensor) -> Tensor:
            if x.device.type not in dtypes:
                return x
            with torch.autocast(x.device.type, dtypes[x.device.type]):
                return autocast(x)

        return self._watched(torch_private.pytree.tree_map_only, Tensor, cast, args)

    def norm(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A norm that uses its running statistics in eval mode does so in every pass, whatever its flag says."""
        if not args[USES_BATCH_STATISTICS]:
            self.eval_norms.add(self.visits.owner)
        elif self.visits.owner in self.settings.eval_norms and operator.written(args, kwargs):
            args = (*args[:USES_BATCH_STATISTICS], False, *args[USES_BATCH_STATISTICS + 1 :])
        return self.ordinary(operator, args, kwargs)

    def foreign(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """An operator from an extension. Its schema may not say what it writes, nor that it draws random numbers."""
        if self.recorder.reads_sampled(values := (*args, *kwargs.values())):
            self.recorder.refuse(
                f"it gives a sampled tensor to {operator.name}, which may do more than its schema says"
            )
        devices = {x.device for x in tensors_in(values) if x.is_cpu or x.is_cuda}
        before = list(map(position_of, devices))
        out = self._execute(operator, args, kwargs)
        if before != list(map(position_of, devices)):
            self.visits.draw(operator.name).may_be_dropout = True
            self.recorder.refuse(f"{operator.name} draws random numbers")
        return out

    def higher_order(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.recorder.refuse(f"the model calls {op.name()}")
        if op.name() != "cond":
            return for_the_model(op, args, kwargs)
        condition, if_true, if_false, operands = args
        return self._watched(for_the_model, if_true if condition else if_false, operands, {})

    def _note_draw(self, out: Any, visit: Visit) -> Any:
        self._has_drawn = True
        for x in tensors_in([out]):
            if memory := self.origins.memory_of(self.recorder.values(x)):
                memory.is_activation, memory.draws = False, frozenset([(visit.site, visit.call_index)])
        return out

    def from_python(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A tensor that Python or NumPy has filled. It may share its memory with an array."""
        (x,) = args
        if (storage := storage_of(x)) is not None and self.origins.memory_of(x) is None:
            self.origins.claim(x, is_new=storage.resizable())
            if x.numel() > 1 and self.copy.python_generators.what_drew():
                self._note_draw(x, self.visits.draw("array"))
        return operator.run(x)

    def random(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """An operator that draws from the default generator gets a stream of its own instead."""
        if not operator.is_random(named := operator.bind(args, kwargs)):
            return self.ordinary(operator, args, kwargs)
        if operator.with_generator is None and operator.is_composite:
            return self._decomposed(operator, args, kwargs)
        visit, has_own_generator = self.visits.draw(operator.name), not is_default_generator(named.get("generator"))
        if has_own_generator or operator.with_generator is None or self.settings.exported:
            reason = "draws from a generator of the model's own" if has_own_generator else "takes no generator"
            self.recorder.refuse(f"{operator.name} {reason}")
            out = self._execute(operator, args, kwargs)
        else:
            own = self.call.stream.folded(visit.number)

            def compute(*args: Any, **kwargs: Any) -> Any:
                return for_the_model(own.draw, (self.settings.sample, operator, operator.bind(args, kwargs)), {})

            out = self.recorder.record(operator, args, kwargs, partial(self._execute, compute=compute), own)
        if self._batch_dims(visit, 0, tensors_in([out])[0].shape):
            raise ValueError(f"consistent=True cannot give all examples one mask at {visit.site}, which draws its own")
        return self._note_draw(out, visit)
