"""More than 2^32 elements, for real."""

import os

import pytest
import torch

import dropout_ext as dx
import dropout_ext.functional as DF

from ..native import standin
from ..oracle import expected

pytestmark = pytest.mark.slow

SIZE = 2**32 + 4099


def test_the_far_end_continues_the_stream(backend, device, interpreted):
    if interpreted or standin.IS_ACTIVE or backend in ("reference", "cpu-baseline"):
        pytest.skip("too slow at this size")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory) < 4 * SIZE:
        pytest.skip("needs 16 GiB of memory")
    key = dx.make_key(1)
    out = DF.dropout(torch.ones(SIZE, dtype=torch.bfloat16, device=device), 0.5, inplace=True, key=key)
    for first in (0, 2**31 - 2048, 2**32 - 2048, SIZE - 4096):
        wanted = expected("bernoulli", torch.ones(4096), 0.5, key, first=first)
        assert torch.equal(out[first : first + 4096].cpu().double(), wanted)
