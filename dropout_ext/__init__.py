"""Fused dropout kernels and Monte Carlo dropout for PyTorch."""

from . import _compile, _stored_names, functional  # noqa: F401 (the first two register themselves)
from ._convert import convert, revert
from ._core.keys import make_key
from ._moments.propagate import dropconnect_inference, propagate_moments
from ._ops.fold_in import fold_in
from ._patch import patch
from ._report import report, report_step
from .backends import use_backend
from .mc import MCPredictor, batch_bald, enable_dropout_only, mc_dropout_predict
from .modules._add_norm import DropoutAddNorm
from .modules._concrete import ConcreteDropout
from .modules._drop_block import DropBlock2d
from .modules._extra import DropPath, FusedDropout, GaussianDropout, GaussianNoise, UniformDropout
from .modules._linear import DropConnectLinear, FastDropoutLinear
from .modules._standard import (
    AlphaDropout,
    Dropout,
    Dropout1d,
    Dropout2d,
    Dropout3d,
    FeatureAlphaDropout,
    MCAlphaDropout,
    MCDropout,
)
from .modules._weight_dropout import weight_dropout

__all__ = [
    "AlphaDropout",
    "ConcreteDropout",
    "DropBlock2d",
    "DropConnectLinear",
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "DropoutAddNorm",
    "FastDropoutLinear",
    "FeatureAlphaDropout",
    "FusedDropout",
    "GaussianDropout",
    "GaussianNoise",
    "MCAlphaDropout",
    "MCDropout",
    "MCPredictor",
    "UniformDropout",
    "batch_bald",
    "convert",
    "dropconnect_inference",
    "enable_dropout_only",
    "fold_in",
    "functional",
    "make_key",
    "mc_dropout_predict",
    "patch",
    "propagate_moments",
    "report",
    "report_step",
    "revert",
    "use_backend",
    "weight_dropout",
]
