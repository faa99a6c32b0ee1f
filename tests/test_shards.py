"""DDP, FSDP2 and DTensor, in four gloo processes on loopback."""

import copy
import os
from datetime import timedelta
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import dropout_ext as dx
import dropout_ext.functional as DF

pytestmark = pytest.mark.slow

RANKS = 4


def gradients(model, x, seed):
    torch.manual_seed(seed)
    model(x).square().sum().backward()
    return [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()]


def check_data_parallel(rank, mesh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), dx.Dropout(), dx.FusedDropout(0.2, "gelu"), nn.Linear(16, 4))
    batches = torch.randn(RANKS, 5, 8)
    alone = [gradients(copy.deepcopy(model), batches[seed], seed) for seed in range(RANKS)]
    wanted = [sum(terms) / RANKS for terms in zip(*alone, strict=True)]
    for wrap in (nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
        torch.testing.assert_close(gradients(wrap(copy.deepcopy(model)), batches[rank], rank), wanted)


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


def spread(whole, mesh, placements):
    """A DTensor with this value. Partial sums get unequal terms, and the other placements their own values."""
    simple = [Replicate() if place.is_partial() else place for place in placements]
    local = distribute_tensor(whole.detach(), mesh, simple, src_data_rank=None).to_local().clone()
    for place, rank in zip(placements, mesh.get_coordinate() or (), strict=False):
        if place.is_partial():
            local = local * {"sum": (0.25, 0.75), "avg": (0.5, 1.5), "max": (1, 1)}[place.reduce_op][rank]
    spread = DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
    return spread.requires_grad_()


def assert_like_one_process(function, wholes, mesh, placements, grad_placements=None, compiled=None):
    """``placements`` has those of each input. Returns the sharded output."""
    results, grad_out = [], None
    inputs = [spread(whole, mesh, places) for whole, places in zip(wholes, placements, strict=True)]
    for run, tensors in ((function, [whole.detach().requires_grad_() for whole in wholes]), (compiled, inputs)):
        out = seeded(run or function, *tensors)
        state = torch.get_rng_state()
        if grad_out is None:
            grad_out = torch.randn_like(out)
        else:
            grad_out = spread(grad_out, mesh, grad_placements or [Replicate()] * mesh.ndim).detach()
        found = out, *torch.autograd.grad(out, tensors, grad_out)
        results.append([state, *(x.full_tensor() if isinstance(x, DTensor) else x for x in found)])
    torch.testing.assert_close(*results, msg=lambda text: f"{placements}, {grad_placements}: {text}")
    return out


def in_place(function):
    def run(x, **options):
        y = x.clone()
        assert function(y, 0.5, True, True, **options) is y
        return y

    return run


IN_PLACE = [in_place(DF.alpha_dropout), in_place(DF.gaussian_noise)]
NOISE = [
    DF.dropout,
    DF.dropout1d,
    DF.drop_path,
    partial(DF.alpha_dropout, training=True),
    DF.uniform_dropout,
    DF.gaussian_noise,
    partial(DF.gaussian_dropout, shared_dims=(0, 2)),
    partial(DF.feature_alpha_dropout, training=True),
    *IN_PLACE,
    lambda x, **options: DF.mc_dropout(x, 0.5, 3, kind="alpha", **options),
]
S0, S1, S2, R, SUM = Shard(0), Shard(1), Shard(2), Replicate(), Partial()
KEY = dx.make_key(3, 4)


def check_noise(line, square):
    # Five rows on four ranks leave the last with none.
    x = torch.randn(5, 6, 11, dtype=torch.float64)
    cases = [(line, [S0], [S2]), (line, [S2], [S0]), (square, [S1, S2], [SUM, S0]), (square, [S2, S2], [R, S1])]
    cases += [(square, [SUM, S1], [S2, R]), (square, [R, Partial("avg")], [SUM, SUM]), (square, [SUM, SUM], None)]
    for (n, function), (m, (mesh, placements, for_grad)) in product(enumerate(NOISE), enumerate(cases)):
        whole = x.mT.contiguous().mT if (n + m) % 3 == 0 else x
        run = partial(function, key=KEY) if (n + m) % 2 else function
        out = assert_like_one_process(run, [whole], mesh, [placements], for_grad)
        if function in IN_PLACE:  # it gets a clone, for which torch 2.13 reduces a partial sum
            placements = list(spread(whole, mesh, placements).clone().placements)
        assert out.dim() == 4 or (list(out.placements), out.stride()) == (placements, whole.stride()), (n, m)

    sharded = spread(x, square, [SUM, S1])
    grad_out = spread(x, square, [S2, S0]).detach()
    with CommDebugMode() as communication:
        torch.autograd.grad(DF.alpha_dropout(sharded, 0.5, True), sharded, grad_out)
    assert communication.get_total_counts() == 0
    assert_like_one_process(lambda x: DF.dropout(x, generator=torch.Generator().manual_seed(2)), [x], line, [[S1]])


def check_other_placements(rank, line, square):
    x = torch.randn(8, 4)
    assert_like_one_process(DF.gaussian_dropout, [x], square, [[Partial("max"), S1]])
    with pytest.raises(RuntimeError, match="cannot change in place"):
        DF.dropout(spread(x, square, [Partial("max"), S1]).detach(), inplace=True)
    strided = [_StridedShard(0, split_factor=2), S0]
    for function in (DF.dropout, in_place(DF.dropout)):
        assert list(assert_like_one_process(function, [x], square, [strided], strided).placements) == strided

    leaf, key = spread(x, line, [S0]), distribute_tensor(KEY, line, [R])
    for function in (
        DF.dropout,
        partial(DF.fused_dropout, activation="relu"),
        partial(add_norm, residual=None, weight=None),
    ):
        torch.testing.assert_close(function(leaf, key=key).full_tensor(), function(x, key=KEY))
    with pytest.raises(RuntimeError, match="leaf"):
        DF.dropout(leaf, inplace=True)
    assert torch.equal(leaf.full_tensor(), x)
    wrong = DTensor.from_local(torch.ones(3, 4), line, [S0], shape=x.shape, stride=x.stride())
    with pytest.raises(ValueError, match=r"should have a shard of shape \(2, 4\)"):
        DF.dropout(wrong)

    # Ranks outside the mesh hold nothing, but keep their generators in step.
    def chain(x):
        return DF.dropout_add_norm(DF.fused_dropout(DF.dropout(x), activation="relu"), x, None, shared_dims=(1,))

    pair = DeviceMesh("cpu", [0, 1])
    wanted, state = seeded(chain, x), torch.get_rng_state()
    out = seeded(chain, distribute_tensor(x, pair, [S0], src_data_rank=None))
    assert torch.equal(torch.get_rng_state(), state)
    if rank < 2:
        torch.testing.assert_close(out.to_local(), wanted.chunk(2)[rank])


def fused(x, residual, bias, **options):
    return DF.fused_dropout(x, 0.3, bias=bias, activation="gelu", residual=residual, **options)


def add_norm(x, residual, weight, **options):
    out, total = DF.dropout_add_norm(x, residual, weight, weight, 0.3, scale=weight, return_sum=True, **options)
    return out * total


def check_fusions(line, square):
    wholes = [torch.randn(shape, dtype=torch.float64) for shape in ((5, 6, 11), (5, 6, 11), (11,))]
    cases = [
        (line, [[S0], [S0], [R]], [S1]),
        (line, [[S2], [S1], [S0]], None),
        (square, [[S0, SUM], [S0, S1], [R, R]], [SUM, S2]),
        (square, [[S1, S2], [R, R], [S0, R]], [S0, S0]),
        (square, [[SUM, R], [R, R], [R, R]], None),
    ]
    functions = [fused, partial(fused, key=KEY), add_norm, partial(add_norm, key=KEY, shared_dims=(1,), norm="rms")]
    for function, (mesh, placements, for_grad) in product(functions, cases):
        assert_like_one_process(function, wholes, mesh, placements, for_grad)
    assert_like_one_process(partial(add_norm, training=False), wholes, *cases[0])


def check_compiled(square):
    def block(x, residual, weight):
        x = in_place(DF.alpha_dropout)(DF.dropout1d(x, key=KEY)) + DF.gaussian_dropout(x)
        return add_norm(fused(x, residual, weight), residual, weight)

    wholes = [torch.randn(shape) for shape in ((5, 6, 11), (5, 6, 11), (11,))]
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_like_one_process(block, wholes, square, [[S0, S2], [S0, S1], [R, R]], [S0, S1], compiled)
    keyed = partial(DF.alpha_dropout, training=True, key=KEY)
    assert_like_one_process(keyed, wholes[:1], square, [[SUM, S1]], [R, S1], torch.compile(keyed, fullgraph=True))
    # The ranks share a disk cache, and each has to find only its own graph there.
    for turn in range(RANKS):
        dist.barrier()
        if turn == dist.get_rank():
            x = spread(torch.ones(4, 6, 8), square, [S0, S1]).detach()
            assert torch.equal(torch.compile(lambda x: keyed(x), fullgraph=True)(x).to_local(), keyed(x).to_local())


def check_patched(square):
    def block(x, functions=F):
        return in_place(functions.alpha_dropout)(functions.dropout1d(functions.dropout(x)))

    x, compiled = torch.randn(5, 6, 11), torch.compile(block, fullgraph=True, backend="aot_eager")
    with dx.patch():
        for run, placements in product((None, compiled), ([S0, S2], [R, S1])):
            out = assert_like_one_process(block, [x], square, [placements], [S0, S1], run)
            torch.testing.assert_close(out.full_tensor(), seeded(block, x, DF))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 20), nn.Linear(20, 8)
        self.first, self.hidden, self.end = dx.Dropout(0.2), dx.FusedDropout(0.3, "gelu"), dx.DropoutAddNorm(8, 0.1)

    def forward(self, x):
        return self.end(self.down(self.hidden(self.up(self.first(x)))), residual=x)


