import importlib

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from dropout_ext.uncertainty import ConfidenceLoss, OpenWorldHead, OpenWorldLoss

pytestmark = pytest.mark.slow


def penalty_after_one_step(rank):
    # Rank 0 is over budget, and so is the mean of the two means; the mean over all ten examples is under.
    confidence = torch.tensor([0.4] if rank == 0 else [0.9] * 9)
    criterion = ConfidenceLoss()
    criterion(torch.zeros(len(confidence), 4), confidence.logit(), torch.zeros(len(confidence)).long())
    return criterion.penalty


def open_world_gradients(rank, wrap):
    torch.manual_seed(0)
    head = OpenWorldHead(5, 3)
    model = wrap(nn.Sequential(nn.Linear(4, 5), head))
    torch.manual_seed(rank)
    criterion = OpenWorldLoss(5, steps=2)
    for _ in range(2):
        model.zero_grad()
        criterion(model(torch.randn(6, 4)), torch.arange(6) % 3, head).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def run_rank(rank, folder):
    # DistributedDataParallel imports Dynamo. Imported after the group exists, it keeps gloo's threads alive
    # past destroy_process_group, and they sometimes abort the process as it exits.
    importlib.import_module("torch._dynamo")
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    result = {
        "penalty": penalty_after_one_step(rank),
        "gradients": open_world_gradients(rank, DistributedDataParallel),
    }
    dist.destroy_process_group()
    torch.save(result, folder / f"{rank}.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        mp.spawn(run_rank, args=(folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_ranks_keep_one_penalty(ranks):
    assert float(ranks[0]["penalty"]) == float(ranks[1]["penalty"]) == pytest.approx(0.1 / 1.01)


def test_ranks_average_the_gradients_of_their_samples(ranks):
    expected = sum(open_world_gradients(rank, nn.Sequential) for rank in range(2)) / 2
    for result in ranks:
        assert_close(result["gradients"], expected)
