"""The mechanism that turns the declaration of an operator into its two routes and all its rules.

A *plain* call, on ordinary tensors with nothing watching, launches the kernel directly. Any other call goes through
PyTorch's dispatcher as a registered operator, so that compilers, transforms and dispatch modes see it. Both routes
draw the same key, run the same `launch`, and record the same autograd node.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from . import stream, torch_private
from .checks import check_storage
from .keys import draw_key, draw_key_tensor, key_beside, library
from .torch_private import is_plain, is_plain_tensor

# Every operator, by the name that the dispatcher gives it.
OPERATORS: dict[Any, "Primitive"] = {}
KEPT_WHOLE: list[Callable[..., Any]] = [draw_key_tensor]
# Called whenever an operator meets fake tensors, which every compiler makes it do before it generates any code.
ON_FAKE: list[Callable[[], None]] = []


def kept_whole[Whole: Callable[..., Any]](function: Whole) -> Whole:
    """Makes Dynamo put calls of the function in its graph without looking inside. Ask `is_compiled` before each."""
    KEPT_WHOLE.append(function)
    return function


def is_recorded_for_export() -> bool:
    # Dynamo runs this function instead of tracing it. In torch 2.11 it would trace `is_exporting` as always true.
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def prepare_dynamo() -> None:
    if is_dynamo_compiling():
        from . import dynamo  # noqa: F401 (Dynamo runs the import as it traces)


def is_exported() -> bool:
    """Whether the call is being recorded for a program that should run where this library is not installed."""
    prepare_dynamo()
    return is_recorded_for_export()


def is_compiled() -> bool:
    """Whether ``torch.compile`` is tracing the call."""
    return is_dynamo_compiling() and not is_exported()


def key_tensor(x: Tensor, source: Any) -> Tensor:
    """The key of a call on ``x`` that is not plain."""
    if isinstance(source, list):
        return torch.tensor(source, device="cpu")
    if not isinstance(source, Tensor):
        return draw_key_tensor(x.device, source, is_compiled())
    if source.is_meta and not x.is_meta:
        raise ValueError(f"key is on meta, so it has no value, but x is on {x.device}")
    return source


def batch_first(x: Tensor, dim: int | None, size: int) -> Tensor:
    """For batching rules: ``x`` with its batch dimension in front, expanded if it has none."""
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


class Primitive:
    """An operator. A subclass declares it, and its one instance is called with the arguments of the schema.

    The schema lists tensors, then ``key`` if the operator draws noise, then options. In the key's place a caller may
    pass a key by value, or a generator (None for the default one) from which to draw it.

    A subclass has to give `launch` and `fake`. Then it gives either all its rules (`vjp`, `jvp` and `batch`), or an
    `expansion` that stands in for the whole operator under vmap and wherever it lacks a derivative.
    """

    schema: ClassVar[str]
    # The outputs that have no gradient, by position.
    constant_outputs: ClassVar[tuple[int, ...]] = ()
    # Whether `vjp` takes None for the gradient of an output that was not used, instead of zeros.
    takes_missing_grads: ClassVar[bool] = False

    def launch(self, *arguments: Any, **_: Any) -> Any:
        """Checks real tensors and runs the kernel on them. The key may be a list, and there is no autograd."""
        raise NotImplementedError

    def fake(self, *arguments: Any, **_: Any) -> Any:
        """Empty outputs with the shapes, strides and dtypes of the real ones."""
        raise NotImplementedError

    def expansion(self, *arguments: Any, **_: Any) -> Any:
        """The same result from operators that have all their rules."""
        raise NotImplementedError(f"{self.name} has no rule for this transform")

    def reference(self, *arguments: Any) -> Any:
        """The expansion, laid out as `fake` promises. It is what `launch` returns where there is no kernel."""
        outputs, values = self.fake(*arguments), self.expansion(*arguments)
        if isinstance(outputs, Tensor):
            return outputs.copy_(values)
        return tuple(output.copy_(value) for output, value in zip(outputs, values, strict=True))

    def saved(self, needs: Sequence[bool], out: Any, *arguments: Any, **_: Any) -> tuple[Tensor | None, ...]:
        """The inputs and outputs that `vjp` needs for the wanted gradients. The key is always kept."""
        return ()

    def vjp(self, needs: Sequence[bool], saved: Any, grads: Any, *key_and_options: Any, **_: Any) -> tuple:
        """The gradient of each tensor before the key. It calls operators, so it finds its own route."""
        raise NotImplementedError

    def jvp(self, tangents: Any, *arguments: Any, **_: Any) -> Any:
        """The outputs' tangents, from those of the tensors before the key."""
        raise NotImplementedError

    def batch(self, size: int, dims: Sequence[int | None], *arguments: Any, **_: Any) -> Any:
        """The outputs, batch first, for ``size`` calls whose arguments are stacked along ``dims``."""
        if self._gives("expansion"):
            return torch.vmap(self.expansion, tuple(dims))(*arguments)
        # An empty batch gets one call on zeros, for the shapes of the results.
        entries = [
            [each] * max(size, 1) if dim is None else each.unbind(dim) if size else [each.sum(dim)]
            for each, dim in zip(arguments, dims, strict=True)
        ]
        results = [self(*entry) for entry in zip(*entries, strict=True)]
        if isinstance(results[0], Tensor):
            return torch.stack(results)[:size]
        return tuple(torch.stack(parts)[:size] for parts in zip(*results, strict=True))

    def over_samples(self, count: int, dims: Sequence[int | None], *arguments: Any, **_: Any) -> Any:
        """`batch` for consecutive Monte Carlo samples, given the key of the first."""
        at, values, dims = self.tensors, list(arguments), list(dims)
        values[at], dims[at] = stream.sample_keys(key_tensor(values[0], values[at]), count), 0
        return self.batch(count, dims, *values)

    def __init__(self) -> None:
        self.name = self.schema.partition("(")[0]
        library.define(self.schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.operator = getattr(torch.ops.dropout_ext, self.name).default
        OPERATORS[self.operator] = self
        arguments = torch_private.schema_of(self.operator).arguments
        self.argument_names = [argument.name for argument in arguments]
        self._defaults = [argument.default_value for argument in arguments]
        self._all_tensors = sum("Tensor" in str(argument.type) for argument in arguments)
        # How many tensors come before the key, and may have gradients.
        self.tensors = self.argument_names.index("key") if "key" in self.argument_names else self._all_tensors
        self.draws_noise = 0 < self.tensors < self._all_tensors
        self._has_vjp, self._has_jvp = self._gives("vjp"), self._gives("jvp")
        self._record = _function_of(self)

        def completed(method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *given: method(*self.complete(given))

        library.impl(self.name, completed(self._checked_launch), "CompositeExplicitAutograd")
        library.impl(self.name, completed(self._at_autograd), "Autograd")
        torch.library.register_fake(self.operator, completed(self._checked_fake), lib=library)
        if self._gives("expansion"):
            for key in ("FuncTorchBatched", "Batched"):  # `is_grads_batched` has a vmap of its own
                library.impl(self.name, completed(self.expansion), key)
        else:
            torch.library.register_vmap(self.operator, self._at_vmap, lib=library)

    def _gives(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Primitive, method)

    def complete(self, given: Sequence[Any]) -> tuple:
        """The dispatcher's arguments as a caller passes them: with the defaults that it drops, and tuples for lists."""
        return tuple([tuple(x) if type(x) is list else x for x in (*given, *self._defaults[len(given) :])])

    def __call__(self, *arguments: Any) -> Any:
        at, first = self.tensors, arguments[0]
        source = arguments[at]
        plain = is_plain(first)
        for other in arguments[1 : self._all_tensors]:
            plain = plain and (not isinstance(other, Tensor) or is_plain_tensor(other))
        if not plain:
            if self.draws_noise:
                return self.operator(*arguments[:at], key_tensor(first, source), *arguments[at + 1 :])
            return self.operator(*arguments)
        if self.draws_noise and type(source) is not list:
            if not isinstance(source, Tensor):
                source = draw_key(first, source)
            elif source.dim() == 1 and source.is_cpu:
                source = key_beside(first, source)
            elif self._is_tracked(arguments):
                source = source.clone()  # the caller may overwrite it before backward
            arguments = *arguments[:at], source, *arguments[at + 1 :]
        return self.directly(*arguments)

    def directly(self, *arguments: Any) -> Any:
        """The plain route, for a caller who has found the call to be plain and has a key that will not change."""
        if not self._is_tracked(arguments):
            return self._checked_launch(*arguments)
        if not self._has_vjp:
            return self.expansion(*arguments)
        return self._record(self._checked_launch, arguments[self.tensors :], *arguments[: self.tensors])

    def _is_tracked(self, arguments: Sequence[Any]) -> bool:
        if is_grad_enabled():
            for x in arguments[: self.tensors]:
                if x is not None and x.requires_grad:
                    return True
        return False

    def _checked_launch(self, *arguments: Any) -> Any:
        check_storage(*arguments[: self.tensors])
        return self.launch(*arguments)

    def _checked_fake(self, *arguments: Any) -> Any:
        """One meta tensor among real ones brings the whole call here."""
        for hook in ON_FAKE:
            hook()
        if len(devices := {x.device for x in arguments[: self.tensors] if x is not None}) > 1:
            raise ValueError(
                f"{self.name} needs its tensors on one device, but they are on {sorted(map(str, devices))}"
            )
        return self.fake(*arguments)

    def _at_autograd(self, *arguments: Any) -> Any:
        at = self.tensors
        tracked, tangents = self._is_tracked(arguments), torch_private.inside_forward_ad() and at > 0
        if (tracked and not self._has_vjp) or (tangents and not self._has_jvp):
            return self.expansion(*arguments)
        if not (tracked or tangents):
            # Compiled graphs come this way, and are spared a second trip through the dispatcher.
            if is_plain(arguments[0]) and all(is_plain_tensor(x) for x in arguments[1:] if isinstance(x, Tensor)):
                return self._checked_launch(*arguments)
            with torch_private.below_autograd():
                return self.operator(*arguments)

        # A Function turns both kinds of autograd off, but the outer levels of torch.func still have to record.
        backward, forward = is_grad_enabled(), torch_private.is_forward_grad_enabled()

        def redispatch(*arguments: Any) -> Any:
            modes = torch.set_grad_enabled(backward), torch_private.set_forward_grad_enabled(forward)
            with modes[0], modes[1], torch_private.below_autograd():
                return self.operator(*arguments)

        rest = (arguments[at].clone(), *arguments[at + 1 :]) if self.draws_noise else arguments[at:]
        return torch_private.apply_at_this_level(self._record, redispatch, rest, *arguments[:at])

    def _at_vmap(self, info: Any, dims: Sequence[Any], *given: Any) -> tuple[Any, Any]:
        arguments = self.complete(given)
        dims = [dims[i] if isinstance(x, Tensor) else None for i, x in enumerate(arguments)]
        out = self.batch(info.batch_size, dims, *arguments)
        return out, 0 if isinstance(out, Tensor) else (0,) * len(out)


def _function_of(primitive: Primitive) -> Callable[..., Any]:
    """The ``apply`` of the autograd Function of both routes.

    The key is an attribute of its node and not a saved tensor, so that ``checkpoint`` counts the same saved tensors
    whether the key came by value or not.
    """
    saves, has_jvp, constant = primitive._gives("saved"), primitive._has_jvp, primitive.constant_outputs

    def forward(ctx: Any, run: Callable[..., Any], rest: tuple, *tensors: Tensor | None) -> Any:
        out = run(*tensors, *rest)
        ctx.rest = rest
        if saves:
            ctx.save_for_backward(*primitive.saved(ctx.needs_input_grad[2:], out, *tensors, *rest))
        if has_jvp and torch_private.inside_forward_ad():
            ctx.save_for_forward(*tensors)
        if primitive.takes_missing_grads:
            ctx.set_materialize_grads(False)
        if constant:
            ctx.mark_non_differentiable(*[out[index] for index in constant])
        return out

    def backward(ctx: Any, *grads: Tensor) -> tuple:
        return (
            None,
            None,
            *primitive.vjp(ctx.needs_input_grad[2:], ctx.saved_tensors if saves else (), grads, *ctx.rest),
        )

    def jvp(ctx: Any, _run: None, _rest: None, *tangents: Tensor | None) -> Any:
        # A Function turns forward AD off here too, which would leave an outer `jvp` with zeros.
        with torch_private.set_forward_grad_enabled(True):
            primals = [x if x is None else torch.autograd.forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
            return primitive.jvp(tangents, *primals, *ctx.rest)

    name = "DropoutExt" + primitive.name.title().replace("_", "")
    return torch_private.one_level_function(name, forward=forward, backward=backward, jvp=jvp)
