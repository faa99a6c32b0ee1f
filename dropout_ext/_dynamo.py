"""Imported only while compiling, since ``allow_in_graph`` loads Dynamo, which takes a second."""

import torch

from ._dropconnect._autograd import traced_dropconnect
from ._traced import traced_fused, traced_noise

torch.compiler.allow_in_graph(traced_noise)
torch.compiler.allow_in_graph(traced_fused)
torch.compiler.allow_in_graph(traced_dropconnect)
