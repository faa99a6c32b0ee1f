"""``dropout(softmax(scale * query @ k.mT + mask)) @ v``, without the weights of shape (..., L, S) in memory.

``query`` has shape (..., H, L, E), ``k`` (..., G, S, E) and ``v`` (..., G, S, Ev), where G divides H and the other
leading dimensions are equal or absent. ``mask`` broadcasts to the weights. Dropout's mask is that of the noise operator
on the weights in row-major order. If ``sampled``, dimension 0 counts Monte Carlo samples, each with its own key.

The second output, ``stats``, has for each query its highest score and ``1 / sum(exp(score - highest))``. One logarithm
of the sum would not do: beside a mask value such as -1e9 it is lost in rounding, and the gradients come out wrong.
After those two comes the query's output before it is rounded. Backward reads that copy, since it subtracts nearly equal
numbers that are made from it, and since the caller may edit the output in place.

The kernels are called as ``attention(tensors, key, threshold, gain, causal, scale, sampled)``, with the tensors in the
order of csrc/attention_call.h. Only the CPU has both. Triton has ``attention_alone``, for calls that need no backward.
Without a kernel the operators work on a block of queries at a time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import check_supported, sum_dtype, without_autocast
from .._core.entry import Plan
from .._core.keys import Key
from .._core.layout import Dims, allocator, in_order, order_of
from .._core.noise_kinds import noise_of
from .._core.plain import is_plain
from .._core.primitive import Primitive, Run, batch_first
from ..backends import kernel_for
from .noise import NOISE

# Without a kernel, a block of queries has about this many weights.
_WEIGHTS_PER_BLOCK = 2**24

_OPTIONS = "Tensor key, float p, bool causal, float? scale, int[] order, bool sampled"


class Options(NamedTuple):
    """The arguments that follow the tensors in both operators."""

    key: Key
    p: float
    causal: bool
    scale: float | None  # None is 1 / sqrt(E)
    order: Dims  # of the dimensions in the memory of the results; the last stays innermost
    sampled: bool

    def scale_for(self, query: Tensor) -> float:
        return (query.shape[-1] or 1) ** -0.5 if self.scale is None else self.scale


class _WrittenOut:
    """Attention in plain PyTorch, in float32 or wider, for all queries or for those in ``rows``."""

    def __init__(
        self, query: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, rows: slice | None = None
    ) -> None:
        self.options, self.scale, self.window = options, options.scale_for(query), tuple[int, ...]()
        first = 0
        if rows is not None:
            first = rows.start
            self.window = (*query.shape[:-1], k.shape[-2], *[0] * (query.dim() - 2), first, 0)
            query, mask = query[..., rows, :], mask if mask is None else _mask_rows(mask, rows)
        self.query, self.k, self.v = (x.to(sum_dtype(query.dtype)) for x in (query, k, v))
        self.query = self.query * self.scale

        self.scores = self._by_head(self._by_group(self.query) @ self.k.mT)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -math.inf)
        if options.causal:
            future = torch.full(self.scores.shape[-2:], -math.inf, device=query.device).triu(first + 1)
            mask = future if mask is None else mask + future
        # A query that sees nothing would get NaN from softmax. It attends to everything, and is then set to zero.
        self.is_blind: Tensor | None = None
        if mask is not None:
            self.is_blind = mask.isneginf().all(-1, keepdim=True)
            self.scores = self.scores + mask.masked_fill(self.is_blind, 0)
        self.weights = self.scores.softmax(-1)

    def _zero_if_blind(self, x: Tensor) -> Tensor:
        return x if self.is_blind is None else x.masked_fill(self.is_blind, 0)

    def _by_group(self, x: Tensor) -> Tensor:
        """The heads that share one of k become more rows of one head, so that k and v need not be repeated."""
        if x.shape[:-2] == self.k.shape[:-2]:
            return x
        return x.reshape(*self.k.shape[:-2], x.shape[-3] // self.k.shape[-3] * x.shape[-2], x.shape[-1])

    def _by_head(self, x: Tensor) -> Tensor:
        return x.reshape(*self.query.shape[:-1], x.shape[-1])

    def _dropout(self, x: Tensor) -> Tensor:
        key, p, *_, sampled = self.options
        return NOISE(x, key, "bernoulli", p, tuple(range(x.dim())), (), sampled, self.window) if p else x

    def outputs(self) -> tuple[Tensor, Tensor]:
        out = self._by_head(self._by_group(self._dropout(self.weights)) @ self.v)
        # The weight of the highest score is 1 / sum(exp(score - highest)).
        stats = [x.detach().amax(-1) if x.shape[-1] else x.detach().sum(-1) for x in (self.scores, self.weights)]
        return self._zero_if_blind(out), self._zero_if_blind(torch.cat([torch.stack(stats, -1), out.detach()], -1))

    def gradients(self, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Those of the query, of k, of v and of the scores."""
        grad_out = self._by_group(self._zero_if_blind(grad_out.to(self.v.dtype)))
        grad_v = self._by_group(self._dropout(self.weights)).mT @ grad_out
        products = self.weights * self._dropout(self._by_head(grad_out @ self.v.mT))
        grad_scores = products - self.weights * products.sum(-1, keepdim=True)
        grouped = self._by_group(grad_scores)
        return (
            self._by_head(grouped @ self.k) * self.scale,
            grouped.mT @ self._by_group(self.query),
            grad_v,
            grad_scores,
        )


