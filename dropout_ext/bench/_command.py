"""``python -m dropout_ext bench``."""

import argparse
import math
import os
from contextlib import suppress
from pathlib import Path

import torch
from tqdm import tqdm

from .. import backends
from .._cli.info import environment
from .._core.text import printable
from . import _suites
from ._case import DTYPES, INTERFACES, LAYOUTS, PASSES, Case, measure
from ._operations import operations
from ._results import Result, load_results, save_results
from ._table import table

_MOST_ELEMENTS = 2**30
_MOST_CASES = 2000
# A shape for each rank that some operation needs.
_SHAPES = {3: (32, 128, 256), 4: (16, 64, 32, 32), 5: (8, 32, 16, 16, 16)}
_SHAPE_HELP = (
    "such as 64x1024; for attention it is batch x heads x tokens x width, for dropconnect and fast_dropout "
    "rows x in x out, and for mc_predict rows x width"
)


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.replace(",", "x").split("x")
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"a shape is positive sizes such as 64x1024, not {text!r}")
    return tuple(map(int, sizes))


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"has to be positive, not {text}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cases = parser.add_argument_group(
        "cases",
        "Each of these narrows the suite, or the results of --load. Otherwise a shape or no match makes new cases.",
    )
    cases.add_argument(
        "--suite", choices=["default", "full", "gpu", "attention", "dropconnect", "sweep"], default="default"
    )
    cases.add_argument("--op", nargs="+", choices=list(operations()))
    cases.add_argument("--shape", nargs="+", type=_shape, help=_SHAPE_HELP)
    cases.add_argument("--dtype", nargs="+", choices=DTYPES)
    cases.add_argument("--layout", nargs="+", choices=LAYOUTS)
    cases.add_argument("--pass", dest="passes", nargs="+", choices=PASSES, help="backward includes forward")
    cases.add_argument("--through", dest="interface", nargs="+", choices=INTERFACES)
    cases.add_argument("--seed", type=int, default=0, help="draws the sweep's cases")
    cases.add_argument("--count", type=int, default=130, help="cases in the sweep")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", choices=backends.NAMES, help="instead of the device's default")
    parser.add_argument("--compile", action="store_true", help="also time PyTorch under torch.compile")
    parser.add_argument("--seconds", type=_positive, default=0.2, help="for each contender in each case")
    parser.add_argument("--json", type=Path, help="save the results")
    parser.add_argument("--chart", type=Path, help="save a picture (needs matplotlib)")
    parser.add_argument("--load", type=Path, help="show saved results instead of measuring")


def _cases(options: argparse.Namespace) -> list[Case]:
    if not 1 <= options.count <= _MOST_CASES:
        raise ValueError(f"--count has to be between 1 and {_MOST_CASES:,}, not {options.count}")
    chosen = {name: getattr(options, name) for name in ("op", "dtype", "layout", "passes", "interface")}
    if not options.shape:
        sweep = options.suite == "sweep"
        suite = _suites.sweep(options.seed, options.count) if sweep else getattr(_suites, options.suite)()
        matches = [c for c in suite if all(not wanted or getattr(c, name) in wanted for name, wanted in chosen.items())]
        if matches and all({getattr(c, name) for c in matches} >= set(wanted or ()) for name, wanted in chosen.items()):
            return matches

    cases = []
    names = {"dtype": "dtypes", "layout": "layouts", "passes": "passes", "interface": "interfaces"}
    axes = {names[name]: wanted for name, wanted in chosen.items() if wanted and name != "op"}
    for op in options.op or ["dropout"]:
        operation = operations()[op]
        ranks = operation.ranks or (4,)
        shapes = options.shape or [operation.usual_shape or _SHAPES[4 if 4 in ranks else ranks[0]]]
        taken = (shape for shape in shapes if len(shape) in (operation.ranks or (len(shape),)))
        if (elements := max(map(operation.largest, taken), default=0)) > _MOST_ELEMENTS:
            raise ValueError(f"{op} would write {elements:,} elements; the limit is {_MOST_ELEMENTS:,}")
        cases += _suites.grid([op], shapes, **axes)
    if not cases:
        asked = {name: wanted for name, wanted in (chosen | {"shape": options.shape}).items() if wanted}
        raise ValueError(f"no operation can be called with {asked}")
    return cases


def _measured(options: argparse.Namespace) -> tuple[dict[str, str], list[Result]]:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch sees no GPU")
    device = torch.empty(0, device=options.device).device
    if options.backend and (reason := backends.why_unavailable(options.backend, device)):
        raise ValueError(f"the {options.backend} backend cannot run on {device}: {reason}")
    results = []
    for case in (progress := tqdm(_cases(options), unit="case", leave=False, disable=None)):
        progress.set_postfix_str(f"{case.op} {case.labels()['shape']}")
        results.append(measure(case, device, options.seconds, options.compile, options.backend))
        if options.json:  # after each case, so that an interrupted run keeps what it has
            save_results(options.json, results, device)
    return environment(device), results


def _loaded(options: argparse.Namespace) -> tuple[dict[str, str], list[Result]]:
    facts, results = load_results(options.load)
    if not results:
        raise ValueError(f"{options.load} holds no results")
    filters = {
        "op": options.op,
        "shape": ["x".join(map(str, shape)) for shape in options.shape or ()],
        "dtype": options.dtype,
        "layout": options.layout,
        "pass": [Case("dropout", (), passes=each).labels()["pass"] for each in options.passes or ()],
        "through": options.interface,
        "backend": options.backend and [options.backend],
    }
    for label, wanted in filters.items():
        if wanted:
            present = sorted({result.labels[label] for result in results if label in result.labels})
            results = [result for result in results if result.labels.get(label) in wanted]
            if not results:
                there = f"the choices are {', '.join(present)}" if present else "they have no such label"
                raise ValueError(f"no results in {options.load} are left with --{label} {' or '.join(wanted)}; {there}")
    return facts, results


def _check_writable(option: str, path: Path) -> None:
    """Finds out before a long run, and without creating anything, whether its output can be saved."""
    for existing in (path, *path.absolute().parents):
        with suppress(FileNotFoundError, NotADirectoryError):  # `exists` would also hide a name that is too long
            existing.stat()
            break
    if existing.is_dir() == (existing == path):
        raise ValueError(f"{option} {path}: {existing} is {'a folder' if existing == path else 'not a folder'}")
    if not os.access(existing, os.W_OK):
        raise ValueError(f"{option} {path}: there is no permission to write to {existing}")


def run(options: argparse.Namespace) -> None:
    if options.load and options.json:
        raise ValueError("--load measures nothing, so there is nothing for --json to save")
    if options.json:
        _check_writable("--json", options.json)
    if options.chart:
        from ._chart import check_chart_format, save_chart  # before measuring, in case matplotlib is missing

        check_chart_format(options.chart)
        _check_writable("--chart", options.chart)
    facts, results = _loaded(options) if options.load else _measured(options)
    if options.suite == "sweep":
        results.sort(key=Result.speedup_over_best)
    print(printable(", ".join(f"{name} {value}" for name, value in facts.items())), table(results), sep="\n\n")
    print('\n"vs" is the other contender\'s time over ours, so above 1x ours is faster.')
    print("The range beside it holds the true ratio with a confidence of about 98%.")
    if options.chart:
        save_chart(options.chart, results, facts)
