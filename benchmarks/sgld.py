"""Time an open-world training step against the same step with a plain autograd SGLD loop.

Run ``python benchmarks/sgld.py [--device cuda]``. The target is twice the plain loop's speed.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dropout_ext.uncertainty import OpenWorldHead, OpenWorldLoss

TARGET = 2.0
CLASSES, BATCH, CHAINS = 10, 128, 64
Criterion = Callable[[Tensor, Tensor, nn.Module], Tensor]


def plain_loss(replay: Tensor) -> Criterion:
    """Return OpenWorldLoss with its defaults, as one would write it directly."""

    def loss(logits: Tensor, target: Tensor, head: nn.Module) -> Tensor:
        rows = torch.randint(len(replay), (CHAINS,), device=replay.device)
        z = replay[rows]
        z = torch.where(torch.rand_like(z[:, :1]) < 0.05, torch.empty_like(z).uniform_(-0.1, 0.1), z)
        for _ in range(100):
            z.requires_grad_()
            (gradient,) = torch.autograd.grad((head(z).softmax(1)[:, -1] + 1e-12).log().sum(), z)
            z = z.detach() - gradient + 0.001 * torch.randn_like(z)
        replay[rows] = z
        return F.cross_entropy(logits, target) - 0.1 * head(z).log_softmax(1)[:, -1].mean()

    return loss


def training_step(width: int, criterion: Criterion, device: str, own_head: bool = False) -> Callable[[], None]:
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, width)).to(device)
    built_in = OpenWorldHead(width, CLASSES, width).to(device)
    head = nn.Sequential(nn.ReLU(), built_in.hidden, nn.ReLU(), built_in.classifier) if own_head else built_in
    optimizer = torch.optim.SGD([*backbone.parameters(), *head.parameters()], 0.01)
    x, target = torch.randn(BATCH, 784, device=device), torch.randint(CLASSES, (BATCH,), device=device)

    def step() -> None:
        optimizer.zero_grad()
        criterion(head(backbone(x)), target, head).backward()
        optimizer.step()
        torch.get_device_module(device).synchronize()

    return step


def median_milliseconds(steps: list[Callable[[], None]], rounds: int) -> list[float]:
    """Time the steps in turn, so that a change in the machine's load falls on all of them."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, own in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            own.append(1000 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=50)
    args = parser.parse_args()

    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads\n")
    print(f"| width | plain loop, ms | any head, ms | OpenWorldHead, ms | speed-up | {TARGET:g}x |")
    print("|---|---|---|---|---|---|")
    for width in (32, 64, 128, 256, 512):
        steps = [
            training_step(width, plain_loss(OpenWorldLoss(width).replay.to(args.device)), args.device),
            training_step(width, OpenWorldLoss(width).to(args.device), args.device, own_head=True),
            training_step(width, OpenWorldLoss(width).to(args.device), args.device),
        ]
        plain, any_head, ours = median_milliseconds(steps, args.rounds)
        verdict = "met" if plain / ours >= TARGET else "missed"
        print(f"| {width} | {plain:.1f} | {any_head:.1f} | {ours:.1f} | {plain / ours:.2f}x | {verdict} |")


if __name__ == "__main__":
    main()
