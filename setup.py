"""Builds the native modules with ninja. They do not link libtorch, so torch is not needed to build."""

import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

CSRC = Path(__file__).resolve().parent / "csrc"
CXX = shlex.split(os.environ.get("CXX", "c++"))
CXXFLAGS = shlex.split(os.environ.get("CXXFLAGS", ""))
# NVCC="" leaves the CUDA module out.
NVCC = shutil.which(os.environ.get("NVCC", "nvcc"))

FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
BINDING_FLAGS = ["-O2", "-DNDEBUG", "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
# GCC 12 finds uninitialised values inside its own AVX-512 intrinsics.
KERNEL_FLAGS = ["-fopenmp", "-fno-math-errno", "-ffp-contract=fast", "-Wno-maybe-uninitialized"]
INSTRUCTION_SETS = {
    "x86_64": {
        "avx2": ["-DDX_AVX2", "-mavx2", "-mfma", "-mf16c", "-mtune=haswell"],
        "avx512": ["-DDX_AVX512", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
    },
    "aarch64": {"neon": ["-DDX_NEON"]},
}.get(platform.machine(), {})
GPU_ARCHITECTURES = os.environ.get("DROPOUT_EXT_CUDA_ARCHS", "75 80 90 100 120").split()

Commands = dict[str, list[str]]  # object name -> compiler and arguments


def entry_module() -> tuple[Commands, list[str]]:
    return {"module": [*CXX, *FLAGS, *BINDING_FLAGS, *CXXFLAGS, str(CSRC / "entry/module.cpp")]}, [
        *CXX,
        "-shared",
        *CXXFLAGS,
    ]


def cpu_module() -> tuple[Commands, list[str]]:
    objects = {"module": [*CXX, *FLAGS, *BINDING_FLAGS, str(CSRC / "cpu/module.cpp")]}
    for name, flags in {"baseline": [], **INSTRUCTION_SETS}.items():
        source = str(CSRC / "cpu/kernels.cpp")
        objects[name] = [*CXX, *FLAGS, *KERNEL_FLAGS, f"-DDX_ISA={name}", *flags, *CXXFLAGS, source]
    return objects, [*CXX, "-shared", "-fopenmp", *CXXFLAGS]


def cuda_module() -> tuple[Commands, list[str]]:
    assert NVCC
    known = subprocess.check_output([NVCC, "--list-gpu-code"], text=True).split()
    architectures = sorted(int(arch) for arch in GPU_ARCHITECTURES if f"sm_{arch}" in known)
    if not architectures:
        raise PlatformError(f"{NVCC} knows none of the architectures {GPU_ARCHITECTURES}; it has {known}")
    # The kernels use nothing newer than sm_80, so one pass of the front end serves all later cards.
    targets = [f"-gencode=arch=compute_{min(arch, 80)},code=sm_{arch}" for arch in architectures]
    ptx = min(architectures[-1], 80)
    targets.append(f"-gencode=arch=compute_{ptx},code=compute_{ptx}")
    nvcc = [NVCC, "-std=c++17", "-O3", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden", *targets]
    objects = {"module": [*CXX, *FLAGS, *BINDING_FLAGS, str(CSRC / "cuda/module.cpp")]}
    for source in sorted(CSRC.glob("cuda/*.cu")):
        objects[source.stem] = [*nvcc, "-Xfatbin=-compress-all", str(source)]
    # The runtime's symbols stay private, apart from those of the copy that PyTorch loads.
    return objects, [NVCC, "-shared", "--cudart=static", "-Xlinker=--exclude-libs=ALL"]


MODULES = {"dropout_ext._entry": entry_module, "dropout_ext._cpu": cpu_module} | (
    {"dropout_ext._cuda": cuda_module} if NVCC else {}
)


class NinjaBuild(build_ext):
    def run(self) -> None:
        if not shutil.which(CXX[0]):
            raise PlatformError(
                f"dropout_ext needs a C++17 compiler with OpenMP, and '{CXX[0]}' was not found. "
                "Install one (on Debian or Ubuntu: apt install g++) or name it in the CXX variable."
            )
        super().run()

    def build_extensions(self) -> None:
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "build.ninja", "w") as file:
            writer = ninja.Writer(file, width=10_000)
            writer.rule("compile", "$run -MD -MF $out.d -c -o $out", depfile="$out.d", deps="gcc")
            writer.rule("link", "$run $in -o $out")
            for extension in self.extensions:
                objects, linker = MODULES[extension.name]()
                steps = {f"{extension.name}.{name}.o": command for name, command in objects.items()}
                for target, command in steps.items():
                    writer.build(target, "compile", variables={"run": ninja.escape(shlex.join(command))})
                link = {"run": ninja.escape(shlex.join(linker))}
                writer.build(f"{extension.name}.so", "link", list(steps), variables=link)
        subprocess.run([Path(ninja.BIN_DIR) / "ninja", "--quiet", "-C", folder], check=True)
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / f"{extension.name}.so", target)


setup(
    packages=find_packages(include=["dropout_ext*"]),
    package_data={"dropout_ext": ["py.typed", "*.pyi"]},
    include_package_data=False,
    ext_modules=[Extension(name, sources=[]) for name in MODULES],
    cmdclass={"build_ext": NinjaBuild},
)