def check_tensor_and_sequence_parallel(mesh):
    """The input and the output are cut along the sequence, and the hidden layer along its features."""
    alone, x = Block(), torch.randn(2, 12, 8)
    plan = {
        "up": ColwiseParallel(input_layouts=S1, use_local_output=False),
        "down": RowwiseParallel(output_layouts=S1, use_local_output=False),
        "end": SequenceParallel(),
    }
    parallel = parallelize_module(copy.deepcopy(alone), mesh, plan)
    wanted, out = seeded(alone, x), seeded(parallel, distribute_tensor(x, mesh, [S1]))
    assert out.placements == (S1,)
    torch.testing.assert_close(out.full_tensor(), wanted)
    (out.full_tensor() * x).sum().backward(), (wanted * x).sum().backward()
    torch.testing.assert_close(
        [p.grad.full_tensor() for p in parallel.parameters()], [p.grad for p in alone.parameters()]
    )


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=200), RANKS, rank)
    line, square = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 2))
    check_data_parallel(rank, line)
    for check, arguments in [
        (check_noise, (line, square)),
        (check_other_placements, (rank, line, square)),
        (check_fusions, (line, square)),
        (check_compiled, (square,)),
        (check_patched, (square,)),
        (check_tensor_and_sequence_parallel, (line,)),
    ]:
        seeded(check, *arguments)
    dist.barrier()
    dist.destroy_process_group()


def test_four_processes(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=RANKS)


def worker_with_a_gpu(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=200), 2, rank)
    torch.cuda.set_device(0)
    mesh = init_device_mesh("cuda", (2,))
    x = DTensor.from_local(torch.ones(2, 2, 8, 8, device="cuda"), mesh, [R])
    for function in (F.dropout, DF.gaussian_dropout, partial(DF.fused_dropout, activation="relu")):
        dist.tensor._random._rng_tracker = None  # as in a new process
        torch.manual_seed(rank)
        with dx.patch():
            masks = [function(x).to_local().cpu() for _ in range(2)]
        both = [None, None]
        dist.all_gather_object(both, masks)
        torch.testing.assert_close(*both, rtol=0, atol=0)
        assert not torch.equal(*masks)
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch brings only the generators of GPUs into step")
def test_ranks_with_seeds_of_their_own_start_from_the_first(tmp_path):
    torch.multiprocessing.spawn(worker_with_a_gpu, (tmp_path / "store",), nprocs=2)
