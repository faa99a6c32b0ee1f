"""The mechanism that turns the declaration of an operator into its two routes and all its rules.

A plain call runs its plan directly. Any other call goes through PyTorch's dispatcher as a registered operator, so that
compilers, transforms and dispatch modes see it. Both routes draw the same key, run the same plan, and record the same
autograd node.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from . import stream, torch_private
from .entry import Entry, Plan
from .flops import teach_flop_counters
from .keys import check_key, check_key_has_value, key_tensor, library
from .node import recorder_of
from .plain import is_plain

Run = Callable[..., Any]

# Every operator, by the name that the dispatcher gives it.
OPERATORS: dict[Any, "Primitive"] = {}
# Called whenever an operator meets fake tensors, which every compiler makes it do before it generates any code.
ON_FAKE: list[Callable[[], None]] = []


def batch_first(x: Tensor, dim: int | None, size: int) -> Tensor:
    """For batching rules: ``x`` with its batch dimension in front, expanded if it has none."""
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


class Primitive:
    """An operator. A subclass declares it, and its one instance is called with the arguments of the schema.

    The schema lists tensors, then ``key`` if the operator draws noise, then options. In the key's place a caller may
    pass a key by value, or a generator (None for the default one) from which to draw it.

    A subclass has to give `plan` and `fake`. Then it gives either all its rules (`vjp`, `jvp` and `batch`), or an
    `expansion` that stands in for the whole operator under vmap and wherever it lacks a derivative.
    """

    schema: ClassVar[str]
    # For an operator that gives `saved`: the outputs that have no gradient, by position.
    constant_outputs: ClassVar[tuple[int, ...]] = ()
    # For the same: whether `vjp` takes None for the gradient of an output that was not used, instead of zeros.
    takes_missing_grads: ClassVar[bool] = False

    def plan(self, *arguments: Any, **_: Any) -> Run:
        """Checks real tensors, and returns a function that computes the result of any call with their signature.

        That function takes the same arguments, with a key that a kernel can read. It must hold on to no tensor.
        """
        raise NotImplementedError

    def fake(self, *arguments: Any, **_: Any) -> Any:
        """Empty outputs with the shapes, strides and dtypes of the real ones."""
        raise NotImplementedError

    def flops(self, *arguments: Any, **_: Any) -> int:
        """What PyTorch's FLOP counter should add. It counts only matmuls."""
        return 0

    def expansion(self, *arguments: Any, **_: Any) -> Any:
        """The same result from operators that have all their rules."""
        raise NotImplementedError(f"{self.name} has no rule for this transform")

    def reference(self, *arguments: Any) -> Any:
        """The expansion, laid out as `fake` promises. It is what `plan` returns where there is no kernel."""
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
        """The outputs' tangents, from those of the tensors before the key. Without `saved`, it gets no tensors."""
        raise NotImplementedError

    def batch(self, size: int, dims: Sequence[int | None], *arguments: Any, **_: Any) -> Any:
        """The outputs, batch first, for ``size`` calls whose arguments are stacked along ``dims``."""
        if self.gives("expansion"):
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
        self._has_vjp, self._has_jvp = self.gives("vjp"), self.gives("jvp")
        self._record = recorder_of(self)
        self.direct, self.untracked = self.entry_for(self._plan_call), self.entry_for(self.plan_without_autograd)

        def completed(method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *given: method(*self.complete(given))

        library.impl(self.name, completed(self.untracked.enter), "CompositeExplicitAutograd")
        library.impl(self.name, completed(self.entry_for(self._at_autograd).enter), "Autograd")
        torch.library.register_fake(self.operator, completed(self._checked_fake), lib=library)
        if self.gives("expansion"):
            for key in ("FuncTorchBatched", "Batched"):  # `is_grads_batched` has a vmap of its own
                library.impl(self.name, completed(self.expansion), key)
        else:
            torch.library.register_vmap(self.operator, self._at_vmap, lib=library)

    def gives(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Primitive, method)

    def complete(self, given: Sequence[Any]) -> tuple:
        """The dispatcher's arguments as a caller passes them: with the defaults that it drops, and tuples for lists."""
        return tuple([tuple(x) if type(x) is list else x for x in (*given, *self._defaults[len(given) :])])

    def __call__(self, *arguments: Any) -> Any:
        return self._dispatch(*arguments) if is_dynamo_compiling() else self.direct.enter(*arguments)

    def entry_for(self, planner: Callable[..., Any]) -> Entry:
        return Entry(planner, self.argument_names, self.tensors if self.draws_noise else -1)

    def as_plan(self, run: Run, arguments: Sequence[Any], record: Run | None = None) -> Plan:
        if self.draws_noise and isinstance(key := arguments[self.tensors], Tensor):
            is_sampled = dict(zip(self.argument_names, arguments, strict=True)).get("sampled", False)
            check_key(key, arguments[0].shape[:is_sampled])
        return Plan(run, record, self.tensors, self._all_tensors, self.draws_noise)

    def plan_without_autograd(self, *arguments: Any) -> Plan:
        return self.as_plan(self.plan(*arguments), arguments)

    def _plan_plain_call(self, *arguments: Any) -> Plan:
        if not self.is_tracked(arguments):
            return self.plan_without_autograd(*arguments)
        if not self._has_vjp:
            return self.as_plan(self.expansion, arguments)
        return self.as_plan(self.plan(*arguments), arguments, self._record)

    def _plan_call(self, *arguments: Any) -> Any:
        if is_plain(*arguments[: self._all_tensors]):
            return self._plan_plain_call(*arguments)
        if self.gives("flops"):
            teach_flop_counters(getattr(torch.ops.dropout_ext, self.name), self.flops)
        return self._dispatch(*arguments)

    def _dispatch(self, *arguments: Any) -> Any:
        if not self.draws_noise:
            return self.operator(*arguments)
        at = self.tensors
        return self.operator(*arguments[:at], key_tensor(arguments[0], arguments[at]), *arguments[at + 1 :])

    def is_tracked(self, arguments: Sequence[Any]) -> bool:
        return is_grad_enabled() and any(x is not None and x.requires_grad for x in arguments[: self.tensors])

    def _checked_fake(self, *arguments: Any) -> Any:
        """One meta tensor among real ones brings the whole call here."""
        for hook in ON_FAKE:
            hook()
        if len(devices := {x.device for x in arguments[: self.tensors] if x is not None}) > 1:
            raise ValueError(
                f"{self.name} needs its tensors on one device, but they are on {sorted(map(str, devices))}"
            )
        if self.draws_noise:
            check_key_has_value(arguments[self.tensors], arguments[0])
        return self.fake(*arguments)

    def _at_autograd(self, *arguments: Any) -> Any:
        at = self.tensors
        if is_plain(*arguments[: self._all_tensors]):  # as in a compiled graph, which is spared a second dispatch
            return self._plan_plain_call(*arguments)
        tracked, tangents = self.is_tracked(arguments), torch_private.inside_forward_ad() and at > 0
        if (tracked and not self._has_vjp) or (tangents and not self._has_jvp):
            return self.expansion(*arguments)
        if not (tracked or tangents):
            with torch_private.below_autograd():
                return self.operator(*arguments)

        # A Function turns both kinds of autograd off, but the outer levels of torch.func still have to record.
        backward, forward = is_grad_enabled(), torch_private.is_forward_grad_enabled()

        def redispatch(*arguments: Any) -> Any:
            modes = torch.set_grad_enabled(backward), torch_private.set_forward_grad_enabled(forward)
            with modes[0], modes[1], torch_private.below_autograd():
                return self.operator(*arguments)

        rest = (arguments[at].clone(), *arguments[at + 1 :]) if self.draws_noise else arguments[at:]
        return torch_private.apply_at_this_level(self._record, (redispatch, *rest), *arguments[:at])

    def _at_vmap(self, info: Any, dims: Sequence[Any], *given: Any) -> tuple[Any, Any]:
        arguments = self.complete(given)
        dims = [dims[i] if isinstance(x, Tensor) else None for i, x in enumerate(arguments)]
        out = self.batch(info.batch_size, dims, *arguments)
        return out, 0 if isinstance(out, Tensor) else (0,) * len(out)
