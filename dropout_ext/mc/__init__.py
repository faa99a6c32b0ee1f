"""Monte Carlo dropout on a whole model.

A prediction means a plain loop: one pass for each sample, each on its own copy of the inputs, with the dropout that
``model.train()`` runs and all else in eval mode. `_watch` finds that dropout, and `_replay` gives the loop's samples
in less time wherever that is safe.
"""

from ._batch_bald import batch_bald
from ._enable import enable_dropout_only
from ._explanation import Explanation, Site
from ._export.module import ExportedPredictor
from ._prediction import Prediction
from ._predictor import MCPredictor, mc_dropout_predict

__all__ = [
    "Explanation",
    "ExportedPredictor",
    "MCPredictor",
    "Prediction",
    "Site",
    "batch_bald",
    "enable_dropout_only",
    "mc_dropout_predict",
]
