"""Monte Carlo dropout on a whole model.

A `Pass` runs the model once and swaps each dropout for a keyed one, as a `Plan` directs. Its `Tape` keeps the
operators that depend on a key, and `Replay` runs those for the other samples, a chunk at a time.
"""

from ._enable import enable_dropout_only
from ._explanation import Explanation, Site
from ._prediction import Prediction
from ._predictor import MCPredictor, mc_dropout_predict

__all__ = ["Explanation", "MCPredictor", "Prediction", "Site", "enable_dropout_only", "mc_dropout_predict"]
