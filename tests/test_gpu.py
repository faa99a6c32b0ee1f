"""What only a GPU can show: graphs, streams, devices and the absence of host syncs."""

import pytest
import torch

import dropout_ext as dx
import dropout_ext.functional as DF

from .composition.operations import ALL, SHAPE
from .oracle import assert_matches, expected
from .test_randomness import independent

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["cuda", "triton"]),
]


def captured(step):
    """A graph of `step` and the tensors that it writes, after a warm-up on a side stream as PyTorch asks."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()
    return graph, outputs


def test_a_replayed_graph_draws_fresh_masks_and_follows_the_seed(device):
    def step():
        x = torch.ones(2**16, device=device, requires_grad=True)
        y = DF.dropout(x)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    graph, (y, grad) = captured(step)
    masks = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        assert torch.equal(grad, y)
        masks.append(y.clone())
    assert independent(masks[0], masks[1])
    assert torch.equal(masks[0], masks[2])


def test_a_graph_rereads_a_key_on_the_gpu(device):
    x, key = torch.ones(4099, device=device), dx.make_key(1, device=device)
    graph, y = captured(lambda: DF.dropout(x, 0.3, key=key))
    key.copy_(dx.make_key(2, 3))
    graph.replay()
    assert_matches(y, expected("bernoulli", x, 0.3, key))


def test_work_goes_to_the_current_stream(device):
    x, key, side = torch.zeros(2**20, device=device), dx.make_key(1), torch.cuda.Stream()
    DF.dropout(x, 0.3, key=key)  # loads the kernel, which may synchronise
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read the zeros
        y = DF.dropout(x.fill_(1), 0.3, key=key)
    side.synchronize()
    assert_matches(y, expected("bernoulli", x, 0.3, key))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("key_device", [None, "cpu", "cuda"])
def test_nothing_waits_for_the_gpu(device, key_device):
    x = torch.ones(SHAPE, device=device, requires_grad=True)
    key = dx.make_key(1, device=key_device) if key_device else None
    torch.cuda.set_sync_debug_mode("error")
    try:
        for operation in ALL.values():
            operation(x, key=None if key is None else dx.fold_in(key, 3)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


def test_keys_are_reserved_from_torchs_generator(device):
    generator, x = torch.cuda.default_generators[device.index], torch.ones(4096, device=device)
    torch.manual_seed(2**63 + 5)
    torch.rand(8, device=device)
    offset = generator.get_offset()
    y = DF.mc_dropout(x, 0.5, 3)
    assert generator.get_offset() == offset + 12
    assert torch.equal(y, DF.mc_dropout(x, 0.5, 3, key=dx.make_key(2**63 + 5, offset // 4)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_device(device):
    x, key = torch.ones(4099, device="cuda:1"), dx.make_key(1)
    assert_matches(DF.dropout(x, 0.3, key=key), expected("bernoulli", x, 0.3, key))
    assert torch.cuda.current_device() == 0
