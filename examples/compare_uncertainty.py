"""Compare six kinds of uncertainty on Fashion-MNIST, with MNIST digits and noise as outliers."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from experiment import from_command_line, write_table
from image_data import Data
from matplotlib.figure import Figure
from tqdm import tqdm
from uncertainty_methods import TRAINERS, Predictor

from dropout_ext import uncertainty as U
from dropout_ext.bench import time_interleaved

EPOCHS = 15
TIMED_BATCH = 256


@torch.no_grad()
def measure(predict: Predictor, data: Data) -> dict[str, float]:
    probabilities, familiar = predict(data.held_out.x)
    calibration = U.calibration_metrics(probabilities, data.held_out.target)
    row = {"accuracy, %": 100 * calibration.accuracy, "ECE, %": 100 * calibration.ece}
    for name, x in data.outliers.items():
        detection = U.detection_metrics(familiar, predict(x)[1])
        row[f"{name} AUROC, %"] = 100 * detection.auroc
        row[f"{name} FPR, %"] = 100 * detection.fpr_at_95_tpr
    return row


@torch.no_grad()
def inference_milliseconds(predictors: dict[str, Predictor], data: Data) -> dict[str, float]:
    batch = data.held_out.x[:TIMED_BATCH]
    calls = {method: partial(predict, batch) for method, predict in predictors.items()}
    return {method: 1000 * timing.seconds for method, timing in time_interleaved(calls, batch.device).items()}


@torch.no_grad()
def plot(out: Path, predictors: dict[str, Predictor], data: Data) -> None:
    reliability, histograms = (Figure(figsize=(11, 6.5), layout="constrained") for _ in range(2))
    for index, (method, predict) in enumerate(predictors.items(), start=1):
        probabilities, familiar = predict(data.held_out.x)
        scores = {"held-out": familiar} | {name: predict(x)[1] for name, x in data.outliers.items()}
        ax = reliability.add_subplot(2, 3, index, title=method)
        U.reliability_diagram(probabilities, data.held_out.target, ax=ax)
        U.score_histogram(scores, ax=histograms.add_subplot(2, 3, index, title=method))
    reliability.savefig(out / "reliability.png")
    histograms.savefig(out / "scores.png")


def main() -> None:
    data, epochs, seeds, out = from_command_line(__doc__, EPOCHS)
    results = defaultdict(list)
    with tqdm(total=seeds * len(TRAINERS) * epochs, unit="epoch") as progress:
        for seed in range(seeds):
            predictors: dict[str, Predictor] = {}
            for trainer in TRAINERS:
                progress.set_description(f"seed {seed}, {trainer.__name__.replace('_', ' ')}")
                torch.manual_seed(seed)
                predictors.update(trainer(data, epochs, progress))
            for method, milliseconds in inference_milliseconds(predictors, data).items():
                row = measure(predictors[method], data)
                results[method].append(row | {f"ms for {TIMED_BATCH} images": milliseconds})
    write_table(out / "uncertainty_table.md", results)
    plot(out, predictors, data)


if __name__ == "__main__":
    main()
