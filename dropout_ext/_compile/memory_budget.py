"""Keys for graphs in which backward may compute any operator again, to save memory."""

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from .._core.keys import draw_with_operator
from .private import has_memory_budget, traced_node


def recomputable_key(device: torch.device) -> Tensor | None:
    """None if the graph has no memory budget."""
    if not has_memory_budget():
        return None
    # The tag makes the compiler rewind the generator for a second draw. Inductor would lose it in rewriting `randint`.
    key = draw_with_operator(device, None)
    if node := traced_node(key):
        node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
    return key
