"""Imported only while compiling, since ``allow_in_graph`` loads Dynamo, which takes a second."""

import torch

from ._redrawn import KEPT_WHOLE

for function in KEPT_WHOLE:
    torch.compiler.allow_in_graph(function)
