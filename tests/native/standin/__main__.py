"""Runs Python under the stand-in: ``python -m tests.native.standin -m pytest -m gpu``."""

import argparse
import os
import sys

from .launch import environment, why_unavailable

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--no-values", action="store_true", help="launches do nothing, which leaves the host's time")
parser.add_argument("--devices", type=int, choices=(1, 2), default=2)
options, arguments = parser.parse_known_args()
if reason := why_unavailable():
    parser.exit(2, f"{reason}\n")
os.execve(sys.executable, [sys.executable, *arguments], environment(not options.no_values, options.devices))
