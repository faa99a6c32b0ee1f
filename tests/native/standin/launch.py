"""Builds the stand-in, and gives the environment in which a Python process and its children run under it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]


def why_unavailable():
    if not shutil.which("nvcc"):
        return "the stand-in CUDA runtime needs the headers that come with nvcc"
    if not (torch.version.cuda or "").startswith("13."):
        return f"the stand-in CUDA runtime needs a torch for CUDA 13, and this is {torch.__version__}"
    if torch.cuda.is_available():
        return "this machine has a GPU, so it needs no stand-in"
    return None


def _build(sanitize):
    """The folder is kept, so that only what has changed is compiled again."""
    name = f"{sys.implementation.cache_tag}-{torch.__version__}{'-sanitized' * bool(sanitize)}"
    folder = ROOT / "build/standin" / name
    folder.mkdir(parents=True, exist_ok=True)
    toolkit = re.search(r'INCLUDES="-I([^"]+)"', subprocess.getoutput("nvcc --dryrun -c any.cu"))[1]
    includes = toolkit, pybind11.get_include(), sysconfig.get_path("include")
    settings = [f"HERE={HERE}", f"CSRC={ROOT / 'csrc'}", f"TORCH={Path(torch.__file__).parent}"]
    settings += ["INCLUDES=" + " ".join(f"-isystem{path}" for path in includes), "SANITIZE=" + " ".join(sanitize)]
    make = ["make", "-s", "-j2", "--no-print-directory", "-C", folder, "-f", HERE / "Makefile", *settings]
    subprocess.run(["flock", folder, *make], check=True, env=os.environ | {"MAKEFLAGS": ""})
    return folder


def environment(computes=True, devices=2, sanitize=()):
    """Unless it `computes`, a launch does nothing, which leaves only the host's time. `sanitize` is flags for g++."""
    folder = _build(sanitize)
    paths = HERE / "site", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | {
        "STANDIN_BUILD": str(folder),
        "STANDIN_COMPUTES": str(int(computes)),
        "STANDIN_DEVICES": str(devices),
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": "0",
        "TRITON_LIBCUDA_PATH": str(folder),
        # Nothing that was tuned on a pretend GPU may reach the caches of a real one.
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
        "CUDA_CACHE_DISABLE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
