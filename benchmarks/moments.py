"""Time moment propagation beside sampling, and measure how far the moments are off.

Run ``python benchmarks/moments.py [--device cuda] [--out FOLDER] [--quick] [--errors]``.
"""

import torch
import torch.nn.functional as F
from mc_cases import parser
from torch import Tensor, nn

import dropout_ext as dx
from dropout_ext.bench import Result, save_results, table, time_interleaved

P = 0.5
Sizes = tuple[int, int, int]  # rows, in, out

SIZES = [(128, 1024, 1024), (1, 1024, 1024), (37, 1001, 777), (64, 784, 10), (256, 100, 100), (8, 4096, 1024)]
QUICK_SIZES = [(4, 32, 16), (1, 13, 7)]
DEEP_SIZES = [(64, 32, 4), (64, 128, 2), (64, 128, 8), (16, 512, 4)]  # rows, width, hidden layers


@torch.no_grad()
def time_moments(sizes: Sizes, device: torch.device, seconds: float) -> Result:
    rows, columns, outputs = sizes
    model = nn.Sequential(nn.Dropout(P), nn.Linear(columns, outputs), nn.ReLU()).to(device)
    x = torch.randn(rows, columns, device=device)
    calls = {
        "ours": lambda: dx.propagate_moments(model, x),
        "100 masks": lambda: torch.var_mean(torch.stack([model(x) for _ in range(100)]), 0),
    }
    names = {"case": "moments", "rows x in x out": " x ".join(map(str, sizes)), "dtype": "float32"}
    return Result(names, time_interleaved(calls, device, seconds))


@torch.no_grad()
def time_deep_moments(sizes: Sizes, device: torch.device, seconds: float) -> Result:
    rows, width, depth = sizes
    model, x = classifier(depth, nn.ReLU, width).to(device), torch.randn(rows, width, device=device)
    calls = {
        "ours": lambda: dx.propagate_moments(model, x),
        "diagonal": lambda: dx.propagate_moments(model, x, covariance="diagonal"),
        "200 masks in a batch": lambda: torch.var_mean(model[2:](model[:2](x).expand(200, -1, -1)), 0),
    }
    names = {"case": "deep moments", "rows x width x layers": " x ".join(map(str, sizes)), "dtype": "float32"}
    return Result(names, time_interleaved(calls, device, seconds))


def classifier(depth: int, activation: type[nn.Module], width: int) -> nn.Sequential:
    hidden = [part for _ in range(depth) for part in (nn.Linear(width, width), activation(), dx.Dropout(0.2))]
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def trained_network(depth: int, activation: type[nn.Module], width: int, steps: int) -> tuple[nn.Sequential, Tensor]:
    """A classifier of ten overlapping normal clusters, and inputs that it has not seen."""
    torch.manual_seed(0)
    centres = 0.5 * torch.randn(10, width)
    model = classifier(depth, activation, width)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        target = torch.randint(10, (64,))
        optimizer.zero_grad()
        F.cross_entropy(model(centres[target] + torch.randn(64, width)), target).backward()
        optimizer.step()
    return model, centres + torch.randn(10, width)


def print_moment_errors(width: int, steps: int, samples: int) -> None:
    print("| activation | hidden layers | full: std | full: mean | diagonal: std | diagonal: mean |")
    print("|---|---|---|---|---|---|")
    for activation in (nn.ReLU, nn.Sigmoid):
        for depth in (1, 2, 4, 8):
            model, x = trained_network(depth, activation, width, steps)
            with torch.no_grad():
                true_std, true_mean = torch.std_mean(model(x.expand(samples, -1, -1)), 0)
                both = [dx.propagate_moments(model, x, covariance) for covariance in ("full", "diagonal")]
            cells = [activation.__name__, str(depth)]
            for mean, variance in both:
                low, median, high = (variance.sqrt() / true_std).quantile(torch.tensor([0.05, 0.5, 0.95]))
                error = ((mean - true_mean).abs() / true_std).median()
                cells += [f"{median:.2f} ({low:.2f} to {high:.2f})", f"{error:.3f}"]
            print("|", " | ".join(cells), "|")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--errors", action="store_true", help="compare propagated moments with true samples instead")
    args = options.parse_args()
    if args.errors:
        return print_moment_errors(*((16, 2, 50) if args.quick else (128, 300, 10_000)))
    device, seconds = torch.empty(0, device=args.device).device, 0.005 if args.quick else 0.15
    shallow = [time_moments(sizes, device, seconds) for sizes in (QUICK_SIZES if args.quick else SIZES)]
    deep = [time_deep_moments(sizes, device, seconds) for sizes in ([(4, 8, 2)] if args.quick else DEEP_SIZES)]
    print(table(shallow), table(deep), sep="\n\n")
    if args.out:
        save_results(args.out / f"moments-{device.type}.json", shallow + deep, device)


if __name__ == "__main__":
    main()
