"""Checks the options of `MCPredictor`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._core.checks import check_p
from ._statistics import TASKS, Head


def checked_sites(sites: str | Iterable[str]) -> str | Sequence[str]:
    if isinstance(sites, str):
        return sites if sites in ("all", "last") else (sites,)
    names = tuple(sites) if isinstance(sites, Iterable) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"sites has to be 'all', 'last' or one or more names, but got {sites!r}")
    return names


def checked_rates(option: str, rates: Mapping[str, float] | None) -> dict[str, float]:
    if rates is None:
        return {}
    if not isinstance(rates, Mapping) or not all(isinstance(name, str) for name in rates):
        raise TypeError(f"{option} has to be a dict from names to rates, but got {rates!r}")
    for name, p in rates.items():
        try:
            check_p(p)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"{option}[{name!r}] has to be a rate between 0 and 1, but got {p!r}") from None
    return {name: float(p) for name, p in rates.items()}


def checked_quantiles(quantiles: Sequence[float] | None) -> tuple[float, ...] | None:
    if quantiles is None:
        return None
    levels = tuple(quantiles) if isinstance(quantiles, Iterable) else ()
    if not levels or not all(isinstance(level, (int, float)) and 0 <= level <= 1 for level in levels):
        raise ValueError(
            f"quantiles has to be one or more numbers in [0, 1], such as (0.05, 0.95), but got {quantiles!r}"
        )
    return levels


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not (isinstance(tolerance, (int, float)) and 0 < tolerance < math.inf):
        raise ValueError(f"tolerance has to be a positive number, but got {tolerance!r}")


def _checked_head(task: Any, class_dim: Any, probabilities: Any) -> Head:
    if task not in TASKS:
        raise ValueError(f"task has to be one of {TASKS}, but got {task!r}")
    if class_dim is not None and (task not in TASKS[:2] or not isinstance(class_dim, int)):
        raise ValueError(f"class_dim is an integer for the tasks {TASKS[:2]}, but got {class_dim!r} for {task!r}")
    if probabilities and task == "regression":
        raise ValueError("probabilities=True has no meaning for regression")
    return Head(task, class_dim, probabilities)


def checked_heads(output: Any, task: Any, class_dim: Any, probabilities: Any) -> dict[str | None, Head]:
    """How to read each output. A single one has the name None."""
    selectors = output if isinstance(output, Mapping) else {None: output}
    if not selectors or not all(x is None or isinstance(x, (int, str)) or callable(x) for x in selectors.values()):
        raise TypeError(f"output has to be an index, a name, a function or a dict of those, but got {output!r}")
    options = {"task": task, "class_dim": class_dim, "probabilities": probabilities}
    for option, value in options.items():
        if isinstance(value, Mapping) and not value.keys() <= selectors.keys():
            raise ValueError(
                f"{option} names {list(value)}, but output names {[x for x in selectors if x is not None]}"
            )

    def own(value: Any, name: str | None, default: Any = None) -> Any:
        return value.get(name, default) if isinstance(value, Mapping) else value

    return {
        name: _checked_head(own(task, name, "classification"), own(class_dim, name), own(probabilities, name))
        for name in selectors
    }
