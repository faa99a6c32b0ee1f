"""Two gloo processes on loopback. Run as a script, this file is one of them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dropout_ext as dx

from .models import branch, mlp
from .test_statistics import FIELDS

pytestmark = pytest.mark.slow


def summary(result):
    return {name: getattr(result, name) for name in FIELDS}


def results(group):
    torch.manual_seed(0)
    found = {}
    for make in (mlp, branch):
        model, x = make()
        batches = [x, x[:3], x + 1]
        for samples in (2, 7):
            predictor = dx.MCPredictor(model, samples, seed=4, group=group)
            found[make.__name__, samples] = {
                "draws": predictor.sample(x),
                "call": summary(predictor(x)),
                "one batch": summary(predictor.predict_loader(batches[:1], progress=False)),
                **{
                    s: summary(predictor.predict_loader(batches, progress=False, split=s))
                    for s in ("batches", "samples")
                },
            }
    return found


def work(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    found = results(dist.group.WORLD)
    model, x = mlp()
    unseeded = dx.MCPredictor(torch.nn.parallel.DistributedDataParallel(model), 6, group=dist.group.WORLD)
    torch.manual_seed(rank)
    draws = unseeded.sample(x)
    with pytest.raises(ValueError, match=r"same inputs.*ranks \[1\]"):
        unseeded(x + rank)
    with pytest.raises(ValueError, match="same batches"):
        unseeded.predict_loader([x.roll(rank, 0)], progress=False)
    torch.save((found, draws), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_give_what_one_does(tmp_path):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    root = Path(__file__).parents[2]
    workers = [
        subprocess.Popen([sys.executable, "-m", __name__, str(rank), tmp_path], cwd=root, env=environment)
        for rank in range(2)
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    (first, first_draws), (second, second_draws) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, results(None))
    torch.testing.assert_close((first, first_draws), (second, second_draws), rtol=0, atol=0)
    assert len(first_draws.unique(dim=0)) == 6


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
