"""Side-by-side benchmarks: ``python -m dropout_ext bench``, and the parts that the scripts in benchmarks/ share."""

from ._memory import saved_bytes
from ._results import Result, load_results, save_results
from ._table import table
from ._timing import Timing, time_interleaved

__all__ = ["Result", "Timing", "load_results", "save_results", "saved_bytes", "table", "time_interleaved"]
