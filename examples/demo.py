"""Trains a small network on scikit-learn's digits, times dropout, and pictures what the network is unsure of."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import dropout_ext as dx
from dropout_ext.bench import Result, table, time_interleaved
from dropout_ext.mc import Prediction

TEST_DIGITS, SAMPLES, SHOWN = 450, 100, 8


def network(dropout: type[nn.Dropout]) -> nn.Module:
    hidden = nn.Linear(64, 256), nn.ReLU(), dropout(0.3), nn.Linear(256, 256), nn.ReLU(), dropout(0.3)
    return nn.Sequential(*hidden, nn.Linear(256, 10))


def train(model: nn.Module, x: Tensor, labels: Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    model.train()
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), labels[batch]).backward()
            optimizer.step()


def speed(predictor: dx.MCPredictor, x: Tensor, seconds: float) -> str:
    stock, big = network(nn.Dropout), torch.randn(1024, 1024, requires_grad=True)
    stock.load_state_dict(predictor.model.state_dict())

    def backward(layer: nn.Module) -> Callable[[], object]:
        return lambda: torch.autograd.grad(layer(big), big, big)

    @torch.no_grad()
    def loop() -> tuple[Tensor, Tensor]:
        return torch.std_mean(torch.stack([stock(x).softmax(-1) for _ in range(SAMPLES)]), 0)

    ours, theirs = dx.Dropout(0.3), nn.Dropout(0.3)
    cases = {
        "dropout of 1024 x 1024, forward": (lambda: ours(big), lambda: theirs(big)),
        "dropout of 1024 x 1024, forward + backward": (backward(ours), backward(theirs)),
        f"{SAMPLES} Monte Carlo samples of {len(x)} digits": (lambda: predictor(x), loop),
    }
    timings = {
        name: time_interleaved({"dropout_ext": first, "PyTorch": second}, x.device, seconds)
        for name, (first, second) in cases.items()
    }
    return table([Result({"case": name}, timing) for name, timing in timings.items()])


def picture(x: Tensor, labels: Tensor, result: Prediction) -> Figure:
    order = result.entropy.argsort()
    figure = Figure(figsize=(1.4 * SHOWN, 4.6), layout="constrained")
    rows = {"Most certain": order[:SHOWN], "Least certain (wrong predictions in red)": order.flip(0)[:SHOWN]}
    for panel, (title, indices) in zip(figure.subfigures(2), rows.items(), strict=True):
        panel.suptitle(title, fontweight="bold")
        for axes, i in zip(panel.subplots(1, SHOWN), indices, strict=True):
            guess = int(result.mean[i].argmax())
            axes.imshow(x[i].view(8, 8).numpy(), cmap="gray_r", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[], xlabel=f"p = {result.mean[i, guess]:.2f} ± {result.std[i, guess]:.2f}")
            axes.set_title(f"{labels[i]}, read as {guess}", color="black" if guess == labels[i] else "red", size=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the picture")
    parser.add_argument("--quick", action="store_true", help="train and time only briefly")
    args = parser.parse_args()

    torch.manual_seed(0)
    images, targets = load_digits(return_X_y=True)
    order = torch.randperm(len(images))
    x, labels = torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(targets)[order]
    model = network(dx.Dropout)
    train(model, x[TEST_DIGITS:], labels[TEST_DIGITS:], epochs=3 if args.quick else 30)
    x, labels = x[:TEST_DIGITS], labels[:TEST_DIGITS]
    print(f"Accuracy on {len(x)} held-out digits: {(model.eval()(x).argmax(1) == labels).float().mean():.1%}\n")

    predictor = dx.MCPredictor(model, SAMPLES, seed=0)
    print(predictor.explain(x), end="\n\n")
    result = predictor(x)
    right = (result.mean.argmax(1) == labels).float()
    surest = result.entropy.argsort()[: len(x) * 9 // 10]
    print(f"Accuracy of the mean of {SAMPLES} samples: {right.mean():.1%}")
    print(f"Accuracy without the least certain tenth: {right[surest].mean():.1%}\n")

    print(speed(predictor, x[:32] if args.quick else x, seconds=0.01 if args.quick else 0.3))
    args.out.mkdir(parents=True, exist_ok=True)
    picture(x, labels, result).savefig(path := args.out / "digits.png")
    print(f"\nThe most and least certain digits: {path}")


if __name__ == "__main__":
    main()
