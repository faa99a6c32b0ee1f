"""Scores a million rows with MC dropout and writes the results to disk, in memory that does not grow.

Run ``python examples/score_rows.py FOLDER``. If it is killed, run it again: it goes on from the first batch that has
no file, and the seed gives that batch the result that an unbroken run would have.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import dropout_ext as dx

FEATURES = 20


def batches(rows: int, size: int) -> Iterator[Tensor]:
    """Stands for your own loader, which has to give the same batches in every run."""
    generator = torch.Generator().manual_seed(0)
    for first in range(0, rows, size):
        yield torch.randn(min(size, rows - first), FEATURES, generator=generator)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--batch", type=int, default=4096)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)  # stands for loading trained weights
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 3))
    mc = dx.MCPredictor(model, samples=50, seed=0).prepare()

    start = len(list(args.folder.glob("*.pt")))
    for index, result in enumerate(mc.iterate(batches(args.rows, args.batch), start, progress=True), start):
        # A file gets its name only once it is whole.
        torch.save(result, unfinished := args.folder / "unfinished")
        unfinished.replace(args.folder / f"{index:06}.pt")

    highest = max(torch.load(path).mutual_information.max().item() for path in args.folder.glob("*.pt"))
    print(f"The highest mutual information of a row is {highest:.4f} nats.")


if __name__ == "__main__":
    main()
