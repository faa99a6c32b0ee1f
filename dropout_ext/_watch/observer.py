"""Sees every operator of a pass. It gives each dropout a key or switches it off, and leaves the rest to `Executor`."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from math import prod
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from .._core.checks import check_p, why_unsupported
from .._core.entry import RATES
from .._core.keys import checked_source, draw_key_tensor
from .._core.layout import Walk, dims_from, in_order, order_of
from .._core.primitive import OPERATORS, Primitive
from .._ops.attention import ATTENTION
from .._ops.dropconnect import DROPCONNECT
from .._ops.fold_in import FOLD_IN
from .._ops.noise import NOISE
from .._patch.kernels import DROPOUTS
from ..functional._attention import attend, why_refused
from ..functional._noise_call import add_noise
from . import recurrent
from .blame import for_the_model
from .coordinates import by_coordinates
from .executor import Executor, refuse_key
from .generators import Stream, is_default_generator
from .operators import NORMS, Operator, operator_of, tensors_in
from .thread_state import without_mode
from .visits import Visit

_CAST_INSIDE = (
    *(f"{name}_cell" for name in recurrent.RECURRENT),
    *("einsum", "tensordot", "inner", "linalg_matmul", "linalg_multi_dot"),
)
_CHANNELS_LAST = (0, 2, 3, 1)
_ANY_RATE = 0.5 - 2**-30

_signature = cache(inspect.signature)


class Observer(Executor):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.streams: dict[Stream, int] = {}  # numbered in the order of their first use
        # Whether each mask's input comes from a convolution, and whether it is older than the pass.
        self.mask_origins: dict[Stream, tuple[bool, bool]] = {}
        self._parts = count()  # numbers the masks of the running site
        self._expanded_batch_dims: tuple[int, ...] | None = None  # while a fused operator runs as its expansion

    def dispatch(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        operator, handler = _handlers.get(id(op)) or _handler_of(op)
        return handler(self, operator, args, kwargs)

    def _visit(self, kind: str, rate: float, training: bool) -> Visit:
        visit = self.visits.dropout(kind, rate, bool(training))
        if not visit.is_live:
            self.copy.check_caller()
        elif self.call.choice.sites == "last" and visit.is_on:
            if self.settings.last is None and not self._has_drawn:
                self.recorder.restart()  # all that came before is then the same in every sample
            elif self.settings.last is None:
                self.is_faithful = False
            elif self.settings.last != (visit.site, visit.call_index):
                visit.why_off = "not the last"
        return visit

    def _within(self, visit: Visit, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, self._site, self._parts = (self._site, self._parts), visit, count()
        try:
            return function(*args, **kwargs)
        finally:
            self._site, self._parts = outer

    # ---- Our operators

    def _key_of(self, own: Stream) -> Tensor:
        """A key to pass through the model's operators. Ours find its `Stream`, and any other use is refused."""
        key = torch_private.unobserved(torch.zeros, 2, dtype=torch.int64, device="cpu")
        key.dropout_ext_stream, key.tolist = own, refuse_key
        return key

    def fold_in(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        own = getattr(args[0], "dropout_ext_stream", None)
        return self.ordinary(operator, args, kwargs) if own is None else self._key_of(own.folded(int(args[1])))

    def clone(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        return args[0] if hasattr(args[0], "dropout_ext_stream") else self.ordinary(operator, args, kwargs)

    def ours(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        primitive = OPERATORS[operator.op]
        own = getattr(args[primitive.tensors], "dropout_ext_stream", None) if primitive.draws_noise else None
        if own is None or self._site is None:
            return self.ordinary(operator, args, kwargs)
        return self._keyed(self._site, primitive, primitive.complete(args), own)

    def _keyed(self, visit: Visit, primitive: Primitive, args: tuple, own: Stream, is_neutral: bool = False) -> Any:
        """Runs one of our operators with this sample's key. If ``is_neutral``, it returns a copy of its input."""
        x, at = args[0], primitive.tensors
        tensors, options, order = args[:at], args[at + 1 :], None
        if (batch_dims := self._expanded_batch_dims) is None:
            batch_dims = self._batch_dims(visit, next(self._parts), x.shape)
        if primitive is NOISE:
            kind, p, *given = options
            walk = self._walk_for(x, Walk(*given), batch_dims, visit, own)
            options, order = (kind, p, *walk), None if walk.order == given[0] else given[0]
        elif primitive is DROPCONNECT:
            if batch_dims and options[-1]:
                raise ValueError("consistent=True needs one mask for all examples: give DropConnect per_example=False")
        elif batch_dims is not None:
            self._expanded_batch_dims = batch_dims
            try:
                return self._watched(primitive.expansion, *tensors, self._key_of(own), *options)
            finally:
                self._expanded_batch_dims = None
        visit.streams.add(own)
        visit.device = "cpu" if x.is_cpu else x.device.type
        visit.elements += _mask_size(primitive, *args[:2])
        exported, index = self.settings.exported, self.streams.setdefault(own, len(self.streams))
        key = exported.keys[index] if exported else own.key(self.settings.sample)

        def compute(*args: Any) -> Any:
            if primitive is ATTENTION and not self._is_real(visit):
                return primitive(*args[:at], key, 0.0, *options[1:])
            out = args[0].clone() if is_neutral else primitive(*args[:at], key, *options)
            return out if order is None else in_order(out, order)  # the model expects the layout of its input

        operator, execute = operator_of(primitive.operator), partial(self._execute, compute=compute)
        return self.recorder.record(operator, (*tensors, None, *options), {}, execute, own)

    def _walk_for(self, x: Tensor, walk: Walk, batch_dims: tuple[int, ...] | None, visit: Visit, own: Stream) -> Walk:
        """A site's mask depends on no layout, so that a replay and the loop draw the same one.

        Feature maps are masked in the order in which convolutions run fastest.
        """
        if self.settings.exported:
            is_image, is_older = self.settings.exported.mask_origins[own]
        else:
            memory = self.origins.memory_of(self.recorder.values(x))
            is_image, is_older = self.mask_origins[own] = memory is not None and memory.is_image, memory is None
        order = _CHANNELS_LAST if is_image and x.dim() == 4 and not walk.sampled else tuple(range(x.dim()))
        walk, is_weight = Walk(order, *walk[1:]), is_older and not batch_dims
        return walk if batch_dims is None or is_weight else by_coordinates(walk, x.shape, batch_dims, visit.site)

    # ---- PyTorch's dropout

    def _drop(self, x: Tensor, part: int = 0, kind: str = "bernoulli", shared: tuple[int, ...] = ()) -> Tensor:
        """The running site's noise, or while passes are compared, a copy of ``x`` that stands for it."""
        visit: Any = self._site
        check_p(visit.rate)
        own, is_real = self.call.stream.folded(visit.number + part), self._is_real(visit)
        if hasattr(x, "placements"):  # a DTensor, each of whose shards takes its part of the mask
            self.recorder.refuse("the model has distributed tensors")
            key = torch.tensor(own.key(self.settings.sample), device="cpu")
            return add_noise(x, kind, visit.rate, shared, False, key, None) if is_real else x.clone()
        if reason := why_unsupported(x):
            raise RuntimeError(f"cannot sample the dropout of {reason} in {visit.path[-1] or 'the model'}")
        arguments = x, None, kind, float(visit.rate), order_of(x), shared, False, ()
        return self._keyed(visit, NOISE, arguments, own, not is_real)

    def dropout(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        x, p, training = args
        name = operator.name.removesuffix("_")
        if not (visit := self._visit(name, p, training)).is_on:
            return x
        kind, is_by_channel = DROPOUTS[name]
        out = self._within(visit, self._drop, x, 0, kind, dims_from(2, x.dim()) if is_by_channel else ())
        return out if name == operator.name else self._watched(x.copy_, out)

    def native_dropout(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        x, p, training = args
        visit = self._visit("dropout", p, training is not False)
        visit.operator, gain = operator.name, self._watched(torch.ones_like, x)
        if visit.is_on:
            gain = self._within(visit, self._drop, gain)
        return self._watched(lambda: (x * gain, gain != 0))

    def attention(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        named = operator.bind(args, kwargs)
        if self._site or not (visit := self._visit("attention", named["dropout_p"], True)).is_on:
            return self.ordinary(operator, (), named | {"dropout_p": 0.0})
        arguments: list[Any] = list((named | {"dropout_p": visit.rate}).values())
        if reason := why_refused(*arguments):
            raise RuntimeError(f"cannot sample {visit.site}: {reason}")
        key = self._key_of(self.call.stream.folded(visit.number))
        return self._within(visit, self._watched, attend, *arguments, source=key)

    def rnn(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        named = operator.bind(self._autocast(args), kwargs)
        visit = self._visit(operator.name, named["dropout"], named["train"] and named["num_layers"] > 1)
        # cuDNN has a backward only in training mode.
        named |= {"dropout": 0.0, "train": torch.is_grad_enabled()}
        if not visit.is_on:
            return self.ordinary(operator, (), named)

        def run_layer(layer: dict[str, Any]) -> Any:
            weights, directions = layer["params"], 1 + layer["bidirectional"]
            if weights[0].is_cuda and not (named["train"] or self.recorder.reads_sampled(weights)):
                weights = recurrent.in_one_buffer(operator.name, weights, layer["has_biases"], directions)
            return self.ordinary(operator, (), layer | {"params": weights})

        parts = count()
        drop = lambda x: without_mode(self._drop, x, next(parts))  # noqa: E731
        return self._within(visit, self._watched, recurrent.by_layers, named, drop, partial(without_mode, run_layer))

    # ---- Called at the model's own level, where operators are observed

    def insert(self, out: Any, p: float) -> Any:
        """Dropout on the first floating-point tensor in the output of the module that is running."""
        leaves, structure = torch_private.pytree.tree_flatten(out)
        at = next((i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()), None)
        if at is None:
            name = self.visits.owner
            raise ValueError(f"insert: {name} returns a {type(out).__name__} that holds no floating-point tensor")
        if (visit := self._visit("inserted", p, True)).is_on:
            leaves[at] = without_mode(self._within, visit, self._drop, leaves[at])
        return torch_private.pytree.tree_unflatten(leaves, structure)

    def function(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """One of our public functions is one site, whatever operators it calls."""
        if self._site is not None:
            return function(*args, **kwargs)
        bound = _signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        named = dict(bound.arguments)
        rate = next(name for name in RATES if name in named)
        key = "dropout_key" if "dropout_key" in named else "key"
        if isinstance(given := named[rate], Tensor):  # its value is only for the list of sites
            given = _ANY_RATE if self.settings.exported else float(given.detach().mean())
        visit = self._visit(
            "attention" if rate == "dropout_p" else function.__name__, given, named.get("training", True)
        )
        visit.operator = "dropout_ext"
        off = named | ({"training": False} if "training" in named else {rate: 0.0})
        if not visit.is_on:
            return self._within(visit, for_the_model, function, (), off)

        own = self._stream_for(visit, checked_source(named[key], named.get("generator")))
        named |= {key: self._key_of(own), "generator": None} | ({} if visit.rate == given else {rate: visit.rate})
        x = next(iter(named.values()))
        if inplace := named.get("inplace", False):
            named["inplace"] = off["inplace"] = False
        out = self._within(visit, for_the_model, function, (), named)
        if not self._is_real(visit):
            without_mode(self._within, visit, self._neutralise, out, function, off)
        return x.copy_(out) if inplace else out

    def _stream_for(self, visit: Visit, source: Tensor | torch.Generator | None) -> Stream:
        stream = self.call.stream
        if isinstance(source, Tensor):  # calls that the model gives one key share a mask, a new one for each sample
            if self.settings.exported:
                raise RuntimeError(f"{visit.site} has a key of the model's own, whose value only Python can read")
            return Stream(*source.tolist())._replace(path=None).folded((stream.seed ^ stream.offset) % 2**63)
        if source is not None and not is_default_generator(source):
            self.recorder.refuse(f"{visit.site} draws from a generator of the model's own")
            if self._is_real(visit):
                seed, offset = torch_private.unobserved(lambda: draw_key_tensor(source.device, source).tolist())
                return Stream(seed, offset, step=0, path=None)
        return stream.folded(visit.number)

    def _neutralise(self, out: Any, function: Callable[..., Any], off: dict[str, Any]) -> None:
        """Gives a site's results the values that they have in eval mode, without the record showing it."""
        values = self.recorder.values
        for result, neutral in zip(tensors_in([values(out)]), tensors_in([function(**values(off))]), strict=True):
            result.data.copy_(neutral)


def _mask_size(primitive: Primitive, x: Tensor, other: Any) -> int:
    if primitive is ATTENTION:
        return prod(x.shape[:-1]) * other.shape[-2]
    return x.numel() * (other.shape[0] if primitive is DROPCONNECT else 1)


_BY_NAME: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*DROPOUTS, *(f"{base}_" for base in DROPOUTS)], Observer.dropout),
    **dict.fromkeys(_CAST_INSIDE, Observer.cast_inside),
    **dict.fromkeys(recurrent.RECURRENT, Observer.rnn),
    **dict.fromkeys(NORMS, Observer.norm),
    "native_dropout": Observer.native_dropout,
    "scaled_dot_product_attention": Observer.attention,
    "clone": Observer.clone,
    "lift_fresh": Observer.from_python,
}
# By the id of each operator, since its hash is written in Python.
_handlers: dict[int, tuple[Operator, Callable[..., Any]]] = {}


def _handler_of(op: Any) -> tuple[Any, Callable[..., Any]]:
    if not isinstance(op, torch_private.OpOverload):
        return op, Observer.higher_order
    operator = operator_of(op)
    handler: Callable[..., Any] = Observer.random if operator.is_seeded else Observer.ordinary
    if op in OPERATORS:
        handler = Observer.fold_in if OPERATORS[op] is FOLD_IN else Observer.ours
    elif operator.is_foreign:
        handler = Observer.foreign
    return _handlers.setdefault(id(op), (operator, _BY_NAME.get(operator.name, handler)))
