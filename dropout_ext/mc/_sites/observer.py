"""Sees every operator of a pass. It gives each dropout a key or switches it off, and hands the rest to the recorder."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.checks import autocast, check_p, why_unsupported
from ..._core.entry import RATES
from ..._core.keys import check_key, position_of
from ..._core.layout import dims_from, in_order, order_of
from ..._core.primitive import OPERATORS, Primitive
from ..._ops.attention import ATTENTION
from ..._ops.dropconnect import DROPCONNECT
from ..._ops.fold_in import FOLD_IN
from ..._ops.noise import NOISE
from ..._patch.kernels import DROPOUTS
from ...functional._attention import attend, why_refused
from ...functional._noise_call import add_noise
from . import handwritten, recurrent
from .operators import NORMS, ORDINARY, Operator, operator_of, tensors_in
from .streams import Stream, draw_with
from .visits import Visit

if TYPE_CHECKING:
    from .passes import Pass

# Autocast reaches these only through the operators inside them, where a dispatch mode has switched it off.
_CAST_INSIDE = {
    *(name + suffix for name in recurrent.RECURRENT for suffix in ("", "_cell")),
    *("einsum", "tensordot", "inner", "linalg_matmul", "linalg_multi_dot"),
}
_CHANNELS_LAST = (0, 2, 3, 1)

_signature = cache(inspect.signature)


class Observer:
    def __init__(self, run: "Pass") -> None:
        self._pass, self._visits, self._origins = run, run.visits, run.origins
        self._site: Visit | None = None  # the site whose own operators are running
        self._parts = count()
        self._repeats: tuple[int, ...] = ()  # for the mask of a fused operator that is being written out

    def __call__(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, torch_private.OpOverload):
            return self._higher_order(op, args, kwargs)
        operator, handler = _handler_of(op)
        return handler(self, operator, args, kwargs)

    def _watched(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a function from inside a handler, with its operators observed too."""
        return torch_private.with_mode(self._pass.mode, function, *args, **kwargs)

    # ---- Running operators

    def _ordinary(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        recorder = self._pass.recorder
        if recorder.has_begun and not operator.is_factory and recorder.reads_sampled(args, kwargs):
            if recorder.should_decompose(operator):
                return self._watched(torch_private.decompose, operator.op, *args, **kwargs)
            return recorder.record(operator, args, kwargs, self._execute)
        return self._execute(operator, *recorder.values((args, kwargs)) if recorder.has_begun else (args, kwargs))

    def _execute(self, operator: Operator, args: tuple, kwargs: dict[str, Any], compute: Any = None) -> Any:
        """Runs an operator, or ``compute`` in its place, on real tensors."""
        run, origins = self._pass, self._origins
        inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
        if self._site and any(hasattr(x, "dropout_ext_stream") for x in inputs):
            _refuse_key()
        written = operator.written(args, kwargs) if operator.may_write else []
        for x in written:
            memory = origins.memory_of(x)
            if (memory is None or not memory.is_new) and (type(x) in ORDINARY or isinstance(x, torch.nn.Parameter)):
                run.sandbox.before_write(x)
                memory = memory or origins.claim(x, is_new=False)
        if compute is None and (run.has_drawn or run.settings.unscaled):
            compute = self._stand_in(operator, args, kwargs)
        compute = compute or operator.op
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            run.recorder.refuse("the model uses autograd inside forward")
            with run.with_autograd():
                out = compute(*args, **kwargs)
        else:
            out = compute(*args, **kwargs)
        origins.note(operator, inputs, written, out)
        return out

    def _stand_in(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Notes a hand-written mask. While passes are compared, it returns a function that leaves the mask out."""
        run, activation = self._pass, None
        if product := handwritten.product_in(operator, args, self._origins):
            visit = self._visits.mask(product.kind)
            visit.elements, run.used_draws = product.activation.numel(), run.used_draws | product.draws
            if not run.is_real(visit):
                visit.may_be_dropout, activation = handwritten.is_like_a_mask(product.mask), product.activation
        elif self._visits.path[-1] in run.settings.unscaled:
            activation = handwritten.scaled_activation(operator, args, self._origins)
        if activation is None:
            return None
        run.is_faithful = False
        kept = activation.clone()
        return lambda *args, **kwargs: operator.op(*args, **kwargs).copy_(kept)

    def _cast_inside(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        return self._ordinary(operator, self._autocast(args), kwargs)

    def _autocast(self, args: tuple) -> tuple:
        dtypes = torch_private.autocast_dtypes_outside_mode()
        if not dtypes:
            return args

        def cast(x: Tensor) -> Tensor:
            if x.device.type not in dtypes:
                return x
            with torch.autocast(x.device.type, dtypes[x.device.type]):
                return autocast(x)

        return self._watched(torch_private.pytree.tree_map_only, Tensor, cast, args)

    def _norm(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A norm that uses its running statistics in eval mode does so in every pass, whatever its flag says."""
        owner = self._visits.path[-1]
        if not args[5]:
            self._pass.eval_norms.add(owner)
        elif owner in self._pass.settings.eval_norms and args[3] is not None:
            args = (*args[:5], False, *args[6:])
        return self._ordinary(operator, args, kwargs)

    def _foreign(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Its schema may not say what it writes, nor that it draws random numbers."""
        recorder = self._pass.recorder
        if recorder.reads_sampled(args, kwargs):
            recorder.refuse(f"it gives a sampled tensor to {operator.name}, which may do more than its schema says")
        devices = {x.device for x in tensors_in((*args, *kwargs.values())) if x.is_cpu or x.is_cuda}
        before = list(map(position_of, devices))
        out = self._execute(operator, args, kwargs)
        if before != list(map(position_of, devices)):
            self._visits.draw(operator.name).may_be_dropout = True
            recorder.refuse(f"{operator.name} draws random numbers")
        return out

    def _higher_order(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._pass.recorder.refuse(f"the model calls {op.name()}")
        if op.name() == "cond":
            return self._watched(args[1] if args[0] else args[2], *args[3])
        return op(*args, **kwargs)

    # ---- Draws of the model's own

    def _note_draw(self, out: Any, kind: str, visit: Visit | None = None) -> Any:
        self._pass.has_drawn, visit = True, visit or self._visits.draw(kind)
        for x in tensors_in([out]):
            if memory := self._origins.memory_of(self._pass.recorder.values(x)):
                memory.is_activation, memory.draws = False, frozenset([(visit.site, visit.turn)])
        return out

    def _from_python(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A tensor that Python or NumPy has filled. It may share its memory with an array."""
        (x,) = args
        if x.layout is torch.strided and self._origins.memory_of(x) is None:
            self._origins.claim(x, is_new=type(x) in ORDINARY and x.untyped_storage().resizable())
            if x.numel() > 1 and self._pass.sandbox.has_drawn_in_python():
                self._note_draw(x, "array")
        return operator.op(x)

    def _random(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not operator.is_random(args, kwargs):
            return self._ordinary(operator, args, kwargs)
        run = self._pass
        if operator.with_generator is None and operator.is_composite:
            return self._watched(torch_private.decompose, operator.op, *args, **kwargs)
        visit = self._visits.draw(operator.name)
        if operator.with_generator is None or run.settings.exported_keys is not None:
            run.recorder.refuse(f"{operator.name} takes no generator")
            return self._note_draw(self._execute(operator, args, kwargs), "", visit)
        own = run.call.stream.folded(visit.number)

        def compute(*args: Any, **kwargs: Any) -> Any:
            return draw_with(own.key(run.settings.sample), operator, operator.bind(args, kwargs))

        out = run.recorder.record(operator, args, kwargs, partial(self._execute, compute=compute), own)
        if run.batch_dims(visit, 0, tensors_in([out])[0].shape):
            raise ValueError(f"consistent=True cannot give all examples one mask at {visit.site}, which draws its own")
        return self._note_draw(out, "", visit)

    # ---- Sites

    def _key_of(self, own: Stream) -> Tensor:
        """A key to pass through the model's operators. Ours find its `Stream`, and any other use is refused."""
        key = torch_private.unobserved(torch.zeros, 2, dtype=torch.int64, device="cpu")
        key.dropout_ext_stream, key.tolist = own, _refuse_key
        return key

    def _fold_in(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        own = getattr(args[0], "dropout_ext_stream", None)
        return self._ordinary(operator, args, kwargs) if own is None else self._key_of(own.folded(int(args[1])))

    def _ours(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        primitive = OPERATORS[operator.op]
        own = getattr(args[primitive.tensors], "dropout_ext_stream", None) if primitive.draws_noise else None
        if own is None:
            return self._ordinary(operator, args, kwargs)
        return self._keyed(primitive, primitive.complete(args), own)

    def _keyed(self, primitive: Primitive, args: tuple, own: Stream, is_neutral: bool = False) -> Any:
        run, at = self._pass, primitive.tensors
        batch_dims = self._repeats or run.batch_dims(self._site, next(self._parts), args[0].shape)
        order = args[4] if primitive is NOISE else None
        if primitive is NOISE:
            args = self._with_walk(args, batch_dims)
        elif batch_dims and primitive is DROPCONNECT:
            if args[-1]:
                raise ValueError("consistent=True needs one mask for all examples: give DropConnect per_example=False")
        elif batch_dims:
            self._repeats = batch_dims
            try:
                return self._watched(primitive.expansion, *args[:at], self._key_of(own), *args[at + 1 :])
            finally:
                self._repeats = ()
        if self._site:
            self._site.streams.add(own)
            self._site.device = args[0].device.type
            self._site.elements += _mask_size(primitive, *args[:2])
        args, key = (*args[:at], None, *args[at + 1 :]), run.key_for(own)

        def compute(*args: Any) -> Any:
            if primitive is ATTENTION and self._site and not run.is_real(self._site):
                return primitive(*args[:at], key, 0.0, *args[at + 2 :])
            out = args[0].clone() if is_neutral else primitive(*args[:at], key, *args[at + 1 :])
            return out if order is None or order == args[4] else in_order(out, order)  # as the model expects it

        execute = partial(self._execute, compute=compute)
        return run.recorder.record(operator_of(primitive.operator), args, {}, execute, own)

    def _with_walk(self, args: tuple, batch_dims: tuple[int, ...]) -> tuple:
        """A site's mask depends on no layout, so that every route draws the same one.

        Feature maps are masked in the order in which convolutions run fastest.
        """
        x, key, kind, p, _, shared, sampled, window = args
        memory = self._origins.memory_of(self._pass.recorder.values(x))
        is_image = memory is not None and memory.is_image and x.dim() == 4 and not sampled
        order = _CHANNELS_LAST if is_image else tuple(range(x.dim()))
        return x, key, kind, p, order, tuple(sorted({*shared, *batch_dims})), sampled, window

    def _within(self, visit: Visit, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer, self._site, self._parts = (self._site, self._parts), visit, count()
        try:
            return function(*args, **kwargs)
        finally:
            self._site, self._parts = outer

    def _drop(self, x: Tensor, part: int = 0, kind: str = "bernoulli", shared: tuple[int, ...] = ()) -> Tensor:
        """The running site's noise, or while passes are compared, a copy of ``x`` that stands for it."""
        run, visit = self._pass, self._site
        assert visit is not None
        assert visit.rate is not None
        check_p(visit.rate)
        own, is_real = run.call.stream.folded(visit.number + part), run.is_real(visit)
        if hasattr(x, "placements"):  # a DTensor, each of whose shards takes its part of the mask
            run.recorder.refuse("the model has distributed tensors")
            key = torch.tensor(own.key(run.settings.sample), device="cpu")
            return add_noise(x, kind, visit.rate, shared, False, key, None) if is_real else x.clone()
        if reason := why_unsupported(x):
            raise RuntimeError(f"cannot sample the dropout of {reason} in {visit.path[-1] or 'the model'}")
        return self._keyed(NOISE, (x, None, kind, float(visit.rate), order_of(x), shared, False, ()), own, not is_real)

    def _dropout(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        x, p, training = args
        name = operator.name.removesuffix("_")
        visit = self._pass.visit(name, p, training)
        if not visit.is_on:
            return x
        kind, is_by_channel = DROPOUTS[name]
        out = self._within(visit, self._drop, x, 0, kind, dims_from(2, x.dim()) if is_by_channel else ())
        return out if name == operator.name else self._watched(x.copy_, out)

    def _native_dropout(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        x, p, training = args
        visit = self._pass.visit("dropout", p, training is not False)
        visit.operator, gain = operator.name, self._watched(torch.ones_like, x)
        if visit.is_on:
            gain = self._within(visit, self._drop, gain)
        return self._watched(lambda: (x * gain, gain != 0))

    def insert(self, x: Tensor, p: float) -> Tensor:
        """Called from the model's own level, where operators are observed."""
        visit = self._pass.visit("inserted", p, True)
        return torch_private.without_mode(self._within, visit, self._drop, x) if visit.is_on else x

    def _attention(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        call = operator.bind(args, kwargs)
        if self._site or not (visit := self._pass.visit("attention", call["dropout_p"], True)).is_on:
            return self._ordinary(operator, (), call | {"dropout_p": 0.0})
        arguments: list[Any] = list((call | {"dropout_p": visit.rate}).values())
        if reason := why_refused(*arguments):
            raise RuntimeError(f"cannot sample {visit.site}: {reason}")
        key = self._key_of(self._pass.call.stream.folded(visit.number))
        return self._within(visit, self._watched, attend, *arguments, source=key)

    def _recurrent(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        call = operator.bind(self._autocast(args), kwargs)
        visit = self._pass.visit(operator.name, call["dropout"], call["train"] and call["num_layers"] > 1)
        # cuDNN has a backward only in training mode.
        call |= {"dropout": 0.0, "train": torch.is_grad_enabled()}
        if not visit.is_on:
            return self._ordinary(operator, (), call)

        def run_layer(layer: dict[str, Any]) -> Any:
            weights = layer["params"]
            if weights[0].is_cuda and not (call["train"] or self._pass.recorder.reads_sampled(weights, {})):
                weights = recurrent.in_one_buffer(
                    operator.name, weights, layer["has_biases"], 1 + layer["bidirectional"]
                )
            return self._ordinary(operator, (), layer | {"params": weights})

        parts, outside = count(), torch_private.without_mode
        drop = lambda x: outside(self._drop, x, next(parts))  # noqa: E731
        return self._within(visit, self._watched, recurrent.by_layers, call, drop, partial(outside, run_layer))

    def function(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """One of our public functions is one site, whatever operators it calls."""
        if self._site is not None:
            return function(*args, **kwargs)
        bound = _signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        call, run = dict(bound.arguments), self._pass
        rate = next(name for name in RATES if name in call)
        key = "dropout_key" if "dropout_key" in call else "key"
        kind = "attention" if rate == "dropout_p" else function.__name__
        given = call[rate]
        given = float(given.detach().mean()) if isinstance(given, Tensor) else given
        visit = run.visit(kind, given, call.get("training", True))
        visit.operator = "dropout_ext"
        off = call | ({"training": False} if "training" in call else {rate: 0.0})
        if not visit.is_on:
            return self._within(visit, function, **off)

        own = run.call.stream.folded(visit.number)
        if call[key] is not None:
            # Calls that the model gives one key still share a mask, but a new one for each sample.
            check_key(call[key])
            if run.settings.exported_keys is not None:
                raise RuntimeError(f"{visit.site} has a key of the model's own, whose value only Python can read")
            own = Stream(*call[key].tolist()).folded((run.call.stream.seed ^ run.call.stream.offset) % 2**63)
        call |= {key: self._key_of(own), "generator": None} | ({} if visit.rate == given else {rate: visit.rate})
        x = next(iter(call.values()))
        if inplace := call.get("inplace", False):
            call["inplace"] = off["inplace"] = False
        out = self._within(visit, function, **call)
        if not run.is_real(visit):
            torch_private.without_mode(self._within, visit, self._neutralise, out, function, off)
        return x.copy_(out) if inplace else out

    def _neutralise(self, out: Any, function: Callable[..., Any], off: dict[str, Any]) -> None:
        """Gives a site's results the values that they have in eval mode, without the record showing it."""
        values = self._pass.recorder.values
        for result, neutral in zip(tensors_in([values(out)]), tensors_in([function(**values(off))]), strict=True):
            result.data.copy_(neutral)


def _refuse_key() -> NoReturn:
    raise RuntimeError("during a Monte Carlo prediction, a key has no value that an ordinary operator could read")


def _mask_size(primitive: Primitive, x: Tensor, other: Any) -> int:
    if primitive is ATTENTION:
        return prod(x.shape[:-1]) * other.shape[-2]
    return x.numel() * (other.shape[0] if primitive is DROPCONNECT else 1)


@cache
def _handler_of(op: Any) -> tuple[Operator, Callable[..., Any]]:
    operator = operator_of(op)
    name = operator.name
    by_name = {
        **dict.fromkeys([*DROPOUTS, *(f"{base}_" for base in DROPOUTS)], Observer._dropout),
        **dict.fromkeys(_CAST_INSIDE, Observer._cast_inside),
        **dict.fromkeys(recurrent.RECURRENT, Observer._recurrent),
        **dict.fromkeys(NORMS, Observer._norm),
        "native_dropout": Observer._native_dropout,
        "scaled_dot_product_attention": Observer._attention,
        "lift_fresh": Observer._from_python,
    }
    if name in by_name:
        return operator, by_name[name]
    if op in OPERATORS:
        return operator, Observer._fold_in if OPERATORS[op] is FOLD_IN else Observer._ours
    if operator.is_foreign:
        return operator, Observer._foreign
    return operator, Observer._random if operator.is_seeded else Observer._ordinary
