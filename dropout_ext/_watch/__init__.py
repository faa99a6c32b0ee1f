"""Finds a model's dropout by running a copy of the model and watching its operators. The model itself is only read.

There are three entry points, and each takes a `ModelCall`:

- `search` finds the reads of ``training`` flags that switch on only dropout. Its `Runner` then runs samples.
- `dropout_switches` gives the modules that own those flags.
- `training_visits` lists every dropout call of a pass in train mode.
"""

from .call import Choice, ModelCall, unwrapped
from .copies import copy_of_tensor, map_inputs, tensors_among
from .generators import Stream
from .passes import Pass, training_visits
from .search import Runner, dropout_switches, search
from .visits import Visit

__all__ = [
    "Choice",
    "ModelCall",
    "Pass",
    "Runner",
    "Stream",
    "Visit",
    "copy_of_tensor",
    "dropout_switches",
    "map_inputs",
    "search",
    "tensors_among",
    "training_visits",
    "unwrapped",
]
