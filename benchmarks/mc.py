"""Time MCPredictor, prepared and not, beside the other ways to draw Monte Carlo samples, all with the same sites on.

Run ``python benchmarks/mc.py [--device cuda] [--out FOLDER]``. ``--compiled`` adds the exported module and the best
peer under ``torch.compile``. ``--libraries`` adds baal and torch-uncertainty, which have to be installed. The others
compute a mean and a deviation, and MCPredictor all of its statistics. The targets are for a CPU.
"""

import argparse
import copy
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from itertools import cycle

import mc_cases as cases
import torch
from torch import Tensor, nn

import dropout_ext as dx
from dropout_ext.bench import Result, save_results, table, time_interleaved

EAGER_PEERS = ("loop", "repeat", "converted loop", "converted repeat", "converted vmap", "baal", "torch-uncertainty")
TINY = {"vocab_size": 99, "hidden_size": 24, "num_hidden_layers": 1}

# name -> (builder, its sizes, the builder for --quick, and for ours and a contender the least speed-up)
SMALL_MLP, WIDE_MLP, LARGE_MLP = (
    partial(cases.mlp, widths) for widths in ((20, 128, 64, 3), (64, 256, 256, 256, 10), (784, 1024, 1024, 10))
)
TWICE = {("MCPredictor", "best eager peer"): 2.0}


def ahead(factor: float) -> dict[tuple[str, str], float]:
    return {("prepared", "repeat"): factor}


CASES = {
    "small-mlp-1": (SMALL_MLP, (1,), partial(SMALL_MLP, 1), ahead(2)),
    "small-mlp-1024": (SMALL_MLP, (1024,), partial(SMALL_MLP, 4), {}),
    "mlp-256": (WIDE_MLP, (128,), partial(WIDE_MLP, 1), TWICE),
    "mlp-1024": (LARGE_MLP, (256,), partial(LARGE_MLP, 1), TWICE),
    "mlp-1024-1": (LARGE_MLP, (1, 10), partial(LARGE_MLP, 1), ahead(1.5) | {("MCPredictor", "repeat"): 0.7}),
    "forecaster": (cases.forecaster, (40,), partial(cases.forecaster, 2), ahead(1)),
    "resnet18": (cases.resnet18, (1, 224), partial(cases.resnet18, 1, 8), {("MCPredictor", "one pass"): 1 / 1.15}),
    "efficientnet": (
        cases.efficientnet,
        (1, 224),
        partial(cases.efficientnet, 1, 8),
        {("prepared", "one pass"): 1 / 1.15, ("MCPredictor", "one pass"): 1 / 2.5},
    ),
    "unet": (cases.unet, (1, 64), partial(cases.unet, 1, 4), TWICE),
    "cnn": (cases.cnn, (32, 28), partial(cases.cnn, 1, 4), TWICE),
    **{
        f"minilm-{kind}": (cases.minilm, (kind, 12), partial(cases.minilm, kind, 2, **TINY), ahead(1.2))
        for kind in ("float32", "bfloat16", "int8")
    },
    "bert": (cases.bert, (1, 32), partial(cases.bert, 1, 2, **TINY), {}),
    **{
        family: (cases.generation, (family, 512, 6, 12), partial(cases.generation, family, 8, 1, 2), ahead(1))
        for family in ("gpt2", "t5")
    },
}

Contender = Callable[[Tensor], object]


def summarised(draw: Callable[[Tensor], Tensor]) -> Contender:
    """For a function that returns logits of shape (samples, batch, classes, ...)."""

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = draw(x).softmax(2)
        return probabilities.mean(0), probabilities.std(0)

    return run


def vmapped(model: nn.Module, samples: int, chunk: int) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.vmap(lambda _: model(x), randomness="different", chunk_size=chunk)(x.new_empty(samples))


