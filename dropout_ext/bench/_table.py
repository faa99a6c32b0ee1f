"""Results as a Markdown table, aligned so that it also reads in a terminal."""

from ._results import Result


def _duration(seconds: float) -> str:
    unit, scale = ("us", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{_number(seconds * scale)} {unit}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:#.3g}".rstrip(".")


def _cells(result: Result) -> dict[str, str]:
    (name, ours), *others = result.timings.items()
    cells = {**result.labels, name: f"{_duration(ours.seconds)} +-{ours.spread / 2:.0%}"}
    cells |= {f"vs {other}": f"{_number(result.speedup(other))}x" for other, _ in others}
    if ours.device_seconds is not None:
        cells["device time"] = _duration(ours.device_seconds)
        cells |= {f"device vs {other}": f"{_number(result.speedup(other, True))}x" for other, _ in others}
    return cells | {figure: _number(value) for figure, value in result.figures.items()}


def table(results: list[Result]) -> str:
    """Our time with half its interquartile range, and each other contender's time over ours."""
    rows = [_cells(result) for result in results]
    widths = {column: max(len(column), *(len(row.get(column, "")) for row in rows)) for row in rows for column in row}
    header, rule = {column: column for column in widths}, {column: "-" * width for column, width in widths.items()}
    return "\n".join(
        "| " + " | ".join(row.get(column, "").ljust(width) for column, width in widths.items()) + " |"
        for row in (header, rule, *rows)
    )
