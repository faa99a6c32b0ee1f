"""What needs a GPU or the stand-in runtime: graphs, streams, devices, launches and the absence of waits."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._core.keys import ready_key

from ..core.test_randomness import independent
from ..mc.models import MODELS
from ..native import standin
from ..oracle import assert_matches, expected
from .operations import ALL, SHAPE, each, value_and_gradient

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["cuda", "triton"]),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype"),
]

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def launches_in(step):
    """How many kernels the step launches."""
    if standin.IS_ACTIVE:  # on which the profiler does not run
        with standin.launches() as found:
            step()
        return len(found)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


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
        x = torch.ones(2**14, device=device, requires_grad=True)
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
    x, key, side = torch.zeros(2**14, device=device), dx.make_key(1), torch.cuda.Stream()
    DF.dropout(x, 0.3, key=key)  # loads the kernel, which may synchronise
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read the zeros
        y = DF.dropout(x.fill_(1), 0.3, key=key)
    side.synchronize()
    assert_matches(y, expected("bernoulli", x, 0.3, key))


@pytest.mark.parametrize("key_device", [None, "cpu", "cuda"])
def test_nothing_waits_for_the_gpu(device, key_device):
    x = torch.ones(SHAPE, device=device, requires_grad=True)
    key = dx.make_key(1, device=key_device) if key_device else None
    with no_waiting():
        for operation in ALL.values():
            operation(x, key=None if key is None else dx.fold_in(key, 3)).sum().backward()
    assert x.grad.isfinite().all()


def test_keys_are_reserved_from_torchs_generator(device):
    generator, x = torch.cuda.default_generators[device.index], torch.ones(4096, device=device)
    torch.manual_seed(2**63 + 5)
    torch.rand(8, device=device)
    offset = generator.get_offset()
    y = DF.mc_dropout(x, 0.5, 3)
    assert generator.get_offset() == offset + 4
    generator.set_offset(offset)
    with FlopCounterMode(display=False):  # the other route
        assert torch.equal(y, DF.mc_dropout(x, 0.5, 3))
    torch.manual_seed(7)
    assert independent(DF.dropout(x), DF.dropout(x, key=dx.make_key(7)))


def test_threads_never_reserve_the_same_key(device):
    x = torch.ones(1, device=device)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: tuple(ready_key(x, None, False)), range(2000)))) == 2000


def test_fold_in_is_one_launch(device):
    key = dx.make_key(1, 2, device=device)
    assert torch.equal(dx.fold_in(key, 3).cpu(), dx.fold_in(key.cpu(), 3))
    assert launches_in(lambda: dx.fold_in(key, 3)) == 1


def test_a_key_is_folded_wherever_it_is(device):
    key = dx.fold_in(dx.make_key(1), 3)
    with dx.use_backend("cpu"):
        assert torch.equal(dx.fold_in(dx.make_key(1, device=device), 3).cpu(), key)
    x = torch.ones(64, device=device)
    assert_matches(DF.dropout(x, 0.3, key=key), expected("bernoulli", x, 0.3, key))


def test_an_lstm_beside_our_dropout_does_not_wait_for_the_gpu(device):
    lstm, x = nn.LSTM(16, 16, 2, dropout=0.5, device=device), torch.ones(5, 3, 16, device=device)

    def step():
        lstm(DF.dropout(x))[0].sum().backward()

    step()  # cuDNN builds its dropout state, which does wait
    with no_waiting():
        step()
        step()
    assert lstm.weight_ih_l0.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, dtype):
    linear, x, key = nn.Linear(64, 64, device=device), torch.randn(8, 64, device=device), dx.make_key(1)
    with torch.autocast("cuda", dtype):
        hidden, chain = F.linear(x, linear.weight), DF.dropout(F.gelu(linear(x)), key=key)
        for residual, wanted in ((None, chain), (x, x + chain)):
            out = DF.fused_dropout(hidden, bias=linear.bias, activation="gelu", residual=residual, key=key)
            torch.testing.assert_close(out, wanted, rtol=0.03, atol=0.03)
        connected = DF.dropconnect_linear(x, linear.weight, linear.bias)
    assert chain.dtype == connected.dtype == dtype
    (out.sum() + connected.sum()).backward()
    assert linear.bias.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")  # Inductor captures one to keep its memory pool
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_steps_draw_fresh_masks_that_match_their_gradients(device, mode):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: DF.dropout2d(DF.fused_dropout(DF.dropout(x), activation="relu")), mode=mode)
    masks = []
    for _ in range(5):  # a graph is recorded on the third
        x = torch.ones(8, 16, 4, 4, device=device, requires_grad=True)
        y = compiled(x)
        masks.append(y.detach().clone())
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], masks[-1])
    assert len(torch.stack(masks).unique(dim=0)) == 5


@pytest.mark.parametrize("name", ["mlp", "cnn", "encoder", "lstm"])
def test_monte_carlo_in_bfloat16(device, name):
    model, x = MODELS[name]()
    exact = dx.MCPredictor(model.to(device), 8, seed=0).sample(x.to(device))
    with torch.autocast("cuda", torch.bfloat16):
        mixed = dx.MCPredictor(model, 8, seed=0).sample(x.to(device))
    narrow = dx.MCPredictor(model.bfloat16(), 8, seed=0).sample(x.to(device, torch.bfloat16))
    for samples in (mixed, narrow):
        torch.testing.assert_close(samples.float(), exact, rtol=0.1, atol=0.1)


@pytest.mark.parametrize(
    "layer", [dx.Dropout, partial(dx.FusedDropout, activation="gelu"), partial(dx.DropConnectLinear, 8, 8)]
)
def test_monte_carlo_samples_are_the_cpus_and_wait_for_nothing(device, layer):
    model, x = nn.Sequential(nn.Linear(8, 8), layer(), nn.Linear(8, 3)), torch.rand(4, 8)
    predictor = dx.MCPredictor(model, 6, seed=0, chunk_size=2)
    with dx.use_backend("cpu"):
        wanted = predictor.sample(x), predictor(x).mutual_information
    model, x = model.to(device), x.to(device)
    with no_waiting():
        samples = predictor.sample(x)
    torch.testing.assert_close((samples, predictor(x).mutual_information), wanted, check_device=False)


@pytest.mark.parametrize("name", ["mlp", "encoder"])
def test_a_prepared_prediction_waits_for_nothing(device, backend, name, kernel_calls):
    model, x = MODELS[name]()
    predictor = dx.MCPredictor(model, 3, seed=0, class_dim=-1)
    with dx.use_backend("cpu"):
        wanted = predictor(x).std
    model, x, prepared = model.to(device), x.to(device), predictor.prepare()
    prepared(x + 1)
    with no_waiting():
        std = prepared(x).std
    torch.testing.assert_close(std, wanted, check_device=False, rtol=1e-3, atol=1e-5)
    assert (("triton", "attention_alone") in [call[:2] for call in kernel_calls]) == (
        (name, backend) == ("encoder", "triton")
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_its_patched_masks(device, reentrant, launches):
    x = torch.ones(64, 64, device=device, requires_grad=True)
    with dx.patch():
        y = checkpoint(lambda x: F.dropout(x).square() / 2, x, use_reentrant=reentrant)
    y.sum().backward()
    assert len(launches) == 3
    assert torch.equal(x.grad, 2 * y)


@each
@pytest.mark.parametrize("index", [0, pytest.param(1, marks=two_gpus)])
def test_every_launch_goes_to_the_tensors_device_and_stream(device, operation, index):
    """The second call takes whatever the first has cached. The current device stays the first one."""
    x, key, side = torch.randn(4, 2, 2, 8), dx.make_key(2**64 - 1, 2**63), torch.cuda.Stream(index)
    with dx.use_backend("cpu"):
        wanted = value_and_gradient(partial(operation, key=key), x)
    x = x.to(index)
    side.wait_stream(torch.cuda.default_stream(index))
    with torch.cuda.stream(side), torch.cuda.device(0):
        for _ in range(2):
            with standin.launches() if standin.IS_ACTIVE else nullcontext([]) as found:
                results = value_and_gradient(partial(operation, key=key), x)
            assert {(launch.device, launch.stream) for launch in found} <= {(index, side.cuda_stream)}
            assert torch.cuda.current_device() == 0
            torch.testing.assert_close(results, wanted, rtol=1e-4, atol=1e-4, check_device=False)
