"""The lists of cases. ``python -m dropout_ext bench`` and the pytest-benchmark suite both read them."""

import itertools
import math
import random
from collections.abc import Sequence

from ._case import DTYPES, INTERFACES, LAYOUTS, PASSES, Case
from ._operations import SAMPLES, Shape, operations

_BOTH = ("forward", "backward")
_COMMON = ("float32", "bfloat16")
_MAPS = ("contiguous", "channels_last")


def grid(
    ops: Sequence[str],
    shapes: Sequence[Shape],
    dtypes: Sequence[str] = ("float32",),
    layouts: Sequence[str] = ("contiguous",),
    passes: Sequence[str] = _BOTH,
    interfaces: Sequence[str] = ("module",),
) -> list[Case]:
    cases = itertools.starmap(Case, itertools.product(ops, shapes, dtypes, layouts, passes, interfaces))
    return [case for case in cases if case.exists()]


def _small() -> list[Case]:
    return grid(["dropout"], [(256,)], passes=PASSES) + grid(["dropout"], [(4096,)])


def default() -> list[Case]:
    """About a minute."""
    others = ["dropout_inplace", "dropout2d", "alpha", "gaussian", "uniform", "drop_path", "fused"]
    return [
        *_small(),
        *grid(["dropout"], [(256, 1024), (32, 128, 1024)], _COMMON),
        *grid(others, [(16, 64, 32, 32)], _COMMON),
        *grid(["mc"], [(16, 1024)], _COMMON, passes=["forward"]),
        *grid(["attention", "causal_attention"], [(1, 12, 512, 64)], passes=["backward"]),
        *grid(["dropconnect", "dropconnect_one_mask"], [(32, 512, 512)], passes=["backward"]),
        *grid(["mc_predict"], [(1, 512), (128, 512)]),
    ]


def full() -> list[Case]:
    """The cases behind docs/performance.md."""
    sizes = [(4, 64, 32, 32), (64, 64, 32, 32), (256, 64, 32, 32)]  # 2^18, 2^22 and 2^24 elements
    return [
        *_small(),
        *grid(["dropout", "alpha"], sizes, _COMMON, _MAPS),
        *grid(["gaussian", "uniform"], sizes, _COMMON, _MAPS, ["forward"]),
        *grid(["dropout2d"], [(8, 64, 7, 7), (48, 512, 7, 7), (16, 64, 32, 32), sizes[2]], _COMMON, _MAPS, ["forward"]),
        *grid(["mc"], [(2**14,)], _COMMON, passes=["forward"]),
        *grid(["fused"], [(4096, 1024)], _COMMON, passes=["backward"]),
        *grid(["add_norm"], [(512, 768), (4096, 1024), (4096, 4096)], _COMMON, passes=["backward"]),
        *grid(["add_norm_eval"], [(4096, 1024)], _COMMON, passes=["forward"]),
    ]


def gpu() -> list[Case]:
    """Every elementwise feature at 2^24 elements and more, and tiny tensors for the launch path."""
    large = [(64, 256, 32, 32)]
    others = ["dropout_inplace", "alpha", "gaussian", "uniform", "gaussian_noise", "drop_path"]
    return [
        *_small(),
        *grid(["dropout"], [(2**20,), (2**24,), (2**24 + 3,), (2**27,)], _COMMON, passes=["forward"]),
        *grid(["dropout"], large, ("float16", "float64"), passes=["forward"]),
        *grid(["dropout", "fused"], large, ["bfloat16"]),
        *grid(["add_norm"], [(16384, 1024), (4096, 4096)], ["bfloat16"]),
        *grid(["add_norm_eval"], [(4096, 1024)], ["bfloat16"], passes=["forward"]),
        *grid(others, large, ["bfloat16"], passes=["forward"]),
        *grid(["dropout2d"], [*large, (512, 1024, 7, 7)], ["bfloat16"], _MAPS, ["forward"]),
        *grid(["mc"], [(2**18,)], ["bfloat16"], passes=["forward"]),
    ]


def attention() -> list[Case]:
    """The cases behind docs/attention.md."""
    sizes = (8, 12, 128), (1, 12, 512), (1, 6, 1024), (1, 2, 4096)
    shapes = [(*size, width) for size in sizes for width in (32, 64, 128)]
    odd = [(8, 12, 197, 64), (2, 16, 257, 80), (2, 4, 32, 32), (1, 1, 3000, 96)]
    return grid(["attention", "causal_attention"], shapes + odd, _COMMON, passes=["backward"])


def dropconnect() -> list[Case]:
    """The cases behind docs/dropconnect.md."""
    shapes = [(128, 1024, 1024), (1, 1024, 1024), (37, 1001, 777), (64, 784, 10), (256, 100, 100), (8, 4096, 1024)]
    return grid(["dropconnect", "dropconnect_one_mask", "fast_dropout"], shapes, passes=["backward"])


def sweep(seed: int, count: int) -> list[Case]:
    """Every way of calling every elementwise feature, drawn at random, on odd shapes of 2^8 to 2^23 elements."""
    draw, cases = random.Random(seed), list[Case]()
    names = itertools.cycle(name for name, operation in operations().items() if operation.is_elementwise)
    op = next(names)
    while len(cases) < count:
        bits = draw.uniform(8, 23) - (math.log2(SAMPLES) if op == "mc" else 0)
        cuts = sorted(draw.uniform(0, bits) for _ in range(draw.randint(0, 4)))
        shape = tuple(round(2 ** (high - low)) for low, high in itertools.pairwise([0, *cuts, bits]))
        interface = draw.choices(INTERFACES, (4, 4, 4, 1))[0]  # a compilation takes seconds
        case = Case(op, shape, draw.choice(DTYPES), draw.choice(LAYOUTS), draw.choice(_BOTH), interface)
        if case.exists():
            cases.append(case)
            op = next(names)
    return cases
