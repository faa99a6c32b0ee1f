"""Results as a bar chart: of speed-ups where there are contenders to compare, and of the measurements otherwise."""

import io
import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .._core.text import printable
from ._results import Result
from ._table import rounded
from ._timing import Ratio

_WIN, _LOSS, _UNCLEAR = "#2b6cb0", "#c53030", "#a0aec0"

Bars = list[tuple[str, Ratio]]  # a measurement that is no ratio has an empty range


def check_chart_format(path: Path) -> None:
    """Raises unless Matplotlib can write the format that the file's name asks for."""
    formats, wanted = FigureCanvasBase.get_supported_filetypes(), path.suffix[1:].lower()
    if wanted not in formats:
        raise ValueError(f"--chart {path}: the name has to end in one of {', '.join(f'.{each}' for each in formats)}")
    figure = Figure(figsize=(1, 1))
    figure.suptitle("trial")
    try:
        figure.savefig(io.BytesIO(), format=wanted)
    except RuntimeError as error:  # some formats need another program, such as LaTeX
        raise ValueError(f"--chart {path}: {error}") from None


def _draw(axes: Axes, bars: Bars, title: str, are_speedups: bool) -> None:
    names = [printable(name) for name, _ in bars]
    values, lows, highs = zip(*(bar for _, bar in bars), strict=True)
    start = 1 if are_speedups else 0  # so that a loss points left
    colours = [_WIN if bar.low > start else _LOSS if bar.high < start else _UNCLEAR for _, bar in bars]
    errors = [[bar.value - bar.low for _, bar in bars], [bar.high - bar.value for _, bar in bars]]
    lengths = [value - start for value in values]
    drawn = axes.barh(range(len(bars)), lengths, left=start, color=colours, xerr=errors, error_kw={"linewidth": 0.8})
    texts = [
        (f"{value:.1f}x" if value >= 0.1 else f"{value:.2g}x") if are_speedups else rounded(value) for value in values
    ]
    axes.bar_label(drawn, texts, padding=3, fontsize=8)
    axes.set_yticks(range(len(bars)), names, fontsize=8, parse_math=False)
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.set_xlabel(printable(title), parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    if are_speedups:
        low, high = min(*lows, 1), max(*highs, 1)
        margin = max(1.6, (high / low) ** 0.12)  # room for the labels
        axes.set(xscale="log", xlim=(low / margin, high * margin))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 20 else (1,)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.axvline(1, color="black", linewidth=0.8)
    else:
        axes.margins(x=0.12)


def _exact(value: float) -> Ratio:
    return Ratio(value, value, value)


def _panels(named: list[tuple[str, Result]]) -> list[tuple[Bars, str, bool]]:
    """The bars of each panel, its title, and whether they are speed-ups."""
    if all(result.torch_contenders() for _, result in named):
        return [
            (
                [(name, min(map(r.ratio, r.torch_contenders()))) for name, r in named],
                "PyTorch's time over ours (log scale)",
                True,
            )
        ]
    speedups = [
        (f"{name} vs {other}".strip(), result.ratio(other))
        for name, result in named
        for other in list(result.timings)[1:]
    ]
    alone = [(name, result) for name, result in named if len(result.timings) == 1]
    times = [(name, _exact(timing.seconds)) for name, result in alone for timing in result.timings.values()]
    panels = [(speedups, "the other contender's time over ours (log scale)", True), (times, "seconds", False)]
    for figure in dict.fromkeys(figure for _, result in alone for figure in result.figures):
        panels.append(([(name, _exact(r.figures[figure])) for name, r in alone if figure in r.figures], figure, False))
    return [panel for panel in panels if panel[0]]


def save_chart(path: Path, results: list[Result], environment: dict[str, str]) -> None:
    """Draws the results. Labels that all of them share go in the title, and the others beside the bars."""
    keys = dict.fromkeys(key for result in results for key in result.labels)
    varying = [key for key in keys if len({result.labels.get(key) for result in results}) > 1]
    panels = _panels([(", ".join(r.labels[key] for key in varying if key in r.labels), r) for r in results])

    heights = [0.7 + 0.24 * len(bars) for bars, _, _ in panels]
    figure = Figure(figsize=(8.5, 0.6 + sum(heights)), layout="constrained")
    for (axes,), panel in zip(figure.subplots(len(panels), squeeze=False, height_ratios=heights), panels, strict=True):
        _draw(axes, *panel)
    hardware = (
        {"gpu": "{}"} if "gpu" in environment else {"processor": "{}", "instruction set": "{}", "threads": "{} threads"}
    )
    facts = [
        form.format(environment[key]) for key, form in (hardware | {"torch": "torch {}"}).items() if key in environment
    ]
    title = ", ".join([*facts, *(results[0].labels[key] for key in keys if key not in varying)])
    figure.suptitle(textwrap.fill(printable(title), 110), fontsize=10, parse_math=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
