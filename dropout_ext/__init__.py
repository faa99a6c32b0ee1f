"""Fused dropout kernels and Monte Carlo dropout for PyTorch."""

from . import functional
from ._convert import convert, revert
from ._keys import fold_in, make_key
from ._patch import patch
from .backends import use_backend
from .mc import MCPredictor, enable_dropout_only, mc_dropout_predict
from .modules._extra import DropPath, FusedDropout, GaussianDropout, GaussianNoise, UniformDropout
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

__all__ = [
    "AlphaDropout",
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "FeatureAlphaDropout",
    "FusedDropout",
    "GaussianDropout",
    "GaussianNoise",
    "MCAlphaDropout",
    "MCDropout",
    "MCPredictor",
    "UniformDropout",
    "convert",
    "enable_dropout_only",
    "fold_in",
    "functional",
    "make_key",
    "mc_dropout_predict",
    "patch",
    "revert",
    "use_backend",
]
