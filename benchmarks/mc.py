"""Time MCPredictor beside the other ways to draw 100 Monte Carlo samples, all with the same sites on.

Run ``python benchmarks/mc.py [--device cuda] [--out FOLDER]``. ``--peers`` adds baal and torch-uncertainty, which
have to be installed. The others compute a mean and a deviation, and MCPredictor all of its statistics. The targets
are for a CPU.
"""

import argparse
import copy
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import cycle

import mc_cases as cases
import torch
from torch import Tensor

import dropout_ext as dx
from dropout_ext.bench import Result, save_results, table, time_interleaved

NOT_PEERS = ("MCPredictor", "floor", "one pass")
AT_THE_FLOOR = {"floor": 1 / 1.15, "best peer": 1}
TINY_BERT = {"vocab_size": 99, "dim": 24, "hidden_dim": 24, "n_layers": 1}

# name -> (builder, its sizes, its sizes for --quick, the least speed-up over each contender)
CASES = {
    "small-mlp-8": (partial(cases.mlp, (20, 128, 64, 3)), (8,), (2,), {"loop": 6}),
    "small-mlp-1024": (partial(cases.mlp, (20, 128, 64, 3)), (1024,), (4,), {"loop": 6, "best peer": 2}),
    "large-mlp": (partial(cases.mlp, (784, 1024, 1024, 10)), (256,), (1,), {"loop": 2.5, "floor": 1 / 1.15}),
    "resnet18": (cases.resnet18, (1, 128), (1, 8), {"one pass": 1 / 1.5, "best peer": 3, "best library": 3}),
    "unet": (cases.unet, (1, 64), (1, 4), AT_THE_FLOOR),
    "cnn": (cases.cnn, (32, 28), (1, 4), AT_THE_FLOOR),
    "distilbert": (cases.distilbert, (1, 12), (1, 2), AT_THE_FLOOR),
}

Contender = Callable[[Tensor], object]


def summarised(draw: Callable[[Tensor], Tensor]) -> Contender:
    """For a function that returns logits of shape (samples, batch, classes, ...)."""

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = draw(x).softmax(2)
        return probabilities.mean(0), probabilities.std(0)

    return run


def recipes(case: cases.Case, x: Tensor, samples: int) -> dict[str, Contender]:
    model = dx.enable_dropout_only(copy.deepcopy(case.model), x)

    def vmapped(x: Tensor) -> Tensor:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about operators that it has no rule for
            return torch.vmap(lambda _: model(x), randomness="different")(torch.empty(samples, device=x.device))

    draws = {
        "loop": lambda x: torch.stack([model(x) for _ in range(samples)]),
        "repeat": lambda x: model(torch.cat([x] * samples)).unflatten(0, (samples, -1)),
        "vmap": vmapped,
    }
    return {name: summarised(draw) for name, draw in draws.items()}


def peers(case: cases.Case, x: Tensor, samples: int) -> dict[str, Contender]:
    """Neither finds attention dropout, so `enable_dropout_only` turns it on for them."""
    from baal.bayesian.caching_utils import MCCachingModule
    from baal.bayesian.dropout import MCDropoutModule
    from baal.modelwrapper import ModelWrapper, TrainingArgs
    from torch_uncertainty.methods.mc_dropout import mc_dropout

    cached = dx.enable_dropout_only(MCCachingModule(MCDropoutModule(copy.deepcopy(case.model))), x)
    baal = ModelWrapper(cached, TrainingArgs(use_cuda=False, replicate_in_memory=False))
    batched = mc_dropout(copy.deepcopy(case.model), samples, on_batch=True).eval()
    dx.enable_dropout_only(batched.core_model, x)
    return {
        "baal": summarised(lambda x: baal.predict_on_batch(x, samples).movedim(-1, 0)),
        "torch-uncertainty": summarised(lambda x: batched(x).unflatten(0, (samples, -1))),
    }


def on_changing_inputs(contender: Contender, inputs: list[Tensor]) -> Callable[[], object]:
    """A cache that outlives a call would otherwise skip the prefix altogether."""
    upcoming = cycle(inputs)
    return lambda: contender(next(upcoming))


@torch.no_grad()
def measure(name: str, args: argparse.Namespace) -> Result:
    build, sizes, quick_sizes, _ = CASES[name]
    torch.manual_seed(0)
    case = build(*quick_sizes, **(TINY_BERT if build is cases.distilbert else {})) if args.quick else build(*sizes)
    samples = 3 if args.quick else 100
    model = case.model.to(args.device).eval()
    inputs = [case.inputs().to(args.device) for _ in range(2)]

    model(inputs[0])  # PyTorch's own start-up is no part of our first call
    start = time.perf_counter()
    predictor = dx.MCPredictor(model, samples, task=case.task)
    predictor(inputs[0]).mean.cpu()
    first_call = time.perf_counter() - start

    contenders = {"MCPredictor": predictor, "floor": cases.floor(case, samples), "one pass": model}
    contenders |= recipes(case, inputs[0], samples) | (peers(case, inputs[0], samples) if args.peers else {})
    calls = {
        label: on_changing_inputs(contender, inputs)
        for label, contender in contenders.items()
        if label not in args.without
    }
    timings = time_interleaved(calls, args.device, 0.001 if args.quick else 0.3 if args.device.type == "cpu" else 0.03)
    figures = {"first call, ms": 1e3 * first_call, "chunk": predictor.explain(inputs[0]).chunk_size or 1}
    return Result({"model": name, "input": "x".join(map(str, inputs[0].shape))}, timings, figures)


def verdicts(result: Result) -> list[str]:
    speedups = {name: result.speedup(name) for name in result.timings}
    speedups["best peer"] = min(speedup for name, speedup in speedups.items() if name not in NOT_PEERS)
    if "baal" in speedups:
        speedups["best library"] = min(speedups["baal"], speedups["torch-uncertainty"])
    lines = []
    for contender, target in CASES[result.labels["model"]][3].items():
        if (speedup := speedups.get(contender)) is None:
            continue
        verdict = "met" if speedup >= target else "MISSED"
        lines.append(f"{result.labels['model']} vs {contender}: {speedup:.2f}x, target {target:.2f}x, {verdict}")
    return lines


def main() -> None:
    parser = cases.parser(__doc__)
    parser.add_argument("--peers", action="store_true", help="also time baal and torch-uncertainty")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--without", nargs="+", choices=("loop", "repeat", "vmap"), default=(), help="for a shorter run"
    )
    args = parser.parse_args()

    results = []
    for name in args.models:
        results.append(measure(name, args))
        if args.out:
            save_results(args.out / f"mc-{name}-{args.device.type}.json", results[-1:], args.device)
    print(table(results))
    if args.device.type == "cpu" and not args.quick:
        print("", *(line for result in results for line in verdicts(result)), sep="\n")


if __name__ == "__main__":
    main()
