"""From the arguments of PyTorch's attention to our operator."""

import sys
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Size, Tensor

from .._core.checks import DTYPES, NUMBERS, autocast, has_functions_of_its_own, is_autocast_on, why_unsupported
from .._core.entry import completed, defer
from .._core.keys import Source, checked_source, draw_key_tensor, key_tensor
from .._core.plain import is_plain
from .._core.tracing import is_compiled, is_exported, opaque_to_dynamo
from .._ops.attention import ATTENTION, ATTENTION_ALONE
from ._overridable import overridable

_MOST_DIMENSIONS = 64  # two more than dx::AttentionCall::kMostBatchDimensions


def _broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """`torch.broadcast_shapes` in a tenth of its time, and None for shapes that do not broadcast."""
    if first == second:
        return tuple(first)
    sizes = []
    for back in range(max(len(first), len(second)), 0, -1):
        a, b = first[-back] if back <= len(first) else 1, second[-back] if back <= len(second) else 1
        if a != 1 and b != 1 and a != b:
            return None
        sizes.append(b if a == 1 else a)
    return tuple(sizes)


def _batch_of(shape: Size, query: Size, enable_gqa: bool) -> tuple[int, ...]:
    """The leading dimensions of a key or a value, with grouped heads counted as often as they are used."""
    return (*shape[:-3], query[-3]) if enable_gqa else tuple(shape[:-2])


def _why_shapes_differ(query: Size, key: Size, value: Size, mask: Size | None, enable_gqa: bool) -> str | None:
    least = 3 if enable_gqa else 2
    if not all(least <= len(shape) <= _MOST_DIMENSIONS for shape in (query, key, value)):
        return f"each needs {least} to {_MOST_DIMENSIONS} dimensions"
    if query[-1] != key[-1] or key[-2] != value[-2]:
        return "key needs the width of query and the length of value"
    if enable_gqa and any(shape[-3] == 0 or query[-3] % shape[-3] != 0 for shape in (key, value)):
        return "the number of heads in key and value must divide the number of heads in query"
    batch = _broadcast(tuple(query[:-2]), _batch_of(key, query, enable_gqa))
    if batch is None or _broadcast(batch, _batch_of(value, query, enable_gqa)) is None:
        return "their leading dimensions do not broadcast"
    weights = (*batch, query[-2], key[-2])
    if mask is not None and _broadcast(weights, tuple(mask)) != weights:
        return f"attn_mask of shape {tuple(mask)} does not broadcast to their weights"
    return None


def why_refused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, is_causal: bool, _: Any, enable_gqa: bool
) -> str | None:
    """What is wrong with a call, or keeps it from our operator. None if `attend` takes it, on any device."""
    for x in (query, key, value) if mask is None else (query, key, value, mask):
        if (reason := why_unsupported(x, (*DTYPES, torch.bool))) is not None:
            return f"dropout_ext's attention cannot take {reason}"
        if has_functions_of_its_own(x):
            return f"dropout_ext's attention cannot take a {type(x).__name__}, which may define attention its own way"
        if x.device != query.device:
            return f"all tensors have to be on one device, but got {query.device} and {x.device}"
    if query.dtype == torch.bool or not query.dtype == key.dtype == value.dtype:
        return f"query, key and value need one floating dtype, but got {query.dtype}, {key.dtype} and {value.dtype}"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return f"attn_mask has to be bool, float32 or of query's dtype {query.dtype}, but got {mask.dtype}"
    if mask is not None and is_causal:
        return "attn_mask should not be set when is_causal=True"
    if not 0.0 <= p <= 1.0:
        return f"dropout probability has to be between 0 and 1, but got {p}"
    shapes = query.shape, key.shape, value.shape
    if (reason := _why_shapes_differ(*shapes, mask if mask is None else mask.shape, enable_gqa)) is not None:
        return f"query, key and value have shapes {[tuple(shape) for shape in shapes]}, but {reason}"
    return None


def kernel_takes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, *options: Any) -> bool:
    """Whether a call with ATen's eight arguments should go to `attend`. PyTorch gets the rest, and the bad ones."""
    return (
        query.is_cpu
        and p != 0
        and not is_exported()
        and why_refused(query, key, value, mask, p, *options) is None
        and query.numel() != 0
        and value.numel() != 0
    )


