"""Rates and independence, seeded and at five standard deviations; and where keys come from."""

import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext import _entry
from dropout_ext._core import keys, stream

from ..oracle import apply, expected


def has_rate(dropped, p):
    return abs(dropped.double().mean() - p) < 5 * math.sqrt(p * (1 - p) / dropped.numel())


def independent(first, second):
    """Uncorrelated, also when one is shifted by up to two blocks."""
    first, second = first.flatten().double(), second.flatten().double()
    size = len(first) - 32
    pairs = (torch.stack([first[16:-16], second[shift : shift + size]]) for shift in range(33))
    return all(abs(torch.corrcoef(pair)[0, 1]) < 5 / math.sqrt(size) for pair in pairs)


def test_the_checks_notice_broken_kernels():
    draws = stream.draws(dx.make_key(0), 2**22)
    for p in (0.1, 0.001):
        assert not has_rate(draws >> 24 < int(p * 256), p)  # an 8-bit threshold
    mask = draws[: 2**16] < 2**31
    assert not independent(mask, mask.roll(8))  # a counter that moves by one block a call


@pytest.fixture
def big(device, interpreted):
    if interpreted:
        pytest.skip("too slow in the interpreter, whose masks other tests compare bit for bit")
    return torch.ones(2**22, device=device)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.9])
def test_rate(big, p):
    assert has_rate(DF.dropout(big, p) == 0, p)


@pytest.mark.parametrize("kind", ["bernoulli", "gaussian", "uniform"])
def test_mean_and_variance(big, kind):
    out = apply(kind, big, 0.3).double()
    for moment, wanted in ((out, 1), ((out - 1) ** 2, 0.3 / 0.7)):
        assert abs(moment.mean() - wanted) < 5 * moment.std() / math.sqrt(len(out))


def test_neighbours_are_independent(big):
    dropped = DF.dropout(big, 0.3) == 0
    for distance in (1, 2, 8, 512):
        assert has_rate((dropped & dropped.roll(-distance)).view(-1, 2, distance)[:, 0], 0.09)


def test_calls_samples_and_folded_keys_are_independent(big):
    x, key = big[: 2**16], dx.make_key(0)
    samples = DF.mc_dropout(x, 0.5, 2)
    assert independent(*samples)
    assert independent(samples[1], DF.dropout(x))
    assert independent(DF.dropout(x), DF.dropout(x))
    assert independent(*(DF.dropout(x, key=dx.fold_in(key, n)) for n in (0, 1)))


def test_manual_seed(device):
    x = torch.ones(256, device=device)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(DF.dropout(x))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])


@pytest.mark.parametrize("seed", [0, 1, 16, 2**31, 2**63, 2**64 - 1])
def test_awkward_seeds(device, seed):
    x, key = torch.ones(64, device=device), dx.make_key(seed, seed)
    for p in (2**-32, 2**-28, 0.5, 0.999):
        assert torch.equal(DF.dropout(x, p, key=key).cpu() == 0, expected("bernoulli", x, p, key) == 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(device, reentrant):
    x = torch.ones(256, device=device, requires_grad=True)
    y = checkpoint(lambda x: DF.dropout(DF.fused_dropout(x, activation="relu")) ** 2 / 2, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_both_routes_draw_the_same_key_on_the_cpu():
    x = torch.ones(1)
    plain = keys.ready_key(x, torch.Generator().manual_seed(3), False)
    assert plain == keys.draw_key_tensor(x.device, torch.Generator().manual_seed(3)).tolist()


class OffsetGenerator:
    """A CUDA generator up to torch 2.13. Setting its own offset would reset cuDNN's RNNs, so only its twin can."""

    offset = 8

    def graphsafe_get_state(self):
        def set_offset(offset):
            assert offset % 4 == 0
            self.offset = offset

        return SimpleNamespace(initial_seed=lambda: 2**64 - 3, get_offset=lambda: self.offset, set_offset=set_offset)


class PhiloxStateGenerator:
    """From torch 2.14: three one-element int64 tensors."""

    offset = 8

    def philox_state(self, increment):
        self.offset += increment
        return torch.tensor([-3]), torch.tensor([self.offset - increment]), torch.tensor([0])


@pytest.mark.parametrize("generator_type", [OffsetGenerator, PhiloxStateGenerator])
def test_reserving_from_a_cuda_generator(generator_type):
    generator = generator_type()
    seed = _entry.reserve_key(generator, 0)[0]
    assert [_entry.reserve_key(generator, 0) for _ in range(2)] == [[seed, 3 << 32], [seed, 4 << 32]]
    assert generator.offset == 20
    generator.offset = 4 * (2**32 + 3)
    later_seed, offset = _entry.reserve_key(generator, 0)
    assert offset == 3 << 32
    assert len({-3, seed, later_seed}) == 3  # -3 is the seed of make_key(s) and of PyTorch's own kernels


def test_threads_never_share_a_key():
    def work(_):
        x = torch.ones(2**15, requires_grad=True)
        y = DF.dropout(x)
        y.sum().backward()
        assert torch.equal(x.grad, y)
        return tuple(y[:128].tolist())

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(work, range(200)))) == 200


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return DF.dropout(torch.ones(2**16))[:128]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded", "ignore:This DataLoader will create")
@pytest.mark.slow
def test_forked_dataloader_workers_draw_their_own_masks():
    DF.dropout(torch.ones(2**18))  # starts the OpenMP threads, which a fork leaves behind
    rows = torch.cat(list(torch.utils.data.DataLoader(Noisy(), num_workers=2, timeout=120)))
    assert len(rows.unique(dim=0)) == 8
