"""``python -m dropout_ext info``: what runs on this machine, and why the rest does not."""

import platform
import re
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch

from .. import backends
from .._core import torch_private
from .._core.plain import why_direct_route_is_off


def devices() -> list[torch.device]:
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]


def _processor() -> str:
    # platform.processor() is empty on Linux.
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()


def environment(device: torch.device) -> dict[str, str]:
    """The hardware and versions that a measurement on this device depends on."""
    no_kernels = backends.why_unavailable("cpu", torch.device("cpu"))
    facts = {
        "processor": _processor(),
        "instruction set": "none" if no_kernels else backends.cpu_module().instruction_set(),
        "threads": str(torch.get_num_threads()),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for name in ("triton", "dropout_ext"):
        for package in metadata.distributions(name=name):
            facts[name] = package.version
    if device.type == "cuda":
        facts["gpu"] = torch.cuda.get_device_name(device)
    return facts


def report() -> str:
    lines = [f"{name}: {value}" for name, value in environment(torch.device("cpu")).items()]
    reason = why_direct_route_is_off()
    lines.append(f"direct route: {'on' if reason is None else f'off, so every call is slower, because {reason}'}")
    lines += [f"missing from this PyTorch: {name}" for name in torch_private.missing]
    for device in devices():
        lines += ["", f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)]
        for name in backends.NAMES:
            reason = backends.why_unavailable(name, device)
            state = "default" if name == backends.default_name(device) else "available"
            lines.append(f"  {name:<10} {state if reason is None else f'unavailable: {reason}'}")
    if not torch.cuda.is_available():
        built = "was built" if find_spec("dropout_ext._cuda") else "was not built (no nvcc at install time)"
        lines += ["", f"PyTorch sees no GPU. The CUDA module {built}."]
    return "\n".join(lines)