def _with_one_batch(query: Tensor, key: Tensor, value: Tensor, batch: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Views with these leading dimensions, except that the key and the value keep fewer heads if both have them."""
    key, value = (x[(None,) * (len(batch) + 2 - x.dim())] for x in (key, value))
    heads = key.shape[-3] if key.shape[-3] == value.shape[-3] else batch[-1]
    key, value = (
        x if x.shape[-3] in (1, heads) else x.repeat_interleave(heads // x.shape[-3], -3) for x in (key, value)
    )
    return query.expand(*batch, -1, -1), *(x.expand(*batch[:-1], heads, -1, -1) for x in (key, value))  # type: ignore[return-value]


@opaque_to_dynamo
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    *,
    source: Tensor | Generator | None = None,
    compiled: bool = False,
) -> Tensor:
    """Our operator, for a call that has been through autocast and that `why_refused` has nothing against.

    ``source`` is the dropout key, or the generator to draw one from, and with ``p == 0`` none is drawn. ``compiled``
    says whether ``torch.compile`` is recording the call. A plain call is deferred.
    """
    if not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        batch: Any = _broadcast(query.shape[:-2], _batch_of(key.shape, query.shape, enable_gqa))
        whole: Any = _broadcast(batch, _batch_of(value.shape, query.shape, enable_gqa))
        batch = (1,) * (len(whole) - len(batch)) + batch
        if extra := [dim for dim, size in enumerate(whole) if size != batch[dim]]:
            # Several values share the same weights, and so one dropout mask. They become the columns of one value.
            value, places = value[(None,) * (len(whole) + 2 - value.dim())], list(range(-1 - len(extra), -1))
            columns = value.movedim(extra, places)
            sizes = columns.shape[places[0] :]
            rows = [1 if dim in extra else size for dim, size in enumerate(value.shape[:-1])]
            joined = columns.reshape(*rows, prod(sizes))
            out = attend(query, key, joined, mask, p, is_causal, scale, enable_gqa, source=source, compiled=compiled)
            return completed(out).squeeze(extra).unflatten(-1, sizes).movedim(places, extra).contiguous()
        query, key, value = _with_one_batch(query, key, value, batch)
    dropout_key: Source = source
    if p == 0:
        dropout_key = [0, 0]
    elif source is None and compiled:
        dropout_key = draw_key_tensor(query.device, None, compiled)
    options = float(p), is_causal, scale if scale is None else float(scale), tuple(range(query.dim())), False
    operands = query, key, value, mask, dropout_key, *options
    if not compiled and is_plain(*operands) and not is_autocast_on(query):  # no signature holds autocast's dtype
        return defer(ATTENTION.direct if ATTENTION.is_tracked(operands) else ATTENTION_ALONE, *operands, output=0)
    return ATTENTION(*operands)[0]


def _without_causal_bias(mask: Any, is_causal: bool, query: Tensor) -> tuple[Tensor | None, bool]:
    """The mask and ``is_causal`` that say the same. PyTorch's `CausalBias` is a tensor that holds no values."""
    module: Any = sys.modules.get("torch.nn.attention.bias")
    if module is None or is_causal or not isinstance(mask, module.CausalBias):
        return mask, is_causal
    rows, columns = mask.seq_len_q, mask.seq_len_kv
    if rows == columns or mask.variant == module.CausalVariant.UPPER_LEFT:
        return None, True
    return torch.ones(rows, columns, dtype=torch.bool, device=query.device).tril(columns - rows), False


def _check_types(key: Any, value: Any, attn_mask: Any, dropout_p: Any, is_causal: Any, scale: Any, gqa: Any) -> None:
    for name, argument, is_right, wanted in (
        ("key", key, isinstance(key, Tensor), "a Tensor"),
        ("value", value, isinstance(value, Tensor), "a Tensor"),
        ("attn_mask", attn_mask, attn_mask is None or isinstance(attn_mask, Tensor), "a Tensor or None"),
        ("dropout_p", dropout_p, isinstance(dropout_p, NUMBERS), "a float"),
        ("is_causal", is_causal, isinstance(is_causal, bool), "a bool"),
        ("scale", scale, scale is None or isinstance(scale, NUMBERS), "a float or None"),
        ("enable_gqa", gqa, isinstance(gqa, bool), "a bool"),
    ):
        if not is_right:
            raise TypeError(
                f"scaled_dot_product_attention: {name} has to be {wanted}, but got {type(argument).__name__}"
            )
    for name, number in (("dropout_p", dropout_p), ("scale", scale)):
        if isinstance(number, Tensor) and number.requires_grad:
            raise TypeError(f"scaled_dot_product_attention: {name} requires grad, but attention has no gradient for it")


@partial(overridable, is_left_to_torch=has_functions_of_its_own)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dropout_key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """``dropout(softmax(scale * query @ key.mT + attn_mask), dropout_p) @ value``, in memory linear in the length.

    It has the arguments of PyTorch's function, and like that one it applies dropout whenever ``dropout_p > 0``. It
    calls PyTorch's if ``dropout_p`` is 0, and on a GPU if there is neither a ``dropout_key`` nor a ``generator``.

    Args:
        query: Shape (..., L, E).
        key: Shape (..., S, E).
        value: Shape (..., S, Ev).
        attn_mask: Broadcasts to the weights, (..., L, S). A boolean mask is true where a query may see a key, and any
            other is added to the scores. A query that sees no key gets zeros.
        dropout_p: The probability that a weight is dropped.
        is_causal: Whether query i sees only keys 0 to i. It excludes ``attn_mask``.
        scale: The factor of the scores, by default ``1 / sqrt(E)``.
        enable_gqa: Whether the key and the value may have fewer heads, in dimension -3, than the query.
        dropout_key: Fixes the mask, as that of ``dropout(weights, dropout_p, key=dropout_key)``.
        generator: Draws the key in place of PyTorch's default generator.

    Returns:
        Shape (..., L, Ev).

    Example:
        >>> query, key, value = torch.randn(3, 2, 12, 512, 64)
        >>> out = DF.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)
    """
    source = checked_source(dropout_key, generator)
    if (source is not None or query.is_cpu) and dropout_p != 0:
        _check_types(key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        attn_mask, is_causal = _without_causal_bias(attn_mask, is_causal, query)
        tensors = [
            x if x is None or has_functions_of_its_own(x) else autocast(x) for x in (query, key, value, attn_mask)
        ]
        call: Sequence[Any] = [*tensors, dropout_p, is_causal, scale, enable_gqa]
        if source is not None:
            if (reason := why_refused(*call)) is not None:
                raise RuntimeError(reason)
            return attend(
                *call, source=source if is_plain(query) else key_tensor(query, source), compiled=is_compiled()
            )
        if kernel_takes(*call):
            return attend(*call, source=None, compiled=is_compiled())
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
