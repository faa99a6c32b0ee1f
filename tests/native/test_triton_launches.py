"""Each Triton kernel gives the CPU's values when it is launched as on a GPU, the first time and from our cache."""

import importlib
import pkgutil
from contextlib import nullcontext

import pytest
import torch

import dropout_ext as dx
import dropout_ext.functional as DF

from . import standin

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

# Triton treats 1 and the multiples of 16 apart, and a key is passed by value or by its address.
KEYS = (1, 0, "cpu"), (2**64 - 1, 2**63, "cpu"), (16, 2**32, "cuda")


def statistics(x, key):
    model = torch.nn.Dropout()
    return dx.MCPredictor(model, 4, seed=int(key[1]) % 2**63)(x.detach()).mean * x


def attention(x, key):
    y = x.detach()
    return DF.scaled_dot_product_attention(y, y, y, y[:, 0] > 0.2, 0.3, dropout_key=key) * x


def wide_rows(x, key):
    return DF.dropout_add_norm(x[:1].repeat(1, 513), None, None, p=0.3, key=key)


CALLS = {
    "noise_kernel": lambda x, key: DF.dropout(x, key=key),
    "fold_in_kernel": lambda x, key: DF.dropout(x, key=dx.fold_in(dx.fold_in(key, 1), 2**62)),
    "add_norm_kernel add_norm_backward_kernel add_slices_kernel": lambda x, key: DF.dropout_add_norm(
        x, x * 2, x[0], x[-1], key=key
    ),
    "wide_statistics_kernel": wide_rows,
    "dropconnect_kernel dropconnect_gradient_kernel": lambda x, key: DF.dropconnect_linear(x, x[:1] * 2, key=key),
    "masked_matmul_kernel masked_outer_kernel": lambda x, key: DF.dropconnect_linear(
        x, x[:1].repeat(16, 1), x[0], per_example=False, key=key
    ),
    "softmax_kernel moments_kernel summary_kernel": statistics,
    "attention_kernel": attention,
}


def outcome(call, x, key, backend):
    with dx.use_backend(backend):
        out = call(x.requires_grad_(), key)
        return out, torch.autograd.grad(out, x, out.detach().cos())


@pytest.mark.parametrize("kernels", CALLS)
def test_triton_gives_the_values_of_the_cpu(kernels):
    with standin.launches() if standin.IS_ACTIVE else nullcontext() as found:
        for rows, offset, (*words, place) in zip((4, 1, 17, 4), (0, 0, 0, 1), (*KEYS, KEYS[1]), strict=True):
            flat = torch.rand(offset + rows * 16)
            wanted = outcome(CALLS[kernels], flat[offset:].view(rows, 16), dx.make_key(*words), "cpu")
            for _ in range(2):
                x, key = flat.cuda()[offset:].view(rows, 16), dx.make_key(*words, device=place)
                results = outcome(CALLS[kernels], x, key, "triton")
                torch.testing.assert_close(results, wanted, rtol=1e-4, atol=1e-4, check_device=False)
    assert found is None or set(kernels.split()) <= {launch.name for launch in found}


def test_every_triton_kernel_has_a_call():
    from dropout_ext import kernels

    modules = [
        importlib.import_module(f"{kernels.__name__}.{each.name}") for each in pkgutil.iter_modules(kernels.__path__)
    ]
    names = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert names == set(" ".join(CALLS).split())
