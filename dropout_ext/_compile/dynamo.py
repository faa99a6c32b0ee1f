"""Tells Dynamo how to treat our functions. It is imported only while compiling, since it loads Dynamo."""

import torch

from .._core import tracing

torch.compiler.assume_constant_result(tracing.is_recorded_for_export)
for function in tracing.OPAQUE_FUNCTIONS:
    torch.compiler.allow_in_graph(function)
