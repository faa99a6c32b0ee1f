"""``make bench``: the cases of ``python -m dropout_ext bench --suite full`` under pytest-benchmark.

Each case is a group, so the report sets ours beside PyTorch, ``torch.compile`` and a copy. Narrow it with ``-k``.
"""

from contextlib import nullcontext
from functools import lru_cache

import pytest
import torch

from dropout_ext.bench._case import calls, contenders, our_context
from dropout_ext.bench._suites import full

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def name_of(case):
    return "-".join(case.labels().values()).replace(" + ", "_")


@lru_cache(maxsize=1)
def calls_of(case):
    return calls(case, DEVICE, compiled=True)


@pytest.mark.parametrize(
    ("case", "contender"),
    [pytest.param(case, name, id=f"{name_of(case)}-{name}") for case in full() for name in contenders(case, True)],
)
def test_speed(benchmark, case, contender):
    call = calls_of(case)[contender]

    def finished():
        call()
        torch.cuda.synchronize()

    benchmark.group, benchmark.name = name_of(case), contender
    with our_context(case) if contender == "ours" else nullcontext():
        call()  # compiles
        benchmark(finished if DEVICE.type == "cuda" else call)
