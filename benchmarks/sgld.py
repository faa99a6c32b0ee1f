"""Time an open-world training step against the same step with a plain autograd SGLD loop.

Run ``python benchmarks/sgld.py [--device cuda] [--out FOLDER]``. The target is twice the plain loop's speed.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from mc_cases import parser
from torch import Tensor, nn

from dropout_ext.bench import Result, save_results, table, time_interleaved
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


def training_step(width: int, criterion: Criterion, device: torch.device, own_head: bool = False) -> Callable[[], None]:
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

    return step


def measure(width: int, device: torch.device, seconds: float) -> Result:
    steps = {
        "OpenWorldHead": training_step(width, OpenWorldLoss(width).to(device), device),
        "any head": training_step(width, OpenWorldLoss(width).to(device), device, own_head=True),
        "plain loop": training_step(width, plain_loss(OpenWorldLoss(width).replay.to(device)), device),
    }
    return Result({"width": str(width)}, time_interleaved(steps, device, seconds))


def main() -> None:
    args = parser(__doc__).parse_args()
    widths, seconds = ([8], 0.001) if args.quick else ([32, 64, 128, 256, 512], 1.5)
    results = [measure(width, args.device, seconds) for width in widths]
    print(table(results))
    missed = [result.labels["width"] for result in results if result.speedup("plain loop") < TARGET]
    print(f"\nWidths below the target of {TARGET:g}x: {', '.join(missed) or 'none'}")
    if args.out:
        save_results(args.out / f"sgld-{args.device.type}.json", results, args.device)


if __name__ == "__main__":
    main()
