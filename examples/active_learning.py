"""Active learning on Fashion-MNIST: label a few images at a time, picked at random, by BALD or by BatchBALD."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from experiment import error_percent, from_command_line, train, write_table
from image_data import CLASSES, Data, Split
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import dropout_ext as dx

POOL = 10_000
FIRST_OF_EACH_CLASS = 2
PICKS = 20  # in each round
ROUNDS = 20
EPOCHS = 60
SAMPLES = 50


def at_random(model: nn.Module, pool: Tensor) -> Tensor:
    return torch.randperm(len(pool))[:PICKS]


def by_bald(model: nn.Module, pool: Tensor) -> Tensor:
    result = dx.MCPredictor(model, SAMPLES).predict_loader(pool.split(2048), progress=False)
    return result.mutual_information.topk(PICKS).indices


def by_batch_bald(model: nn.Module, pool: Tensor) -> Tensor:
    mc = dx.MCPredictor(model, SAMPLES, consistent=True)
    return dx.batch_bald(mc.predict_loader(pool.split(2048), keep_samples=True, progress=False).samples, PICKS)


METHODS = {"random": at_random, "BALD": by_bald, "BatchBALD": by_batch_bald}


def network(features: int) -> nn.Sequential:
    hidden = [nn.Linear(features, 128), nn.ReLU(), dx.Dropout(0.5), nn.Linear(128, 128), nn.ReLU(), dx.Dropout(0.5)]
    return nn.Sequential(*hidden, nn.Linear(128, CLASSES))


def learning_curve(
    pick: Callable[[nn.Module, Tensor], Tensor], data: Data, rounds: int, epochs: int, progress: tqdm
) -> dict[int, float]:
    """The held-out accuracy, in per cent, at each number of labels. Each round trains a new network."""
    x, target = (values[:POOL] for values in data.train)
    order = torch.randperm(len(x))
    is_labelled = torch.zeros(len(x), dtype=torch.bool)
    for label in range(CLASSES):
        is_labelled[order[target[order] == label][:FIRST_OF_EACH_CLASS]] = True
    curve = {}
    for _ in range(rounds):
        model = network(x.shape[1])
        train(model, F.cross_entropy, Split(x[is_labelled], target[is_labelled]), epochs, progress)
        curve[int(is_labelled.sum())] = 100 - error_percent(model, data.held_out)
        unlabelled = (~is_labelled).nonzero()[:, 0]
        is_labelled[unlabelled[pick(model, x[unlabelled])]] = True
    return curve


def plot(path: Path, curves: dict[str, list[dict[int, float]]]) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    ax = figure.subplots()
    for method, runs in curves.items():
        labels, accuracy = list(runs[0]), torch.tensor([list(run.values()) for run in runs])
        ax.plot(labels, accuracy.mean(0), label=method)
        ax.fill_between(labels, accuracy.amin(0), accuracy.amax(0), alpha=0.2)
    ax.set(xlabel="labelled images", ylabel="held-out accuracy, %", title="The mean and the range over the seeds")
    ax.legend()
    figure.savefig(path)


def main() -> None:
    data, epochs, seeds, out = from_command_line(__doc__, EPOCHS)
    rounds = min(ROUNDS, len(data.train.x) // 10 // PICKS)  # a small pool is not labelled beyond a tenth
    curves = defaultdict(list)
    with tqdm(total=seeds * len(METHODS) * rounds * epochs, unit="epoch") as progress:
        for seed in range(seeds):
            for method, pick in METHODS.items():
                progress.set_description(f"seed {seed}, {method}")
                torch.manual_seed(seed)
                curves[method].append(learning_curve(pick, data, rounds, epochs, progress))
    shown = list(curves["random"][0])[4::5]
    rows = {method: [{f"{n} labels": run[n] for n in shown} for run in runs] for method, runs in curves.items()}
    write_table(out / "active_learning_table.md", rows)
    plot(out / "active_learning.png", curves)


if __name__ == "__main__":
    main()
