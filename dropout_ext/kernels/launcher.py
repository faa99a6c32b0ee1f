"""What every launch of a Triton kernel needs. With TRITON_INTERPRET=1 the kernels also run, slowly, on CPU tensors."""

import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from .._core.keys import Key
from .._core.torch_private import raw_stream

# Each variant of a kernel that Triton has compiled, with the values of its compile-time parameters.
_compiled: dict[tuple, tuple[Any, tuple]] = {}
_positions: dict[int, list[int]] = {}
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


def _specialised(kernel: Any, tensors: int) -> list[int]:
    """The positions of the numbers whose value can make Triton compile another variant."""
    if (positions := _positions.get(id(kernel))) is None:
        numbers = [parameter for parameter in kernel.params[tensors:] if not parameter.is_constexpr]
        fixed = [x.annotation_type and (x.do_not_specialize or x.annotation_type.startswith("fp")) for x in numbers]
        positions = _positions[id(kernel)] = [index for index, is_fixed in enumerate(fixed) if not is_fixed]
    return positions


def start(kernel: Any, programs: int, tensors: tuple[Tensor | None, ...], *numbers: float, **constants: Any) -> None:
    """Launches on the device of the first tensor, and on its current stream.

    The kernel's parameters have to come in this order: tensors, numbers, constants. Triton's own search for the
    compiled variant takes longer than a launch does, so only the first call of each variant goes through it.
    """
    if programs >= 2**31:
        raise ValueError(f"the call needs {programs} thread blocks; the limit is 2**31 - 1")
    device = tensors[0].get_device()  # type: ignore[union-attr]
    # On AMD's GPUs Triton also chooses a variant by the size of each storage.
    if _INTERPRETED or torch.version.hip:
        with torch.cuda.device(device):
            kernel[(programs,)](*tensors, *numbers, **constants, enable_fp_fusion=True)
        return

    variant = (
        id(kernel),
        device,
        *constants.items(),
        *[x if x is None else (x.dtype, x.data_ptr() % 16 == 0) for x in tensors],
        *[(numbers[i] == 1, numbers[i] % 16 == 0, numbers[i] < 2**31) for i in _specialised(kernel, len(tensors))],
    )
    known = _compiled.get(variant)
    if known is not None and device == torch.cuda.current_device():
        known[0][programs, 1, 1](*tensors, *numbers, *known[1], stream=raw_stream(device))
        return
    with torch.cuda.device(device):  # Triton launches on the current device
        compiled = kernel[(programs,)](*tensors, *numbers, **constants, enable_fp_fusion=True)
    _compiled[variant] = compiled, tuple(constants[name] for name in kernel.arg_names[len(tensors) + len(numbers) :])
