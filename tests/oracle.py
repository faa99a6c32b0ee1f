"""Each method's formula in float64, on noise values from the stream. It shares no layout code with the library."""

import math

import torch

import dropout_ext.functional as DF
from dropout_ext._core import noise_kinds, stream

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
KINDS = ["bernoulli", "alpha", "gaussian", "uniform", "gaussian_noise"]


def expected(kind, x, p, key, shared_dims=(), first=0):
    shared = [dim % x.dim() for dim in shared_dims]
    shape = [1 if dim in shared else size for dim, size in enumerate(x.shape)]
    distribution = {
        "gaussian": noise_kinds.GAUSSIAN,
        "gaussian_noise": noise_kinds.GAUSSIAN,
        "uniform": noise_kinds.UNIFORM,
    }
    z = stream.noise_values(
        key.cpu(), distribution.get(kind, noise_kinds.BERNOULLI), math.floor(p * 2**32), math.prod(shape), first
    )
    z, x, q = z.double().reshape(shape), x.cpu().double(), 1 - p
    if kind == "gaussian_noise":
        return x + p * z
    if kind == "gaussian":
        return x * (1 + math.sqrt(p / q) * z)
    if kind == "uniform":
        return x * (1 + math.sqrt(3 * p / q) * (2 * z - 1))
    if kind == "alpha":
        c = 1.7580993408473766
        a = 1 / math.sqrt((c * c * p + 1) * q)
        return torch.where(z == 1, a * x + c * a * p, -c * a * q)
    return x * z / q


def apply(kind, x, p, key=None, shared_dims=(), inplace=False):
    """The public function for a kind."""
    if kind == "alpha":
        if shared_dims:
            return DF.mc_dropout(x, p, 1, kind=kind, key=key, shared_dims=shared_dims)[0]
        return DF.alpha_dropout(x, p, True, inplace, key=key)
    function = {
        "bernoulli": DF.dropout,
        "gaussian": DF.gaussian_dropout,
        "uniform": DF.uniform_dropout,
        "gaussian_noise": DF.gaussian_noise,
    }[kind]
    return function(x, p, True, inplace, key=key, shared_dims=shared_dims)


def assert_matches(actual, wanted, kind="bernoulli", truncates=False, scale=1.0):
    """One rounding to the dtype, plus what float32 arithmetic adds on terms of size `scale`."""
    dtype = actual.dtype
    rounding = torch.finfo(dtype).eps * (1 if truncates and dtype == torch.bfloat16 else 0.5)
    arithmetic = 1e-14 if dtype == torch.float64 else 3e-7
    atol = 0.0 if kind == "bernoulli" else 4 * arithmetic * scale
    if kind.startswith("gaussian"):
        atol = 1e-5 * scale  # the noise values are float32, and agree to rounding
    if dtype == torch.float16:
        atol += 2**-25  # subnormal results
    torch.testing.assert_close(actual.cpu().double(), wanted, rtol=rounding + arithmetic, atol=atol)


def saved_bytes(function):
    """The result, and the bytes of tensors that autograd keeps for its backward."""
    sizes = []

    def pack(tensor):
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return function(), sum(sizes)
