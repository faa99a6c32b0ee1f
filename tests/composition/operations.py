"""Every elementwise operation, as a function of an (N, C, H, W) tensor that passes options on."""

import pytest
import torch

import dropout_ext.functional as DF

# For positive x these are linear, so on ones the gradient of the sum is the output.
LINEAR = {
    "dropout": lambda x, **options: DF.dropout(x, 0.5, **options),
    "in_place": lambda x, **options: DF.dropout(x * 1, 0.5, inplace=True, **options),
    "scattered": lambda x, **options: DF.dropout(x, 0.5, shared_dims=(0, -2), **options),
    "dropout1d": lambda x, **options: DF.dropout1d(x.flatten(2), 0.5, **options).view_as(x),
    "dropout2d": lambda x, **options: DF.dropout2d(x, 0.5, **options),
    "dropout3d": lambda x, **options: DF.dropout3d(x, 0.5, **options),
    "gaussian": lambda x, **options: DF.gaussian_dropout(x, 0.5, **options),
    "uniform": lambda x, **options: DF.uniform_dropout(x, **options),
    "drop_path": lambda x, **options: DF.drop_path(x, 0.5, **options),
    "mc": lambda x, **options: DF.mc_dropout(x, 0.5, 3, **options).sum(0),
    "fused_relu": lambda x, **options: DF.fused_dropout(x, activation="relu", residual=x, **options),
}
ALL = LINEAR | {
    "alpha": lambda x, **options: DF.alpha_dropout(x, 0.5, True, **options),
    "feature_alpha": lambda x, **options: DF.feature_alpha_dropout(x, 0.5, True, **options),
    "noise": lambda x, **options: DF.gaussian_noise(x, 0.5, **options),
    "fused_gelu": lambda x, **options: DF.fused_dropout(x, bias=x[0, 0, 0], activation="gelu", **options),
}
each_linear = pytest.mark.parametrize("operation", LINEAR.values(), ids=LINEAR)
each = pytest.mark.parametrize("operation", ALL.values(), ids=ALL)

SHAPE = (24, 3, 2, 5)


def value_and_gradient(function, x):
    x = x.detach().requires_grad_()
    out = function(x)
    return out, torch.autograd.grad(out, x, torch.linspace(-1, 1, out.numel(), device=x.device).view(out.shape))[0]
