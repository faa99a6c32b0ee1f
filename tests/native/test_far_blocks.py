"""The last blocks of CUDA grids with more than 2^32 elements, on the stand-in. The rest is never touched."""

import pytest
import torch

import dropout_ext as dx
import dropout_ext.functional as DF

from ..oracle import apply, assert_matches, expected

KEY = dx.make_key(1, 2)
TILE = 4096  # bfloat16 elements in a thread block

pytestmark = pytest.mark.parametrize("backend", ["cuda"])


@pytest.fixture
def last_blocks(device, skip_blocks):
    """A tensor of this many elements, and where the part that the kernel will visit starts."""

    def make(size):
        x = torch.empty(size, dtype=torch.bfloat16, device=device)
        skip_blocks(size // TILE - 2)
        start = (size // TILE - 2) * TILE
        x[start:] = 1
        return x, start

    return make


@pytest.mark.parametrize("size", [2**31 + 4099, 2**32 + 4099, 2**35 + 4099])
@pytest.mark.parametrize("kind", ["bernoulli", "gaussian"])
@pytest.mark.parametrize("misaligned", [0, 1])
def test_full_mask(last_blocks, kind, size, misaligned):
    x, start = last_blocks(size)
    x = x[misaligned:]
    apply(kind, x, 0.5, KEY, inplace=True)
    assert_matches(x[start:], expected(kind, torch.ones(len(x) - start), 0.5, KEY, first=start), kind)


@pytest.mark.parametrize(("repeat", "inner"), [(49, 1), (3, 1), (5, 24), (7, 3)])
def test_broadcast_mask(last_blocks, repeat, inner):
    slabs = 2**36 // (repeat * inner)
    x, _ = last_blocks(slabs * repeat * inner)
    x = x.view(slabs, repeat, inner)
    DF.dropout(x, 0.5, inplace=True, key=KEY, shared_dims=(1,))
    wanted = expected("bernoulli", torch.ones(60, repeat, inner), 0.5, KEY, (1,), first=(slabs - 60) * inner)
    assert_matches(x[-60:], wanted)
