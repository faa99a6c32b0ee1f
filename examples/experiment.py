"""What the experiments share: their options, the training loop and the table of results."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from image_data import Data, Split, fashion_mnist, small_digits
from torch import Tensor, nn
from tqdm import tqdm

BATCH_SIZE = 128
LEARNING_RATE = 0.002


class Experiment(NamedTuple):
    data: Data
    epochs: int
    seeds: int
    out: Path


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def from_command_line(description: str, epochs: int) -> Experiment:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="folder with Fashion-MNIST's .gz files (default: download)")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the table and pictures")
    parser.add_argument("--epochs", type=_count, default=epochs)
    parser.add_argument("--seeds", type=_count, help="default: 3, or 1 with --quick")
    parser.add_argument("--validation", action="store_true", help="report on the validation set, for tuning")
    parser.add_argument("--quick", action="store_true", help="use scikit-learn's small digits: takes seconds")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    data = small_digits(args.validation) if args.quick else fashion_mnist(args.data, args.validation)
    return Experiment(data, args.epochs, args.seeds or (1 if args.quick else 3), args.out)


def train(model: nn.Module, loss: Callable[..., Tensor], split: Split, epochs: int, progress: tqdm) -> float:
    """Minimise ``loss(model(x), target)``. End in eval mode and return the median seconds an epoch."""
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    steps = epochs * math.ceil(len(split.x) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=steps)
    seconds = []
    for _ in range(epochs):
        start = time.perf_counter()
        for rows in torch.randperm(len(split.x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            loss(model(split.x[rows]), split.target[rows]).backward()
            optimizer.step()
            schedule.step()
        seconds.append(time.perf_counter() - start)
        progress.update()
    model.eval()
    return statistics.median(seconds)


@torch.no_grad()
def error_percent(model: nn.Module, split: Split) -> float:
    return 100 * float((model(split.x).argmax(1) != split.target).double().mean())


def write_table(path: Path, results: dict[str, list[dict[str, float]]]) -> None:
    """Print and save a Markdown row for each method, with the mean and standard deviation over its seeds."""
    columns = list(next(iter(results.values()))[0])
    rows = [["method", *columns], ["---"] * (1 + len(columns))]
    for method, runs in results.items():
        rows.append([method, *(_cell([run[column] for run in runs]) for column in columns)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    path.write_text(table, encoding="utf-8")
    print(table)


def _cell(values: list[float]) -> str:
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{spread}"