def recipes(case: cases.Case, x: Tensor, samples: int, compiled: bool) -> dict[str, Contender]:
    """What a user could write, with PyTorch's dropout and with ours. vmap gets the best of three chunk sizes."""
    stock = dx.enable_dropout_only(copy.deepcopy(case.model), x)
    ours = dx.convert(copy.deepcopy(stock))
    draws = {
        "loop": lambda x: torch.stack([stock(x) for _ in range(samples)]),
        "repeat": lambda x: stock(torch.cat([x] * samples)).unflatten(0, (samples, -1)),
        "converted repeat": lambda x: ours(torch.cat([x] * samples)).unflatten(0, (samples, -1)),
        "converted loop": lambda x: torch.stack([ours(x) for _ in range(samples)]),
    }
    if case.batch_dim is not None or isinstance(case.model, cases.Forecaster):  # vmap cannot run these
        return {name: summarised(draw) for name, draw in draws.items()}
    trials = {str(chunk): partial(vmapped(ours, samples, chunk), x) for chunk in (4, 20, samples)}
    times = {chunk: min(timeit.repeat(trial, number=1, repeat=2)) for chunk, trial in trials.items()}
    best = draws["converted vmap"] = vmapped(ours, samples, int(min(times, key=times.get)))
    contenders = {name: summarised(draw) for name, draw in draws.items()}
    return contenders | ({"converted vmap, compiled": torch.compile(summarised(best))} if compiled else {})


def libraries(case: cases.Case, x: Tensor, samples: int) -> dict[str, Contender]:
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
    build, sizes, build_small, _ = CASES[name]
    torch.manual_seed(0)
    torch.compiler.reset()
    case = build_small() if args.quick else build(*sizes)
    model, samples = case.model.to(args.device).eval(), 3 if args.quick else case.samples
    inputs = [case.inputs().to(args.device) for _ in range(2)]

    predictor = dx.MCPredictor(model, samples, task=case.task, batch_dim=case.batch_dim)
    chunk = predictor.explain(inputs[0]).chunk_size or 1
    contenders = {"prepared": predictor.prepare(), "MCPredictor": predictor, "one pass": model}
    if args.compiled and case.batch_dim is None:
        chunked = dx.MCPredictor(model, samples, None, case.task, max(10, chunk))
        contenders["exported, compiled"] = torch.compile(chunked.export(inputs[0]))
    contenders |= recipes(case, inputs[0], samples, args.compiled)
    contenders |= libraries(case, inputs[0], samples) if args.libraries else {}
    calls = {label: on_changing_inputs(call, inputs) for label, call in contenders.items() if label not in args.without}
    timings = time_interleaved(calls, args.device, 0.001 if args.quick else 0.3 if args.device.type == "cpu" else 0.03)
    labels = {"model": name, "input": "x".join(map(str, inputs[0].shape)), "samples": str(samples)}
    return Result(labels, timings, {"chunk": chunk})


def verdicts(result: Result) -> list[str]:
    times = {name: timing.seconds for name, timing in result.timings.items()}
    times["best eager peer"] = min(seconds for name, seconds in times.items() if name in EAGER_PEERS)
    lines = []
    for (ours, other), target in CASES[result.labels["model"]][3].items():
        if ours in times and other in times:
            speedup = times[other] / times[ours]
            verdict = "met" if speedup >= target else "MISSED"
            lines.append(
                f"{result.labels['model']}, {ours} vs {other}: {speedup:.2f}x, target {target:.2f}x, {verdict}"
            )
    return lines


def main() -> None:
    parser = cases.parser(__doc__)
    parser.add_argument("--compiled", action="store_true", help="also time what torch.compile can do")
    parser.add_argument("--libraries", action="store_true", help="also time baal and torch-uncertainty")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--without", nargs="+", choices=EAGER_PEERS[:5], default=(), help="for a shorter run")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "There is a performance drop")  # vmap has no rule for some operators
    warnings.filterwarnings("ignore", "(?s).*quantiz.*deprecated")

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
