"""The noise and fused operators in Inductor's own terms, so that it fuses them with their neighbours.

On a GPU each element computes the Philox block that holds its draw. The eight elements of a block sit in one thread,
where Triton merges their identical arithmetic. No mask is saved, since backward draws it again from the key.

Importing this file loads Inductor. `inlining` does that only once it is running.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import torch

from .._core import stream
from .._core.checks import sum_dtype
from .._core.layout import Walk, mask_shape
from .._core.noise_kinds import BERNOULLI, GAUSSIAN, Noise, noise_of
from .._core.primitive import Primitive
from .._ops.fused import FUSED, FUSED_BACKWARD, dtype_of_sum
from .._ops.noise import NOISE
from .inlining import CHANGES, report_change
from .private import inductor_names

inductor = inductor_names()
ops = inductor.ops

# A tensor, or the value of one element, in Inductor's representation.
type Node = Any
type Value = Any
Index = Sequence[Any]
Mask = Callable[[Index], Value]


def _operator(name: str) -> Callable[..., "_Word"]:
    return lambda self, other: _Word(getattr(ops, name)(self.value, _word(other).value))


def _wrapping(name: str) -> Callable[..., "_Word"]:
    """For operators that may overflow, which in C++ only unsigned numbers may do. Inductor has few others for those."""

    def operator(*words: "_Word | int") -> "_Word":
        unsigned = [ops.to_dtype(_word(word).value, torch.uint64) for word in words]
        return _cast(getattr(ops, name)(*unsigned))

    return operator


class _Word:
    """An int64 value with Python's operators, so that `stream.philox` can compute with it."""

    def __init__(self, value: Value) -> None:
        self.value = value

    __add__, __mul__ = _wrapping("add"), _wrapping("mul")
    __floordiv__ = _operator("truncdiv")
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")

    def has(self, bit: int) -> Value:
        return ops.ne((self & bit).value, _word(0).value)

    def reaches(self, threshold: int) -> Value:
        return ops.ge(self.value, _word(threshold).value)

    def pick(self, bit: int, if_clear: "_Word", if_set: "_Word") -> "_Word":
        return _Word(ops.where(self.has(bit), if_set.value, if_clear.value))

    def fraction(self, plus: int = 0) -> Value:
        """The top 24 bits of a 32-bit word, over 2^24."""
        top = ops.to_dtype(((self >> 8) + plus).value, torch.int32)
        return ops.mul(ops.to_dtype(top, torch.float32), ops.constant(2.0**-24, torch.float32))


def _word(number: _Word | int) -> _Word:
    return number if isinstance(number, _Word) else _Word(ops.constant(number, torch.int64))


def _cast(value: Value) -> _Word:
    return _Word(ops.to_dtype(value, torch.int64))


def _index(expression: Any) -> _Word:
    return _cast(ops.index_expr(expression, torch.int64))


def _wide(expression: Any) -> _Word:
    """An index or a size for 64-bit arithmetic. Inductor would fold sums and products back into a 32-bit index."""
    return _index(expression) | 0 if getattr(expression, "free_symbols", None) else _word(int(expression))


def _counted_dims(walk: Walk) -> list[int]:
    return [dim for dim in walk.order[walk.sampled :] if dim not in walk.shared]


def _flat(index: Index, shape: Index, dims: Sequence[int], zero: Any = 0) -> Any:
    return reduce(lambda outer, dim: outer * shape[dim] + index[dim], dims, zero)


def _position(index: Index, shape: Index, walk: Walk) -> _Word:
    """The number of an element's noise value."""
    if walk.window:
        shape, start = walk.window[: len(shape)], walk.window[len(shape) :]
        # Inductor chooses the width of its indices by the tensors that it sees, and the whole one may need more.
        if not inductor.is_known_at_most(math.prod(shape), 2**31 - 1):
            words = [_wide(i) + _wide(first) for i, first in zip(index, start, strict=True)]
            return _flat(words, [_wide(size) for size in shape], _counted_dims(walk), _word(0))
        index = [i + first for i, first in zip(index, start, strict=True)]
    return _index(_flat(index, shape, _counted_dims(walk)))


def _block(key: Node, sample: Index, number: _Word) -> tuple[_Word, ...]:
    """The four words of a block. ``sample`` holds the sample's index if the call has samples."""
    per_sample = len(key.get_size()) == 2
    seed, offset = (_cast(key.make_loader()([*sample, word] if per_sample else [word])) for word in (0, 1))
    if sample and not per_sample:
        offset = offset + _index(sample[0])
    return stream.philox(seed, offset, number)  # type: ignore[type-var]


