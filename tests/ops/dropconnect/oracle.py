"""DropConnect with its masks written out, in float64."""

import math

import torch
import torch.nn.functional as F

import dropout_ext as dx
from dropout_ext._core import stream

KEY = dx.make_key(2**63 + 12345, 2**64 - 7)


def kept(key, p, *shape, first=0):
    return (stream.draws(key.cpu(), math.prod(shape), first) >= math.floor(p * 2**32)).view(shape)


def expected(x, weight, bias, p, key=KEY, per_example=True):
    """It can be differentiated."""
    x, weight = x.cpu().double(), weight.cpu().double()
    outputs, columns = weight.shape
    bias = weight.new_zeros(outputs) if bias is None else bias.cpu().double()
    if not per_example:
        return F.linear(x, weight * kept(key, p, outputs, columns) / (1 - p), bias)
    mask = kept(key, p, *x.shape[:-1], outputs, math.ceil((columns + 1) / 8) * 8)
    return ((mask[..., :columns] * weight * x.unsqueeze(-2)).sum(-1) + mask[..., columns] * bias) / (1 - p)


def operands(rows, columns, outputs, dtype=torch.float32, device="cpu"):
    """x, weight and bias as leaves. `rows` is a number or a shape."""
    shapes = (*((rows,) if isinstance(rows, int) else rows), columns), (outputs, columns), (outputs,)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def with_gradients(function, inputs, grad_out=None):
    out = function(*inputs)
    if grad_out is None:
        grad_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    wanted = [part for part in inputs if part is not None and part.requires_grad]
    return out, *torch.autograd.grad(out, wanted, grad_out.to(out))


def assert_matches(function, inputs, p, key=KEY, per_example=True, roundings=1):
    """The output and gradients are rounded once, after sums that are good to float32 or float64."""
    wide = [
        part if part is None else part.detach().cpu().double().requires_grad_(part.requires_grad) for part in inputs
    ]
    actual = with_gradients(function, inputs)
    wanted = with_gradients(lambda *parts: expected(*parts, p, key, per_example), wide)
    for ours, theirs in zip(actual, wanted, strict=True):
        assert ours.dtype == inputs[0].dtype
        eps, size = torch.finfo(ours.dtype).eps, theirs.abs().max().item() if theirs.numel() else 0
        # With one mask, the masked weight is also rounded, before the sum.
        summing = 1e-14 if ours.dtype == torch.float64 else 2e-6 if per_example else max(2e-6, eps)
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=roundings * eps / 2, atol=summing * size)
