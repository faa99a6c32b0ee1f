"""What every launch of a Triton kernel needs. With TRITON_INTERPRET=1 the kernels also run, slowly, on CPU tensors."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from .. import _entry
from .._core.keys import Key

type Launcher = Callable[[int, tuple[Tensor | None, ...], tuple[float, ...]], None]

_launchers: dict[tuple, Launcher] = {}
_INTERPRETED = triton.knobs.runtime.interpret


def check_device(device: torch.device) -> None:
    """Raises RuntimeError with the reason if Triton cannot serve this device."""
    if _INTERPRETED and device.type in ("cpu", "cuda"):
        return
    if device.type != "cuda":
        raise RuntimeError("it needs a GPU tensor, or TRITON_INTERPRET=1 for a CPU one")
    if not torch.version.hip and (capability := torch.cuda.get_device_capability(device)) < (7, 0):
        raise RuntimeError("it needs a card of sm_70 or later, and this one is sm_{}{}".format(*capability))
    if triton.knobs.build.impl:
        return
    # Triton compiles its launchers as it runs, and looks for the compiler in this order.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise RuntimeError(f"it needs a C compiler at run time, and {' or '.join(compilers)} was not found")
    # These are the folders that Triton gives the compiler. Debian's own scheme names one that has no headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = sysconfig.get_path("include", scheme), *triton.knobs.build.backend_dirs
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        raise RuntimeError("it needs Python's headers at run time (on Debian or Ubuntu: apt install python3-dev)")


def key_arguments(key: Key) -> tuple[int, int, int]:
    """The address, seed and offset that `stream.load_key` takes.

    All three are numbers however the key comes, so a graph capture, whose keys are tensors, compiles nothing new.
    """
    if isinstance(key, list):
        return 0, key[0], key[1]
    return key.data_ptr(), 0, 0


def cdiv(count: int, size: int) -> int:
    """Triton's own, which kernels can call too, takes over a microsecond."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _for_the_driver(compiled: Any, count: int) -> tuple | None:
    """What csrc/entry/triton_launcher.h needs to start this variant itself, or None if it cannot.

    On AMD's GPUs Triton also chooses a variant by the size of each storage.
    """
    if _INTERPRETED or torch.version.hip:
        return None
    facts = compiled.metadata
    if facts.global_scratch_size or facts.profile_scratch_size or facts.num_ctas != 1:
        return None
    letters = {"constexpr": "-", "i32": "i", "i64": "i", "fp32": "f", "fp64": "d"}
    types = "".join("p" if kind[0] == "*" else letters[kind] for kind in list(compiled.src.signature.values())[:count])
    return compiled, compiled.function, facts.num_warps * facts.warp_size, facts.shared, types


def _new_launcher(kernel: Any, constants: dict[str, Any]) -> Launcher:
    def through_triton(programs: int, tensors: tuple[Any, ...], numbers: tuple[float, ...]) -> tuple | None:
        with torch.cuda.device(tensors[0].get_device()):  # Triton launches on the current device
            compiled = kernel[(programs,)](*tensors, *numbers, **constants, enable_fp_fusion=True)
        return _for_the_driver(compiled, len(tensors) + len(numbers))

    # A bit for each parameter whose value, if it is a number, can make Triton compile another variant.
    parameters = [] if _INTERPRETED else kernel.params
    fixed = [x.annotation_type and (x.do_not_specialize or x.annotation_type.startswith("fp")) for x in parameters]
    return _entry.make_triton_launcher(through_triton, sum(1 << i for i, is_fixed in enumerate(fixed) if not is_fixed))


def launcher_for(kernel: Any, **constants: Any) -> Launcher:
    """A function of ``(programs, tensors, numbers)`` that launches on the first tensor's device and current stream.

    The kernel's parameters have to come in this order: tensors, numbers, constants. Only the first call of each
    compiled variant goes through Triton, whose launch takes longer than most of our kernels do.
    """
    name = id(kernel), *constants.items()  # a kernel's own hash is that of its source
    return _launchers.get(name) or _launchers.setdefault(name, _new_launcher(kernel, constants))


def start(kernel: Any, programs: int, tensors: tuple[Tensor | None, ...], *numbers: float, **constants: Any) -> None:
    launcher_for(kernel, **constants)(programs, tensors, numbers)