def _swap_halves(word: _Word) -> _Word:
    return (word << 16 | word >> 16) & 0xFFFFFFFF


def _drawn_by_each(key: Node, shape: Index, walk: Walk, noise: Noise) -> Mask:
    """`stream.noise_values`, with a block for each element. Bernoulli noise gives whether the element is kept."""

    def value(index: Index) -> Value:
        i, is_gaussian = _position(index, shape, walk), noise.distribution == GAUSSIAN
        # From a division, though not from a shift, Triton sees that neighbours share the block, and computes it once.
        w0, w1, w2, w3 = _block(key, index[: walk.sampled], i // (4 if is_gaussian else 8))
        if is_gaussian:
            radius = ops.sqrt(ops.log(i.pick(2, w0, w2).fraction(plus=1)) * ops.constant(-2.0, torch.float32))
            angle = i.pick(2, w1, w3).fraction() * ops.constant(2 * math.pi, torch.float32)
            return radius * ops.where(i.has(1), ops.sin(angle), ops.cos(angle))
        word = i.pick(4, i.pick(2, w0, w1), i.pick(2, w2, w3))
        draw = i.pick(1, word, _swap_halves(word))
        return draw.reaches(noise.threshold) if noise.distribution == BERNOULLI else draw.fraction()

    return value


def _drawn_by_blocks(key: Node, shape: Index, walk: Walk, noise: Noise) -> Mask:
    """The same Bernoulli noise for the CPU, whose compiler would not share a block. Each block leaves eight bits."""
    dims, int32 = _counted_dims(walk), torch.int32

    def bits(index: Index) -> Value:
        draws = [draw for word in _block(key, index[:-1], _index(index[-1])) for draw in (word, _swap_halves(word))]
        kept = [_cast(draw.reaches(noise.threshold)) << place for place, draw in enumerate(draws)]
        return ops.to_dtype(reduce(or_, kept).value, int32)

    blocks = inductor.quotient(math.prod(shape[dim] for dim in dims) + 7, 8)
    packed = _buffer(key.get_device(), int32, bits, [*shape[: walk.sampled], blocks])

    def value(index: Index) -> Value:
        i = _flat(index, shape, dims)
        place = ops.index_expr(i, int32) & ops.constant(7, int32)
        bit = ops.bitwise_right_shift(packed([*index[: walk.sampled], inductor.quotient(i, 8)]), place)
        return ops.ne(bit & ops.constant(1, int32), ops.constant(0, int32))

    return value


def _tensor(device: torch.device, dtype: torch.dtype, value: Mask, sizes: Index) -> Node:
    tensor = inductor.pointwise(device=device, dtype=dtype, inner_fn=value, ranges=list(sizes))
    tensor.get_read_names()  # runs `value` now, so that a change in Inductor shows while there is still a way back
    return tensor


def _buffer(device: torch.device, dtype: torch.dtype, value: Mask, sizes: Index) -> Mask:
    """``value``, computed once for each index and then read from memory."""
    tensor = _tensor(device, dtype, value, sizes)
    tensor.realize()
    return tensor.make_loader()


def way_to_draw(device: torch.device, draws: Any, repeats: Any, walk: Walk, noise: Noise) -> Any:
    """One of the two functions above, or None where our own kernel should run instead.

    On the CPU, Inductor's code takes several times as long for a draw. It wins if the mask is so small that a call of
    Python would cost more, or repeats so often that only the pass over the tensor counts.
    """
    if device.type != "cpu":
        return _drawn_by_each if device.type == "cuda" else None
    if noise.distribution == BERNOULLI and not walk.window:
        draw, most_draws, least_repeats = _drawn_by_blocks, 2**15, 8
    else:
        draw, most_draws, least_repeats = _drawn_by_each, 2**11, 128
    wins = inductor.is_known_at_most(draws, most_draws) or not inductor.is_known_at_most(repeats, least_repeats - 1)
    return draw if wins else None


def _mask(x: Node, key: Node, walk: Walk, noise: Noise) -> Mask | None:
    """The noise value of each element of ``x``, or None if it is not to be inlined."""
    device, shape = x.get_device(), x.get_size()
    sizes = mask_shape(shape, walk)
    draw = way_to_draw(device, math.prod(sizes), math.prod(shape[dim] for dim in walk.shared), walk, noise)
    if draw is None or key.get_device() != device:
        return None
    key.realize()  # or a drawn key would be drawn again for every element
    value = draw(key, shape, walk, noise)
    if not walk.shared:
        return value
    small = _buffer(device, torch.float32, lambda index: ops.to_dtype(value(index), torch.float32), sizes)
    return lambda index: small([0 if dim in walk.shared else i for dim, i in enumerate(index)])


def _term(z: Value, constant: float, per_z: float, wide: torch.dtype) -> Value:
    """``constant + per_z * z``, rounded as the kernels round it."""
    if not per_z:
        return ops.constant(constant, wide)
    return ops.fma(ops.to_dtype(z, wide), ops.constant(per_z, wide), ops.constant(constant, wide))


def _elementwise(like: Node, dtype: torch.dtype, compute: Callable[..., Value]) -> Node:
    """A tensor of ``compute(index, read, wide)``, where ``read(tensor)`` is that element in the dtype ``wide``."""
    wide = sum_dtype(dtype)

    def element(index: Index) -> Value:
        def read(tensor: Node) -> Value:
            return ops.to_dtype(tensor.make_loader()(index[len(index) - len(tensor.get_size()) :]), wide)

        return ops.to_dtype(compute(index, read, wide), dtype)

    return _tensor(like.get_device(), dtype, element, like.get_size())


def _noise(x: Node, key: Node, kind: str, p: float, *options: Any) -> Node | None:
    noise, walk = noise_of(kind, p), Walk(*options)
    if (mask := _mask(x, key, walk, noise)) is None:
        return None

    def compute(index: Index, read: Callable[[Node], Value], wide: torch.dtype) -> Value:
        def at(z: Value) -> Value:
            gain = _term(z, noise.gain, noise.gain_z, wide)
            if not (noise.shift or noise.shift_z):
                return read(x) * gain
            return ops.fma(read(x), gain, _term(z, noise.shift, noise.shift_z, wide))

        if noise.distribution == BERNOULLI and noise.shift_z and not walk.shared:
            # Triton moves a draw to the thread of its element only if the draw has a single use.
            return ops.where(mask(index), at(ops.constant(1.0, wide)), at(ops.constant(0.0, wide)))
        return at(mask(index))

    return _elementwise(x, x.get_dtype(), compute)


def _activate(x: Value, activation: str | None, wide: torch.dtype) -> tuple[Value, Value]:
    """The value and the slope, as in kernels/activation.py. Inductor drops the one that is not used."""

    def number(value: float) -> Value:
        return ops.constant(value, wide)

    zero, one = number(0.0), number(1.0)
    if activation is None:
        return x, one
    if activation == "relu":
        return ops.where(ops.lt(x, zero), zero, x), ops.where(ops.le(x, zero), zero, one)
    if activation == "gelu":
        cdf = number(0.5) * (one + ops.erf(x * number(math.sqrt(0.5))))
        return x * cdf, cdf + x * ops.exp(number(-0.5) * x * x) * number((2 * math.pi) ** -0.5)
    inner, inner_slope = x, one
    if activation == "gelu_tanh":  # (1 + tanh u) / 2 is sigmoid(2 u)
        factor = number(math.sqrt(8 / math.pi))
        inner, inner_slope = x * factor * (one + number(0.044715) * x * x), factor * (one + number(0.134145) * x * x)
    s = ops.sigmoid(inner)
    return x * s, s + x * s * (one - s) * inner_slope


def _fusion(x: Node, bias: Node, other: Node, backward: bool, key: Node, p: float, *options: Any) -> Node | None:
    (order, activation, window), noise = options, noise_of("bernoulli", p)
    if (mask := _mask(x, key, Walk(order, (), False, window), noise)) is None:
        return None

    def compute(index: Index, read: Callable[[Node], Value], wide: torch.dtype) -> Value:
        gain = _term(mask(index), noise.gain, noise.gain_z, wide)
        value, slope = _activate(read(x) if bias is None else read(x) + read(bias), activation, wide)
        if backward:
            return read(other) * gain * slope
        return value * gain if other is None else ops.fma(value, gain, read(other))

    return _elementwise(x, x.dtype if backward else dtype_of_sum(x, other), compute)


def _register(primitive: Primitive, lower: Callable[..., Node | None]) -> None:
    opaque = inductor.opaque(primitive.operator)

    def lowering(*given: Any) -> Node:
        try:
            if (out := lower(*primitive.complete(given))) is not None:
                return out
        except CHANGES as error:
            report_change(error)
        return opaque(*given)

    inductor.register(primitive.operator)(lowering)


def register() -> None:
    _register(NOISE, _noise)
    _register(FUSED, lambda x, bias, residual, *rest: _fusion(x, bias, residual, False, *rest))
    _register(FUSED_BACKWARD, lambda grad_out, x, bias, *rest: _fusion(x, bias, grad_out, True, *rest))
