"""Results as a Markdown table, aligned so that it also reads in a terminal."""

import re

from .._core.text import printable
from ._results import Result


def _as_text(cell: str) -> str:
    """Labels come from a file, and must not end their cell or turn into links or HTML."""
    return re.sub(r"[\\|<\[`*]", r"\\\g<0>", printable(cell))


def duration(seconds: float) -> str:
    unit, scale = ("us", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{rounded(seconds * scale)} {unit}"


def rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or float(value).is_integer() else f"{value:#.3g}".rstrip(".")


def _speedup(result: Result, contender: str) -> str:
    ratio = result.ratio(contender)
    return f"{rounded(ratio.value)}x" if ratio.low == ratio.high else str(ratio)


def _cells(result: Result) -> dict[str, str]:
    (name, ours), *others = result.timings.items()
    cells = {**result.labels, name: f"{duration(ours.seconds)} +-{ours.spread / 2:.0%}"}
    cells |= {f"vs {other}": _speedup(result, other) for other, _ in others}
    if ours.device_seconds is not None:
        cells["device time"] = duration(ours.device_seconds)
        cells |= {f"device vs {other}": f"{rounded(result.speedup(other, True))}x" for other, _ in others}
    return cells | {figure: rounded(value) for figure, value in result.figures.items()}


def table(results: list[Result]) -> str:
    """Formats results as a Markdown table, aligned so that it also reads in a terminal.

    Our time comes with half its interquartile range. Each "vs" column is another contender's time over ours, with
    the range in which the noise leaves it.

    Args:
        results: One for each row.

    Example:
        >>> print(table([Result({"op": "dropout"}, {"ours": Timing(0.25, 0.02), "torch": Timing(1.0, 0.02)})]))
        | op      | ours        | vs torch |
        | ------- | ----------- | -------- |
        | dropout | 250 ms +-1% | 4x       |
    """
    rows = [{_as_text(column): _as_text(cell) for column, cell in _cells(result).items()} for result in results]
    widths = {column: max(len(column), *(len(row.get(column, "")) for row in rows)) for row in rows for column in row}
    header, rule = {column: column for column in widths}, {column: "-" * width for column, width in widths.items()}
    return "\n".join(
        "| " + " | ".join(row.get(column, "").ljust(width) for column, width in widths.items()) + " |"
        for row in (header, rule, *rows)
    )
