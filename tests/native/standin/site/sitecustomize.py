"""Installs the Python half of the stand-in. Python imports this file as it starts, in child processes too."""

import os

import torch

from tests.native import standin
from tests.native.sanitized import load_module

torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
load_module(f"{os.environ['STANDIN_BUILD']}/_cuda.so")
if os.environ["STANDIN_COMPUTES"] == "1":
    from tests.native.standin import aten_values, triton_values

    aten_values.install()
    triton_values.install()
else:
    standin.variable("computes").value = 0
