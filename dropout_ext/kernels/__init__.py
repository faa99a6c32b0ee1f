"""The Triton backend. Each file holds kernels and the function that launches them, which `kernel_for` finds here."""

from .add_norm_rows import add_norm, add_norm_backward
from .attention_tiles import attention_alone
from .dropconnect_rows import dropconnect, dropconnect_backward
from .elementwise import noise
from .elementwise import noise as general_noise
from .keys import fold_in
from .launcher import check_device
from .masked_weight import masked_matmul, masked_matmul_backward
from .softmax import softmax_moments, softmax_summary

__all__ = [
    "add_norm",
    "add_norm_backward",
    "attention_alone",
    "check_device",
    "dropconnect",
    "dropconnect_backward",
    "fold_in",
    "general_noise",
    "masked_matmul",
    "masked_matmul_backward",
    "noise",
    "softmax_moments",
    "softmax_summary",
]
