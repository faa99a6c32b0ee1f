"""Results as a bar chart of speed-ups over the fastest peer."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from ._results import Result


def save_chart(path: Path, results: list[Result], environment: dict[str, str]) -> None:
    varying = [key for key in results[0].labels if len({result.labels.get(key) for result in results}) > 1]
    fixed = [value for key, value in results[0].labels.items() if key not in varying]
    speedups = [result.speedup_over_best() for result in results]

    figure = Figure(figsize=(8.5, 1.3 + 0.24 * len(results)), layout="constrained")
    axes = figure.subplots()
    # Bars grow from 1x, so a loss points left.
    colours = ["#2b6cb0" if speedup >= 1 else "#c53030" for speedup in speedups]
    bars = axes.barh(range(len(results)), [speedup - 1 for speedup in speedups], left=1, color=colours)
    axes.bar_label(bars, [f"{speedup:.1f}x" for speedup in speedups], padding=3, fontsize=8)
    names = [", ".join(result.labels.get(key, "") for key in varying) for result in results]
    axes.set_yticks(range(len(results)), names, fontsize=8, parse_math=False)
    axes.set(xscale="log", xlim=(min(*speedups, 1) / 1.6, max(*speedups, 1) * 1.6), ylim=(len(results) - 0.4, -0.6))
    axes.set_xlabel("PyTorch's time over ours (log scale)")
    axes.xaxis.set_major_formatter(FormatStrFormatter("%gx"))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    hardware = environment.get("gpu") or "{processor}, {instruction set}, {threads} threads".format_map(environment)
    figure.suptitle(", ".join([hardware, f"torch {environment['torch']}", *fixed]), fontsize=10, parse_math=False)
    figure.savefig(path, dpi=130)