def _mask_rows(mask: Tensor, rows: slice) -> Tensor:
    return mask[..., rows, :] if mask.dim() >= 2 and mask.shape[-2] != 1 else mask


def _blocks_of_queries(query: Tensor, k: Tensor) -> Iterator[slice]:
    step = max(_WEIGHTS_PER_BLOCK // max(math.prod(query.shape[:-2]) * k.shape[-2], 1), 1)
    return (slice(first, first + step) for first in range(0, query.shape[-2], step))


def _empty(x: Tensor, shape: Sequence[int], order: Dims) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _kernel_for(name: str, query: Tensor, v: Tensor, options: Options) -> Callable[..., None] | None:
    """A function of ``(tensors, key, p)``, or None if plain PyTorch has to do the work."""
    check_supported(query)
    noise_of("bernoulli", options.p)
    if not (query.numel() and v.numel()) or (kernel := kernel_for(name, query.device)) is None:
        return None
    settings = options.causal, options.scale_for(query), options.sampled

    def run(tensors: tuple, key: Key, p: float) -> None:
        noise = noise_of("bernoulli", p)
        kernel.run(tensors, key, noise.threshold, noise.gain_z, *settings)

    return run


def _parts_of(stats: Tensor) -> tuple[Tensor, ...]:
    """The two numbers of each query, and its output."""
    return stats.split_with_sizes((2, stats.shape[-1] - 2), -1)


def _order_of_gradients(query: Tensor) -> Dims:
    """The query's, so that the gradient of heads that were split from one tensor needs no copy."""
    order = order_of(query)
    return order if order[-1] == len(order) - 1 else tuple(range(len(order)))


def _products(query: Tensor, k: Tensor, width: int) -> int:
    return 2 * math.prod(query.shape[:-1]) * k.shape[-2] * width


class Attention(Primitive):
    schema = f"attention(Tensor query, Tensor k, Tensor v, Tensor? mask, {_OPTIONS}) -> (Tensor, Tensor)"
    constant_outputs = (1,)
    takes_missing_grads = True

    def plan(self, query: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any, alone: bool = False) -> Run:
        """With ``alone`` there will be no backward, so ``stats`` lacks the output."""
        options, rows, columns = Options(*rest), query.shape[:-1], 2 if alone else 2 + v.shape[-1]
        kernel = _kernel_for("attention", query, v, options)
        if alone and not kernel and query.dim() <= 5 and query.itemsize <= 4 and max(k.shape[-1], v.shape[-1]) <= 256:
            kernel = _kernel_for("attention_alone", query, v, options)
        empty_out = allocator(query, (*rows, v.shape[-1]), query.dtype, options.order)
        empty_stats = allocator(query, (*rows, columns), sum_dtype(query.dtype))

        def run(query: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key: Key, p: float, *rest: Any) -> tuple:
            out, stats = empty_out(), empty_stats()
            if kernel:
                kernel((query, k, v, mask, out, *((stats, None) if alone else _parts_of(stats))), key, p)
                return out, stats
            k, v, options = k.to(stats.dtype), v.to(stats.dtype), Options(key, p, *rest)
            with torch.no_grad(), without_autocast(query):
                for rows in _blocks_of_queries(query, k):
                    out[..., rows, :], block = _WrittenOut(query, k, v, mask, options, rows).outputs()
                    stats[..., rows, :] = block[..., :columns]
            return out, stats

        return run

    def plan_alone(self, *arguments: Any) -> Plan:
        return self.as_plan(self.plan(*arguments, alone=True), arguments)

    def fake(self, query: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        rows = query.shape[:-1]
        out = _empty(query, (*rows, v.shape[-1]), Options(*rest).order)
        return out, query.new_empty((*rows, 2 + v.shape[-1]), dtype=sum_dtype(query.dtype))

    def flops(self, query: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> int:
        return _products(query, k, k.shape[-1] + v.shape[-1])

    def expansion(self, query: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        options = Options(*rest)
        with without_autocast(query):
            out, stats = _WrittenOut(query, k, v, mask, options).outputs()
        return in_order(out.to(query.dtype), options.order), stats

    def saved(self, needs: Sequence[bool], outputs: tuple[Tensor, Tensor], *arguments: Any) -> tuple:
        return *arguments[:4], outputs[1]

    def vjp(self, needs: Sequence[bool], saved: tuple, grads: tuple[Tensor | None, None], *rest: Any) -> tuple:
        if grads[0] is None:
            return (None,) * len(needs)
        *first, _, sampled = rest
        gradients = ATTENTION_BACKWARD(*saved, grads[0], *first, _order_of_gradients(saved[0]), sampled, tuple(needs))
        return tuple(gradient if is_needed else None for gradient, is_needed in zip(gradients, needs, strict=True))

    def over_samples(
        self, count: int, dims: Sequence[Any], query: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any
    ) -> Any:
        """One launch. A tensor that all samples share is expanded, which copies nothing."""
        options = Options(*rest)
        if options.sampled:
            return super().over_samples(count, dims, query, k, v, mask, *rest)
        query, k, v = (batch_first(x, dim, count) for x, dim in zip((query, k, v), dims, strict=False))
        if mask is not None and dims[3] is not None:
            mask = mask.movedim(dims[3], 0)[(slice(None), *[None] * (query.dim() - mask.dim()))]
        order = (0, *[dim + 1 for dim in options.order])
        arguments = query, k, v, mask, *options._replace(order=order, sampled=True)
        is_alone = is_plain(*arguments) and not self.is_tracked(arguments)
        return ATTENTION_ALONE.enter(*arguments) if is_alone else self(*arguments)


class AttentionBackward(Primitive):
    """The gradients of the query, k, v and the mask. Those that ``needs`` does not ask for are empty."""

    schema = (
        "attention_backward(Tensor query, Tensor k, Tensor v, Tensor? mask, Tensor stats, Tensor grad_out, "
        f"{_OPTIONS}, bool[] needs) -> (Tensor, Tensor, Tensor, Tensor)"
    )

    def plan(self, query: Tensor, k: Tensor, v: Tensor, mask: Any, *rest: Any) -> Run:
        _stats, _grad_out, *given, needs = rest
        options, needs_mask = Options(*given), needs[3]
        kernel, nothing = _kernel_for("attention_backward", query, v, options), allocator(query, (0,), query.dtype)
        empties = [
            allocator(x, x.shape, x.dtype, options.order) if is_needed else nothing
            for x, is_needed in zip((query, k, v), needs, strict=False)
        ]

        def run(query: Tensor, k: Tensor, v: Tensor, mask: Any, stats: Tensor, grad_out: Tensor, *rest: Any) -> tuple:
            options, results = Options(*rest[:-1]), [empty() for empty in empties]
            wanted = [result if is_needed else None for result, is_needed in zip(results, needs, strict=False)]
            sums = self._sums_for_mask(mask, query, k) if needs_mask else None
            if kernel:
                kernel((query, k, v, mask, None, *_parts_of(stats), grad_out, *wanted, sums), options.key, options.p)
            else:
                with torch.no_grad(), without_autocast(query):
                    self._by_blocks(query, k, v, mask, grad_out, options, wanted, sums)
            if sums is None:
                return *results, mask.new_zeros(mask.shape) if needs_mask else nothing()
            return *results, sums.sum_to_size(mask.shape).to(mask.dtype)

        return run

    def flops(self, query: Tensor, k: Tensor, v: Tensor, *rest: Any, **__: Any) -> int:
        """As PyTorch's own backward would count, which does not compute the weights again."""
        of_query, of_k, of_v, of_mask = rest[-1]
        return _products(query, k, k.shape[-1] * (of_query + of_k) + v.shape[-1] * (of_v + (of_query | of_k | of_mask)))

    @staticmethod
    def _sums_for_mask(mask: Tensor, query: Tensor, k: Tensor) -> Tensor | None:
        """Zeros to add the scores' gradients to. None if the mask adds one number to a row, which softmax ignores."""
        rows, columns = (1, 1, *mask.shape)[-2:]
        if columns == 1:
            return None
        # The kernel orders the heads' additions query by query, so each head sums a row for all queries apart.
        shape = (*query.shape[:-2], 1, columns) if rows == 1 else mask.shape
        return query.new_zeros(shape, dtype=sum_dtype(query.dtype))

    @staticmethod
    def _by_blocks(
        query: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        grad_out: Tensor,
        options: Options,
        wanted: Sequence[Tensor | None],
        sums_for_mask: Tensor | None,
    ) -> None:
        k, v = k.to(sum_dtype(k.dtype)), v.to(sum_dtype(v.dtype))
        totals = torch.zeros_like(k), torch.zeros_like(v)
        for rows in _blocks_of_queries(query, k):
            block = _WrittenOut(query, k, v, mask, options, rows)
            grad_query, grad_k, grad_v, grad_scores = block.gradients(grad_out[..., rows, :])
            totals[0].add_(grad_k)
            totals[1].add_(grad_v)
            if wanted[0] is not None:
                wanted[0][..., rows, :] = grad_query
            if sums_for_mask is not None:
                part = _mask_rows(sums_for_mask, rows)
                part += grad_scores.sum_to_size(part.shape)
        for result, total in zip(wanted[1:], totals, strict=True):
            if result is not None:
                result.copy_(total)

    def fake(self, query: Tensor, k: Tensor, v: Tensor, mask: Any, *rest: Any) -> tuple[Tensor, ...]:
        _stats, _grad_out, *given, needs = rest
        order = Options(*given).order
        return (
            *[
                _empty(x, x.shape, order) if wanted else x.new_empty(0)
                for x, wanted in zip((query, k, v), needs, strict=False)
            ],
            mask.new_empty(mask.shape) if needs[3] else query.new_empty(0),
        )

    def expansion(
        self, query: Tensor, k: Tensor, v: Tensor, mask: Any, stats: Tensor, grad_out: Tensor, *rest: Any
    ) -> tuple[Tensor, ...]:
        """It starts again from the inputs, so that its own derivatives need none of ``stats``."""
        with without_autocast(query):
            gradients = _WrittenOut(query, k, v, mask, Options(*rest[:-1])).gradients(grad_out)
        return tuple(
            gradient.sum_to_size(x.shape).to(x.dtype) if is_needed else query.new_empty(0)
            for gradient, x, is_needed in zip(gradients, (query, k, v, mask), rest[-1], strict=True)
        )


ATTENTION, ATTENTION_BACKWARD = Attention(), AttentionBackward()
# For plain calls that need no gradient.
ATTENTION_ALONE = ATTENTION.entry_for(ATTENTION.plan_alone)
