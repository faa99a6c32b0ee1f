"""Attention with dropout and no backward, for Monte Carlo samples. Its weights stay in registers.

A program takes a tile of one head's queries past the keys, and rescales its sums whenever a higher score turns up.
"""

from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.keys import Key
from .launcher import cdiv, key_arguments, next_power_of_2, start
from .masked_weight import dot
from .stream import BERNOULLI, load_key, noise_values

_SCALARS = ["key_address", "seed", "offset", "threshold", "batch", "heads", "group", "heads_a_sample", "length"]
_LEAST_SIDE = 16  # of a tile, for tensor cores


@triton.jit(do_not_specialize=[*_SCALARS, "keys", "mask_0", "mask_1", "mask_2", "mask_3"])
def attention_kernel(
    query, k, v, mask, out, stats,
    key_address: tl.int64, seed: tl.int64, offset: tl.int64, threshold: tl.int64, gain: tl.float32, scale: tl.float32,
    batch: tl.int64, heads: tl.int64, group: tl.int64, heads_a_sample: tl.int64, length: tl.int64, keys: tl.int64,
    # The five strides of each tensor
    query_0, query_1, query_2, query_3, query_4, k_0, k_1, k_2, k_3, k_4, v_0, v_1, v_2, v_3, v_4,
    mask_0, mask_1, mask_2, mask_3, mask_4, out_0, out_1, out_2, out_3, out_4,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, PADDED: tl.constexpr, VALUE_PADDED: tl.constexpr,
    CAUSAL: tl.constexpr, PER_SAMPLE: tl.constexpr, TF32: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    PACK: tl.constexpr,  # 8 if each query's weights start a Philox block, and else 1
):  # fmt: skip
    program, tiles = tl.program_id(0).to(tl.int64), (length + ROWS - 1) // ROWS
    number, top = program // tiles, program % tiles * ROWS
    outer, example, head = number // heads // batch, number // heads % batch, number % heads
    seed, offset = load_key(key_address, seed, offset, number // heads_a_sample, PER_SAMPLE)
    row = top + tl.arange(0, ROWS)[:, None]
    column, value_column = tl.arange(0, PADDED)[None, :].to(tl.int64), tl.arange(0, VALUE_PADDED)[None, :].to(tl.int64)

    query += outer * query_0 + example * query_1 + head * query_2 + row * query_3 + column * query_4
    k += outer * k_0 + example * k_1 + head // group * k_2 + column * k_4
    v += outer * v_0 + example * v_1 + head // group * v_2 + value_column * v_4
    queries = tl.load(query, (row < length) & (column < WIDTH), 0.0)
    packs = (number % heads_a_sample * length + row) * keys + PACK * tl.arange(0, KEYS // PACK)[None, :]

    highest, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, VALUE_PADDED), tl.float32)
    first, end = tl.zeros((), tl.int64), tl.minimum(keys, top + ROWS) if CAUSAL else keys
    while first < end:
        index = first + tl.arange(0, KEYS)
        across, down = index[None, :], index[:, None]
        scores = tl.zeros((ROWS, KEYS), tl.float32)
        scores = dot(queries, tl.load(k + down * k_3, (down < keys) & (column < WIDTH), 0.0).T, scores, TF32) * scale
        if mask is not None:
            place = mask + outer * mask_0 + example * mask_1 + head * mask_2 + row * mask_3 + across * mask_4
            given = tl.load(place, (row < length) & (across < keys), 0)
            if mask.dtype.element_ty == tl.uint8:
                scores += tl.where(given != 0, 0.0, -float("inf"))
            else:
                scores += given.to(tl.float32)
        scores = tl.where((across < keys) & (across <= row) if CAUSAL else across < keys, scores, -float("inf"))

        higher = tl.maximum(highest, tl.max(scores, 1))
        base = tl.where(higher == -float("inf"), 0.0, higher)  # for a query that has seen nothing so far
        weights, shrink = tl.exp(scores - base[:, None]), tl.exp(highest - base)
        highest, total = higher, total * shrink + tl.sum(weights, 1)
        weights *= noise_values(seed, offset, threshold, packs + first, BERNOULLI, PACK).to(tl.float32)
        values = tl.load(v + down * v_3, (down < keys) & (value_column < VALUE_WIDTH), 0.0)
        sums = dot(weights.to(values.dtype), values, sums * shrink[:, None], TF32)
        first += KEYS

    is_blind = total[:, None] == 0
    share = tl.where(is_blind, 0.0, 1 / tl.where(is_blind, 1.0, total[:, None]))
    out += outer * out_0 + example * out_1 + head * out_2 + row * out_3 + value_column * out_4
    tl.store(out, (sums * (share * gain)).to(out.dtype.element_ty), (row < length) & (value_column < VALUE_WIDTH))
    stats += 2 * (number * length + row)
    tl.store(stats, tl.where(is_blind, 0.0, highest[:, None]), row < length)
    tl.store(stats + 1, share, row < length)


def _strides(x: Tensor | None) -> tuple[int, ...]:
    return (0,) * 5 if x is None else (*[0] * (5 - x.dim()), *x.stride())


def attention_alone(
    tensors: tuple, key: Key, threshold: int, gain: float, causal: bool, scale: float, sampled: bool
) -> None:
    query, k, v, mask, out, stats, _ = tensors
    (*leading, length, width), (keys, value_width) = query.shape, v.shape[-2:]
    if mask is not None:
        mask = (mask.view(torch.uint8) if mask.dtype == torch.bool else mask).expand(*leading, length, keys)
    batch, heads = (1, 1, *leading)[-2:]
    sizes = batch, heads, heads // (1, *k.shape)[-3], prod(leading[sampled:]), length, keys
    padded, value_padded = (max(_LEAST_SIDE, next_power_of_2(size)) for size in (width, value_width))
    # With larger tiles than these, a thread runs out of registers. Tensor cores take a float32 as two parts.
    row_bytes = max(padded, value_padded) * (8 if query.dtype == torch.float32 else 2)
    rows = max(_LEAST_SIDE, min(64, next_power_of_2(length), 2**13 // row_bytes))
    start(
        attention_kernel,
        prod(leading) * cdiv(length, rows),
        (query, k, v, mask, out, stats),
        *(*key_arguments(key), threshold, gain, scale, *sizes),
        *(*_strides(query), *_strides(k), *_strides(v), *_strides(mask), *_strides(out)),
        WIDTH=width,
        VALUE_WIDTH=value_width,
        PADDED=padded,
        VALUE_PADDED=value_padded,
        CAUSAL=causal,
        PER_SAMPLE=isinstance(key, Tensor) and key.dim() == 2,
        TF32=query.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        ROWS=rows,
        KEYS=32 if row_bytes <= 128 else _LEAST_SIDE,
        PACK=1 if keys % 8 else 8,
    )
