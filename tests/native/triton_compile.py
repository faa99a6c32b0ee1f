"""Compiles the Triton kernels for GPUs that are not here, by calling the public API with a stand-in driver.

A script, because the tests' own process has Triton in interpreter mode. It takes a folder, saves the sm_90 binaries
there, and prints for each case and target how many kernels were compiled.
"""

import json
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext import kernels
from dropout_ext._core.layout import layout_of
from dropout_ext._core.noise_kinds import noise_of
from dropout_ext.kernels import launcher
from dropout_ext.mc._statistics import Head, Statistics

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, requires_grad=True)


def many_keys_and_rates():
    for n, seed in enumerate([0, 1, 16, 2**31, 2**63, 2**64 - 1]):
        DF.dropout(ones(8 * (n + 1)), [0.1, 0.5, 2**-32, 2**-28, 0.999, 1][n], key=dx.make_key(seed, seed))
    # A key in memory, as in a graph capture.
    layout = layout_of((8,), (0,), (), False, ())
    kernels.noise(ones(8), ones(8), dx.make_key(1), noise_of("bernoulli", 0.5), layout.geometry, None)


def fused(activation, dtype):
    x = ones(4, 64, dtype=dtype)
    DF.fused_dropout(x, bias=ones(64, dtype=dtype), residual=x, activation=activation).backward(x)


def softmax_moments(*shape):
    statistics = Statistics(Head("segmentation", 1), torch.ones(3, *shape))
    statistics.add(torch.ones(3, *shape))
    statistics.result(3)


def attention(length, width, dtype, mask=None, **options):
    x = torch.ones(2, 4, length, width, dtype=dtype)
    DF.scaled_dot_product_attention(x, x, x, mask, 0.1, dropout_key=dx.make_key(0), **options)


def dropconnect(columns, dtype, per_example):
    x, weight = ones(8, columns, dtype=dtype), ones(48, columns, dtype=dtype)
    out = DF.dropconnect_linear(x, weight, ones(48, dtype=dtype), per_example=per_example)
    out.backward(out)


def many_slices():
    """More slices than a grid's second axis has room for."""
    weight = ones(1, 16)
    DF.dropconnect_linear(torch.empty(2**18, 16, dtype=weight.dtype), weight).sum().backward()


def part_of_a_mask():
    torch.ops.dropout_ext.noise(ones(4, 64), dx.make_key(0), "bernoulli", 0.5, (0, 1), (), False, (8, 128, 4, 64))


def shard_of_rows():
    options = dx.make_key(0), 0.5, (), False, 1e-5, torch.bfloat16, (2, 16, 64, 0, 4, 0)
    torch.ops.dropout_ext.add_norm(ones(2, 4, 64), *[None] * 5, *options)[0].sum().backward()


def add_norm(width, residual_dtype=torch.bfloat16, dtype=torch.bfloat16, branch=False, **options):
    x, residual, weight = ones(2, 4, width, dtype=dtype), ones(2, 4, width, dtype=residual_dtype), ones(width)
    options |= {"x_bias": weight, "scale": weight, "return_sum": True} if branch else {}
    results = DF.dropout_add_norm(x, residual, weight, weight, **options)
    torch.autograd.backward(results, results)


CASES = {
    "dropout": many_keys_and_rates,
    "float32": lambda: DF.dropout(ones(64, dtype=torch.float32)),
    "ragged": lambda: DF.alpha_dropout(ones(67, dtype=torch.float16), training=True),
    "gaussian": lambda: DF.gaussian_dropout(ones(64)),
    "gaussian_runs": lambda: DF.gaussian_dropout(ones(64, 49), shared_dims=(1,)),
    "uniform": lambda: DF.uniform_dropout(ones(64, dtype=torch.float64)),
    "runs": lambda: DF.dropout2d(ones(2, 8, 7, 7)),
    "rows": lambda: DF.dropout2d(ones(2, 8, 7, 7).contiguous(memory_format=torch.channels_last)),
    "unpacked": lambda: DF.mc_dropout(ones(7), 0.5, 3, kind="gaussian"),
    "key_tensor": lambda: torch.vmap(DF.dropout, randomness="different")(ones(3, 64)),
    # Never touched, so it takes no memory.
    "huge": lambda: DF.dropout(torch.empty(2**32 + 8, dtype=torch.bfloat16), inplace=True),
    "gelu": lambda: fused("gelu", torch.bfloat16),
    "gelu_tanh": lambda: fused("gelu_tanh", torch.float64),
    "relu": lambda: fused("relu", torch.float16),
    "softmax_rows": lambda: softmax_moments(4, 5000),
    "softmax_columns": lambda: softmax_moments(2, 21, 64),
    "attention": lambda: attention(128, 64, torch.bfloat16, is_causal=True),
    "attention_float32": lambda: attention(77, 64, torch.float32, torch.ones(77, dtype=torch.bool)),
    "attention_widest": lambda: attention(77, 256, torch.float16, torch.ones(77, 77)),
    "silu": lambda: fused("silu", torch.float32),
    "dropconnect": lambda: dropconnect(256, torch.bfloat16, True),
    "many_slices": many_slices,
    "window": part_of_a_mask,
    "wide_residual": lambda: DF.fused_dropout(ones(4, 64), residual=ones(4, 64, dtype=torch.float32)),
    "add_norm": lambda: [add_norm(width, p=p) for width, p in ((768, 0.1), (1000, 0.5), (1024, 0.9))],
    "add_norm_widest": lambda: add_norm(8192, return_sum=True),
    "add_norm_widest_mixed": lambda: add_norm(8192, torch.float32, return_sum=True),
    "add_norm_rms": lambda: add_norm(4096, torch.float32, branch=True, norm="rms", shared_dims=(1, 2)),
    "add_norm_in_pieces": lambda: add_norm(20000, torch.float64, torch.float64, shared_dims=(1,)),
    "add_norm_odd": lambda: add_norm(2047),
    "add_norm_window": shard_of_rows,
    "fold_in": lambda: [dx.fold_in(dx.make_key(0), n) for n in (0, 1, 2**40)],
    "masked_matmul": lambda: dropconnect(256, torch.bfloat16, False),
    "masked_matmul_float32": lambda: dropconnect(264, torch.float32, False),
}


class Driver:
    """Triton keeps a cache for each device, so each target poses as one."""

    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        return TARGETS[self.name]

    def get_current_device(self):
        return self.name

    def get_current_stream(self, device):
        return 0


def main(folder):
    compiled, run = {}, JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        assert len(kwargs["grid"]) == 1
        assert kwargs["enable_fp_fusion"]  # or Triton 3.9 warns, and 3.10 leaves FMA out
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel
        return kernel

    JITFunction.run = compile_only
    # CPU tensors stand in, and each launch goes through Triton's own lookup.
    kernels.check_device = launcher._for_the_driver = lambda *_: None
    counts = {name: {} for name in CASES}
    for target in TARGETS:
        triton.runtime.driver.set_active(Driver(target))
        for name, case in CASES.items():
            compiled.clear()
            with dx.use_backend("triton"):
                case()
            counts[name][target] = len(compiled)
            for n, kernel in enumerate(compiled.values() if target == "sm_90" else ()):
                (folder / f"{name}-{n}.cubin").write_bytes(kernel.asm["cubin"])
    print(json.dumps(counts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
