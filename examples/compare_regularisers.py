"""Train one network on Fashion-MNIST with each regulariser, and compare test error and time an epoch."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from experiment import error_percent, from_command_line, train, write_table
from image_data import CLASSES, Split
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import dropout_ext as dx

# Regularisers matter where a network overfits. On all 50,000 images, ten epochs are too few for that.
TRAINING_IMAGES = 10_000
EPOCHS = 40
WIDTHS = (256, 128)
P = 0.2
ALPHA_P = 0.1

# Each builds what follows a hidden layer: its activation, then the next layer with its regulariser.
Block = Callable[[int, int], list[nn.Module]]
BLOCKS: dict[str, Block] = {
    "none": lambda m, n: [nn.ReLU(), nn.Linear(m, n)],
    "torch.nn.Dropout": lambda m, n: [nn.ReLU(), nn.Dropout(P), nn.Linear(m, n)],
    "Dropout": lambda m, n: [nn.ReLU(), dx.Dropout(P), nn.Linear(m, n)],
    "GaussianDropout": lambda m, n: [nn.ReLU(), dx.GaussianDropout(P), nn.Linear(m, n)],
    "UniformDropout": lambda m, n: [nn.ReLU(), dx.UniformDropout(P), nn.Linear(m, n)],
    "AlphaDropout with SELU": lambda m, n: [nn.SELU(), dx.AlphaDropout(ALPHA_P), nn.Linear(m, n)],
    "FastDropoutLinear": lambda m, n: [nn.ReLU(), dx.FastDropoutLinear(m, n, p=P)],
    "DropConnectLinear": lambda m, n: [nn.ReLU(), dx.DropConnectLinear(m, n, p=P)],
}


def network(features: int, block: Block) -> nn.Sequential:
    model = nn.Sequential(nn.Linear(features, WIDTHS[0]), *block(*WIDTHS), *block(WIDTHS[1], CLASSES))
    # SELU normalises itself only from weights of variance 1 / fan-in; the others get the same start.
    for parameter in model.parameters():
        if parameter.dim() == 2:
            nn.init.kaiming_normal_(parameter, nonlinearity="linear")
    return model


def plot(path: Path, results: dict[str, list[dict[str, float]]]) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    columns = list(results["none"][0])
    for ax, column in zip(figure.subplots(1, len(columns), sharey=True), columns, strict=True):
        for method, runs in results.items():
            ax.plot([run[column] for run in runs], [method] * len(runs), "o", color="C0", alpha=0.6)
        ax.set_xlabel(column)
        ax.grid(axis="y", color="0.9")
    figure.axes[0].invert_yaxis()
    figure.axes[-1].set_xlim(left=0)
    figure.suptitle("One dot a seed")
    figure.savefig(path)


def main() -> None:
    data, epochs, seeds, out = from_command_line(__doc__, EPOCHS)
    subset = Split(*(values[:TRAINING_IMAGES] for values in data.train))
    results = defaultdict(list)
    with tqdm(total=seeds * len(BLOCKS) * epochs, unit="epoch") as progress:
        for seed in range(seeds):
            for method, block in BLOCKS.items():
                progress.set_description(f"seed {seed}, {method}")
                torch.manual_seed(seed)
                model = network(subset.x.shape[1], block)
                seconds = train(model, F.cross_entropy, subset, epochs, progress)
                results[method].append(
                    {
                        "training error, %": error_percent(model, subset),
                        "held-out error, %": error_percent(model, data.held_out),
                        "ms an epoch": 1000 * seconds,
                    }
                )
    write_table(out / "regularisers_table.md", results)
    plot(out / "regularisers.png", results)


if __name__ == "__main__":
    main()
