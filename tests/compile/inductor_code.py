"""Generates Inductor's code for an H100 that is not here, and compiles its kernels that draw noise.

A script, because it replaces what PyTorch and Triton know about the machine. It takes a folder and the names of cases,
saves the binaries there, and prints each case's memory traffic and launches outside matmuls, and what backward keeps.
"""

import json
import math
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.exc import BackendCompilerFailed
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from triton.compiler import ASTSource

import dropout_ext.functional as DF

from ..native.triton_compile import TARGETS, Driver

H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=2**16,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)


def block(dropout):
    """The second half of a transformer layer."""

    def function(x, up, down, weight, bias):
        hidden = dropout(F.gelu(x @ up), 0.1)
        return F.layer_norm(x + dropout(hidden @ down, 0.1), (1024,), weight, bias)

    return function


def fused_block(x, up, down, weight, bias):
    hidden = DF.fused_dropout(x @ up, 0.1, activation="gelu")
    return F.layer_norm(DF.fused_dropout(hidden @ down, 0.1, residual=x), (1024,), weight, bias)


BLOCK = [(8192, 1024), (1024, 4096), (4096, 1024), (1024,), (1024,)]
CASES = {
    "stock": (block(F.dropout), BLOCK),
    "block": (block(DF.dropout), BLOCK),
    "fused": (fused_block, BLOCK),
    "alpha": (lambda x: DF.alpha_dropout(x, 0.1, True), [(8192, 1000)]),
    "channels": (lambda x, y: y + DF.feature_alpha_dropout(x, 0.1, True), 2 * [(64, 256, 32, 32)]),
}


def pose_as_h100():
    triton.runtime.driver.set_active(Driver("sm_90"))
    answers = {"get_device_properties": H100, "get_device_capability": (9, 0), "current_device": 0}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    answers = {"get_compute_capability": 90, "is_bf16_supported": True, "current_device": 0}
    for name, answer in (answers | {"get_device_properties": H100}).items():
        for interface in (CudaInterface, CudaInterface.Worker):
            setattr(interface, name, staticmethod(lambda *_, answer=answer, **__: answer))
    torch.utils._triton.has_triton = lambda *_, **__: True


def move_to_gpu(graph, mode):
    """The graph is traced on the CPU, since autograd asks the driver about any GPU tensor."""
    gpu = torch.device("cuda", 0)
    for node in graph.graph.nodes:
        node.kwargs = {name: gpu if isinstance(x, torch.device) else x for name, x in node.kwargs.items()}
    with mode:
        inputs = [torch.empty_like(node.meta["val"], device=gpu) for node in graph.graph.find_nodes(op="placeholder")]
        FakeTensorProp(graph, mode).run(*inputs, enable_io_processing=False)
    graph.recompile()


def generate(function, shapes):
    """The source of the forward and the backward pass, and their figures."""
    from torch._inductor import compile_fx, decomposition
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.debug import DebugContext
    from torch._inductor.fx_passes import joint_graph
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    sources, figures = [], {"MiB": 0, "launches": 0, "opaque calls": 0}

    def lower(graph, mode, is_backward):
        inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs)
        lowering = GraphLowering(graph, inputs, shape_env=mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            sources.append(lowering.codegen()[0].value)
            for node in lowering.scheduler.nodes:
                if not (node.is_extern() and "mm" in str(getattr(node.node, "python_kernel_name", ""))):
                    figures["MiB"] += node.get_read_write_buffers_sizes() / 2**20
        calls = sources[-1].partition("def call(")[2]
        opaque = len(re.findall(r"dropout_ext\.\w+\.default\(", calls))
        figures["launches"] += opaque + len(re.findall(r"triton_\w+\.run\(|randint\.low_out\(", calls))
        figures["opaque calls"] += opaque

    def partition(joint, inputs, **options):
        mode = torch._guards.detect_fake_mode([node.meta.get("val") for node in joint.graph.nodes])
        with V.set_fake_mode(mode), DebugContext(), torch.no_grad():
            move_to_gpu(joint, mode)
            forward, backward = compile_fx.partition_fn(joint, inputs, **options)
            lower(forward, mode, False)
            lower(backward, mode, True)
        kept = [n.meta["val"] for n in backward.graph.find_nodes(op="placeholder") if not re.match("tang|prim", n.name)]
        figures["saved MiB"] = sum(x.nbytes for x in kept) / 2**20
        figures["saved masks"] = sum(x.dtype == torch.bool for x in kept)
        raise Generated

    PythonWrapperCodegen.defines_triton_kernels_as_code = lambda _: False  # as strings, like releases before 2.16
    joint_graph.lazy_init = lambda *_: None  # its patterns, for attention and the like, are traced on a real GPU
    backend = aot_autograd(fw_compiler=None, partition_fn=partition, decompositions=decomposition.select_decomp_table())
    inputs = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    torch.compiler.reset()
    try:
        torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    except BackendCompilerFailed as error:
        if not isinstance(error.inner_exception, Generated):
            raise
    return sources, figures


class Generated(Exception):
    """Ends a compilation before anything needs the GPU."""


def compile_kernel(name, source, file):
    """Saves a binary for each configuration that Inductor would time, named by the elements that a thread takes."""
    file.write_text(source.replace("triton_helpers.set_driver_to_gpu()", ""))
    tuner = runpy.run_path(file)[name]
    meta = tuner.triton_meta
    for config in tuner.configs:
        blocks = {label: size for label, size in config.kwargs.items() if label in meta["signature"]}
        program = ASTSource(tuner.fn, meta["signature"], meta["constants"] | blocks, meta["configs"][0])
        binary = triton.compile(program, TARGETS["sm_90"], {"num_warps": config.num_warps}).asm["cubin"]
        tile = blocks | {label: int(size) for label, size in re.findall(r"(\w+BLOCK): tl.constexpr = (\d+)", source)}
        elements = math.prod(size for label, size in tile.items() if label.endswith("BLOCK")) // (32 * config.num_warps)
        file.with_name(f"{file.stem}-{config.num_warps}-{elements}.cubin").write_bytes(binary)


def main(folder, names):
    pose_as_h100()
    settings = {"compile_threads": 1, "fx_graph_cache": False, "joint_graph_constant_folding": False}
    results = {}
    with torch._inductor.config.patch(settings):
        for name in names:
            sources, results[name] = generate(*CASES[name])
            kernels = re.findall(r"async_compile.triton\('(\w+)', '''(.*?)'''", "".join(sources), re.DOTALL)
            for n, (kernel, source) in enumerate(kernels):
                if str(0xD2511F53) in source:
                    compile_kernel(kernel, source, folder / f"{name}-{n}.py")
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
