"""Tells Dynamo how to treat our functions. It is imported only while compiling, since it loads Dynamo."""

import torch

from . import primitive

torch.compiler.assume_constant_result(primitive.is_recorded_for_export)
for function in primitive.KEPT_WHOLE:
    torch.compiler.allow_in_graph(function)
