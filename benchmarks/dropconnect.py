"""Time DropConnect, fast dropout and moment propagation beside PyTorch, and measure how far the moments are off.

Run ``python benchmarks/dropconnect.py [--device cuda] [--out FOLDER] [--quick] [--moments | --errors]``.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext.bench import Result, save_results, table, time_interleaved

P = 0.5
Sizes = tuple[int, int, int]  # rows, in, out
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]

SIZES = [(128, 1024, 1024), (1, 1024, 1024), (37, 1001, 777), (64, 784, 10), (256, 100, 100), (8, 4096, 1024)]
QUICK_SIZES = [(4, 32, 16), (1, 13, 7)]
DEEP_SIZES = [(64, 32, 4), (64, 128, 2), (64, 128, 8), (16, 512, 4)]  # rows, width, hidden layers
# The least speed-up over each contender, on a CPU at the first size. Below 1, it bounds the slow-down.
TARGETS = {
    "per example": {"expand + bmm": 60, "dense": 1 / 10},
    "one mask": {"F.dropout(w)": 2.5, "dense": 1 / 1.3},
    "moments": {"100 masks": 20},
}


def expanded(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    masked = F.dropout(weight.expand(len(x), -1, -1), P)
    return torch.bmm(masked, x.unsqueeze(2)).squeeze(2) + F.dropout(bias.expand(len(x), -1), P)


CONTENDERS: dict[str, dict[str, Layer]] = {
    "per example": {"ours": partial(DF.dropconnect_linear, p=P), "expand + bmm": expanded, "dense": F.linear},
    "one mask": {
        "ours": partial(DF.dropconnect_linear, p=P, per_example=False),
        "F.dropout(w)": lambda x, weight, bias: F.linear(x, F.dropout(weight, P), bias),
        "dense": F.linear,
    },
    "fast dropout": {
        "ours": partial(DF.fast_dropout_linear, p=P),
        "F.dropout(x)": lambda x, weight, bias: F.linear(F.dropout(x, P), weight, bias),
        "dense": F.linear,
    },
}


def training_step(layer: Layer, sizes: Sizes, dtype: torch.dtype, device: torch.device) -> Callable[[], object]:
    rows, columns, outputs = sizes
    *inputs, grad_out = (
        torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        for shape in ((rows, columns), (outputs, columns), (outputs,), (rows, outputs))
    )
    return lambda: torch.autograd.grad(layer(*inputs), inputs, grad_out)


def peak_bytes(sizes: Sizes, device: torch.device) -> int:
    """What a first step with a mask for each example adds at its peak, results included."""
    if device.type == "cuda":
        step = training_step(CONTENDERS["per example"]["ours"], sizes, torch.float32, device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    # PyTorch does not count the kernels' scratch memory, and a used heap would hide it.
    return int(subprocess.check_output([sys.executable, __file__, "--resident", *map(str, sizes)]))


def resident_growth(sizes: Sizes) -> int:
    def peak() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    warm_up, step = (
        training_step(CONTENDERS["per example"]["ours"], each, torch.float32, torch.device("cpu"))
        for each in ((16, 64, 64), sizes)
    )
    warm_up()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    step()
    return peak() - before


def labels(case: str, sizes: Sizes, dtype: torch.dtype = torch.float32) -> dict[str, str]:
    return {"case": case, "rows x in x out": " x ".join(map(str, sizes)), "dtype": str(dtype).removeprefix("torch.")}


def time_layers(case: str, all_sizes: list[Sizes], device: torch.device, seconds: float) -> Iterator[Result]:
    for dtype in (torch.float32, torch.bfloat16) if device.type == "cuda" else (torch.float32,):
        for sizes in all_sizes:
            steps = {name: training_step(layer, sizes, dtype, device) for name, layer in CONTENDERS[case].items()}
            figures = {}
            if (case, sizes, dtype) == ("per example", all_sizes[0], torch.float32):
                rows, columns, outputs = sizes
                operands = 4 * (rows * columns + outputs * columns + rows * outputs)
                figures["peak memory / operands"] = peak_bytes(sizes, device) / operands
            yield Result(labels(case, sizes, dtype), time_interleaved(steps, device, seconds), figures)


@torch.no_grad()
def time_moments(sizes: Sizes, device: torch.device, seconds: float) -> Result:
    rows, columns, outputs = sizes
    model = nn.Sequential(nn.Dropout(P), nn.Linear(columns, outputs), nn.ReLU()).to(device)
    x = torch.randn(rows, columns, device=device)
    calls = {
        "ours": lambda: dx.propagate_moments(model, x),
        "100 masks": lambda: torch.var_mean(torch.stack([model(x) for _ in range(100)]), 0),
    }
    return Result(labels("moments", sizes), time_interleaved(calls, device, seconds))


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, help="folder for the results file")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, for a rehearsal")
    parser.add_argument("--moments", action="store_true", help="time only moment propagation, also in deep networks")
    parser.add_argument("--errors", action="store_true", help="compare propagated moments with true samples instead")
    parser.add_argument("--resident", type=int, nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.resident:
        return print(resident_growth(tuple(args.resident)))
    if args.errors:
        return print_moment_errors(*((16, 2, 50) if args.quick else (128, 300, 10_000)))

    device = torch.empty(0, device=args.device).device
    all_sizes = QUICK_SIZES if args.quick else SIZES
    seconds = 0.005 if args.quick else 0.02 if device.type == "cuda" else 0.15
    cases = () if args.moments else CONTENDERS
    groups: dict[str, list[Result]] = {}

    def keep(group: str, results: Iterable[Result]) -> None:
        for result in results:
            groups.setdefault(group, []).append(result)
            if args.out:
                path = args.out / f"{'moments' if args.moments else 'dropconnect'}-{device.type}.json"
                save_results(path, [each for part in groups.values() for each in part], device)

    for case in cases:
        keep(case, time_layers(case, all_sizes, device, seconds))
    keep("moments", (time_moments(sizes, device, seconds) for sizes in all_sizes))
    if args.moments:
        deep_sizes = [(4, 8, 2)] if args.quick else DEEP_SIZES
        keep("deep moments", (time_deep_moments(sizes, device, seconds) for sizes in deep_sizes))
    for case, results in groups.items():
        print(table(results), end="\n\n")
        for name, target in TARGETS.get(case, {}).items() if device.type == "cpu" and not args.quick else ():
            speedup = results[0].speedup(name)
            print(
                f"{case} vs {name}: {speedup:.3g}x, target {target:.3g}x, {'met' if speedup >= target else 'missed'}\n"
            )


if __name__ == "__main__":
    main()
