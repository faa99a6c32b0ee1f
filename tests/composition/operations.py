"""Every operation, as a function of an (N, C, H, W) tensor that passes options on.

An operation that is added here is tested in every context of this folder.
"""

import pytest
import torch

import dropout_ext.functional as DF


def dropconnect(x, p=0.5, **options):
    return DF.dropconnect_linear(x, x[0, 0, :1].expand(x.shape[-1], -1) / 4, x[1, 0, 0], p, **options)


def attention(x, p=0.5, key=None, **options):
    bias = x[0, 0, :, : x.shape[-2]] if x.numel() else None
    return DF.scaled_dot_product_attention(x, x[:, :1], x[:, 1:2], bias, p, dropout_key=key, **options)


def add_norm(x, p=0.5, **options):
    weight, bias, x_bias, scale = (x[0, 0, 0], x[0, 0, 1], x[0, 1, 0], x[0, 1, 1])
    out, total = DF.dropout_add_norm(
        x, x.flip(0), weight, bias, p, eps=0.1, x_bias=x_bias, scale=scale, return_sum=True, **options
    )
    return out + total


def fast_dropout(x, p=0.5, **options):
    return DF.fast_dropout_linear(x, x[0, 0, :1].expand(x.shape[-1], -1) / 4, x[1, 0, 0], p, **options)


# For positive x these are linear, so on ones the gradient of the sum is the output.
LINEAR = {
    "dropout": lambda x, p=0.5, **options: DF.dropout(x, p, **options),
    "in_place": lambda x, p=0.5, **options: DF.dropout(x.clone(), p, inplace=True, **options),
    "scattered": lambda x, p=0.5, **options: DF.dropout(x, p, shared_dims=(0, -2), **options),
    "dropout1d": lambda x, p=0.5, **options: DF.dropout1d(x.flatten(2), p, **options).view_as(x),
    "dropout2d": lambda x, p=0.5, **options: DF.dropout2d(x, p, **options),
    "dropout3d": lambda x, p=0.5, **options: DF.dropout3d(x, p, **options),
    "gaussian": lambda x, p=0.5, **options: DF.gaussian_dropout(x, p, **options),
    "uniform": lambda x, p=0.25, **options: DF.uniform_dropout(x, p, **options),
    "drop_path": lambda x, p=0.5, **options: DF.drop_path(x, p, **options),
    "mc": lambda x, p=0.5, **options: DF.mc_dropout(x, p, 3, **options).sum(0),
    "fused_relu": lambda x, p=0.5, **options: DF.fused_dropout(x, p, activation="relu", residual=x, **options),
    "concrete": lambda x, p=0.5, **options: DF.concrete_dropout(x, p, **options),
    "drop_block": lambda x, p=0.5, **options: DF.drop_block2d(x, p, 2, **options),
}
ALL = LINEAR | {
    "alpha": lambda x, p=0.5, **options: DF.alpha_dropout(x, p, True, **options),
    "feature_alpha": lambda x, p=0.5, **options: DF.feature_alpha_dropout(x, p, True, **options),
    "noise": lambda x, p=0.5, **options: DF.gaussian_noise(x, p, **options),
    "fused_gelu": lambda x, p=0.5, **options: DF.fused_dropout(x, p, bias=x[0, 0, 0], activation="gelu", **options),
    "add_norm": add_norm,
    "dropconnect": dropconnect,
    "masked_matmul": lambda x, p=0.5, **options: dropconnect(x, p, per_example=False, **options),
    "attention": attention,
    "fast_dropout": fast_dropout,
}
# Autocast lowers their precision.
MATMULS = [ALL["dropconnect"], ALL["masked_matmul"], ALL["attention"], ALL["fast_dropout"]]
each_linear = pytest.mark.parametrize("operation", LINEAR.values(), ids=LINEAR)
each = pytest.mark.parametrize("operation", ALL.values(), ids=ALL)

SHAPE = (24, 3, 2, 5)


def value_and_gradient(function, x):
    x = x.detach().requires_grad_()
    out = function(x)
    return out, torch.autograd.grad(out, x, torch.linspace(-1, 1, out.numel(), device=x.device).view(out.shape))[0]
