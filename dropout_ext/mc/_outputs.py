"""Picks the tensor to summarise from whatever a model returns."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._core.torch_private import pytree

Selector = int | str | Callable[[Any], Any] | None


def selected(output: Any, selector: Selector | Mapping[str, Selector]) -> Any:
    if isinstance(selector, Mapping):
        return {name: selected(output, own) for name, own in selector.items()}
    if selector is None:
        return output
    if callable(selector):
        return selector(output)
    if isinstance(output, Tensor):
        raise TypeError(f"output={selector!r} picks from a tuple, dict or object, but the model returns a tensor")
    try:
        if isinstance(selector, str) and not isinstance(output, Mapping):
            return getattr(output, selector)
        return output[selector]
    except (AttributeError, LookupError, TypeError):
        raise ValueError(f"output={selector!r} is not in the model's output, {_described(output)}") from None


def to_summarise(output: Any, selector: Selector | Mapping[str, Selector]) -> list[Tensor]:
    return [_one_tensor(output, own) for own in (selector.values() if isinstance(selector, Mapping) else [selector])]


def _one_tensor(output: Any, selector: Selector) -> Tensor:
    """What the selector picks, or else the logits, or else the only floating-point tensor."""
    output = selected(output, selector)
    if not isinstance(output, Tensor):
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        leaves = pytree.tree_leaves(output) if logits is None else [logits]
        candidates = [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]
        if len(candidates) != 1:
            raise ValueError(
                f"the model returns {_described(output)}: choose a tensor with output=, an index, a name or a function"
            )
        return candidates[0]
    if not output.is_floating_point():
        raise TypeError(f"the model's output has to be floating-point, but is {output.dtype}")
    return output


def _described(output: Any) -> str:
    try:
        leaves = [(pytree.keystr(path), x) for path, x in pytree.tree_flatten_with_path(output)[0]]
    except ValueError:  # a container that was registered without keys
        leaves = [("a tensor", x) for x in pytree.tree_leaves(output)]
    parts = [f"{name} of shape {tuple(x.shape)}" for name, x in leaves if isinstance(x, Tensor)]
    return f"a {type(output).__name__}" + (f" with {', '.join(parts[:8])}" if parts else "")
