"""DDP, FSDP2 and DTensor, in two gloo processes on loopback."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import dropout_ext as dx
import dropout_ext.functional as DF


def gradients(model, x, seed):
    torch.manual_seed(seed)
    model(x).square().sum().backward()
    return [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()]


def check_data_parallel(rank, mesh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), dx.Dropout(), dx.FusedDropout(0.2, "gelu"), nn.Linear(16, 4))
    batches = torch.randn(2, 5, 8)
    alone = [gradients(copy.deepcopy(model), batches[seed], seed) for seed in range(2)]
    wanted = [(first + second) / 2 for first, second in zip(*alone, strict=True)]
    for wrap in (nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
        torch.testing.assert_close(gradients(wrap(copy.deepcopy(model)), batches[rank], rank), wanted)


def check_dtensor(mesh):
    def seeded(function):
        torch.manual_seed(1)
        return function(x).to_local()

    for placement in (Shard(0), Replicate()):
        x = distribute_tensor(torch.ones(8, 16), mesh, [placement])
        wanted = seeded(nn.Dropout())
        assert torch.equal(seeded(dx.Dropout()), wanted)
        assert torch.equal(seeded(dx.FusedDropout(0.5, "relu")), wanted)
        torch.compiler.reset()
        compiled = (
            torch.compile(module, fullgraph=True, backend="aot_eager") for module in (nn.Dropout(), dx.Dropout())
        )
        assert torch.equal(*map(seeded, compiled))
        with dx.patch():
            assert torch.equal(seeded(nn.Dropout()), wanted)
        with pytest.raises(RuntimeError, match="cannot take a DTensor"):
            DF.gaussian_dropout(x)


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    check_data_parallel(rank, mesh)
    check_dtensor(mesh)
    dist.destroy_process_group()


def test_two_processes(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
