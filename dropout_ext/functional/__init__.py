"""Dropout as functions, in the manner of ``torch.nn.functional``."""

from ._add_norm import dropout_add_norm
from ._attention import scaled_dot_product_attention
from ._concrete import concrete_dropout
from ._drop_block import drop_block2d
from ._dropconnect import dropconnect_linear
from ._extra import drop_path, gaussian_dropout, gaussian_noise, mc_dropout, uniform_dropout
from ._fast_dropout import fast_dropout_linear
from ._fused import fused_dropout
from ._standard import alpha_dropout, dropout, dropout1d, dropout2d, dropout3d, feature_alpha_dropout

__all__ = [
    "alpha_dropout",
    "concrete_dropout",
    "drop_block2d",
    "drop_path",
    "dropconnect_linear",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "dropout_add_norm",
    "fast_dropout_linear",
    "feature_alpha_dropout",
    "fused_dropout",
    "gaussian_dropout",
    "gaussian_noise",
    "mc_dropout",
    "scaled_dot_product_attention",
    "uniform_dropout",
]
