"""Derives keys on the device, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from .launcher import cdiv, start
from .stream import philox

_KEYS = 32


@triton.jit(do_not_specialize=["n", "count"], do_not_specialize_on_alignment=["keys", "each_n", "out"])
def fold_in_kernel(keys, each_n, out, n: tl.int64, count: tl.int64, KEYS: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * KEYS + tl.arange(0, KEYS)
    live = index < count
    seed, offset = tl.load(keys + 2 * index, live).to(tl.uint64), tl.load(keys + 2 * index + 1, live).to(tl.uint64)
    number = tl.zeros((KEYS,), tl.int64) + n if each_n is None else tl.load(each_n + index, live)
    w0, w1, w2, w3 = philox(seed, offset, number.to(tl.uint64) | (tl.full((), 1, tl.uint64) << 63))
    tl.store(out + 2 * index, (w0.to(tl.uint64) | (w1.to(tl.uint64) << 32)).to(tl.int64), live)
    tl.store(out + 2 * index + 1, (w2.to(tl.uint64) | (w3.to(tl.uint64) << 32)).to(tl.int64), live)


def fold_in(keys: Tensor, n: Tensor | int, out: Tensor) -> None:
    each_n, one_n = (n, 0) if isinstance(n, Tensor) else (None, n)
    count = keys.numel() // 2
    start(fold_in_kernel, cdiv(count, _KEYS), (keys, each_n, out), one_n, count, KEYS=_KEYS)
