"""One benchmark case: its inputs, its contenders, and its measurement."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

import dropout_ext as dx

from .._patch import overrides
from ._memory import saved_bytes
from ._operations import SAMPLES, Function, operations
from ._results import Result
from ._timing import Call, time_interleaved

DTYPES = ("float32", "bfloat16", "float16", "float64")
LAYOUTS = ("contiguous", "channels_last", "transposed", "sliced")
PASSES = ("forward", "backward", "eval")  # "backward" includes the forward pass
INTERFACES = ("module", "function", "patch", "compiled")

# Enough inputs to leave a GPU's L2 behind, unless they are so small that only the launch matters.
_ROTATED_BYTES = 256 << 20
_MOST_ROTATED = 64


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    layout: str = "contiguous"
    passes: str = "forward"
    interface: str = "module"

    def labels(self) -> dict[str, str]:
        passes = "forward + backward" if self.passes == "backward" else self.passes
        lacks_module = self.interface == "module" and operations()[self.op].module is None
        interface = "function" if lacks_module else self.interface
        shape = "x".join(map(str, self.shape))
        return {
            "op": self.op,
            "shape": shape,
            "dtype": self.dtype,
            "layout": self.layout,
            "pass": passes,
            "through": interface,
        }

    def exists(self) -> bool:
        """Whether the operation can be called this way."""
        operation, rank = operations()[self.op], len(self.shape)
        if rank not in (operation.ranks or (rank,)):
            return False
        return (
            len(operation.inputs(self.shape)[0]) >= {"channels_last": 3, "transposed": 2}.get(self.layout, 1)
            and (self.interface != "patch" or operation.patchable)
            and (self.passes != "eval" or (isinstance(operation.stock, nn.Module) and self.interface != "function"))
            and (operation.trains or (self.passes == "forward" and self.interface != "compiled"))
        )


def _tensor(case: Case, shape: tuple[int, ...], device: torch.device, layout: str) -> Tensor:
    def values(*sizes: int) -> Tensor:
        return torch.empty(sizes, dtype=getattr(torch, case.dtype), device=device).uniform_(-1, 1)

    if layout == "channels_last":
        return values(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    if layout == "transposed":
        return values(*shape[:-2], shape[-1], shape[-2]).mT
    if layout == "sliced":  # as from a fused query, key and value projection
        return values(*shape[:-1], 2 * shape[-1])[..., : shape[-1]]
    return values(*shape)


def _inputs(case: Case, device: torch.device) -> list[Tensor]:
    """Those that are shaped like the first have the case's layout."""
    shapes = operations()[case.op].inputs(case.shape)
    tensors = [_tensor(case, shape, device, case.layout if shape == shapes[0] else "contiguous") for shape in shapes]
    return [tensor.requires_grad_(case.passes == "backward") for tensor in tensors]


def contenders(case: Case, compiled: bool) -> dict[str, Function]:
    """Ours first. The copy moves as many bytes as plain dropout must."""
    operation = operations()[case.op]
    # A compiled module takes longer to enter than a compiled function, so both contenders are of one kind.
    bare = case.interface == "function" or (case.interface == "compiled" and not isinstance(operation.stock, nn.Module))
    ours = operation.function if bare else operation.module or operation.function
    functions = {"ours": operation.stock if case.interface == "patch" else ours, "torch": operation.stock}
    functions |= operation.peers
    if case.passes == "eval":
        return {name: function.eval() for name, function in functions.items() if isinstance(function, nn.Module)}
    if case.op == "dropout_inplace" and case.passes == "backward":  # a leaf cannot be overwritten
        functions = {name: lambda x, f=function: f(x.clone()) for name, function in functions.items()}
    if compiled or case.interface == "compiled":
        torch.compiler.reset()
        functions["compiled torch"] = torch.compile(functions["torch"], dynamic=False)
    if case.interface == "compiled":
        functions["ours"] = torch.compile(functions["ours"], dynamic=False)
        del functions["torch"]
    if not operation.is_elementwise:
        return functions
    if case.op == "mc":
        return functions | {"copy": lambda x: x.expand(SAMPLES, *x.shape) * 2}
    return functions | {"copy": lambda x, *_: x * 2}


def calls(case: Case, device: torch.device, compiled: bool = False) -> dict[str, Call]:
    """Each contender with its inputs bound."""
    inputs = [_inputs(case, device)]
    if device.type == "cuda":
        largest = inputs[0][0].itemsize * operations()[case.op].largest(case.shape)
        inputs += [_inputs(case, device) for _ in range(min(_MOST_ROTATED, _ROTATED_BYTES // largest))]
    rotation = itertools.cycle(inputs)
    # Holding on to results makes the allocator rotate the outputs too.
    results: deque[object] = deque(maxlen=len(inputs) - 1)
    functions = contenders(case, compiled)
    like_output = functions.get("copy") or functions["no dropout"] if case.passes == "backward" else None
    grad_out = like_output and torch.ones_like(like_output(*inputs[0]))

    def forward(function: Function) -> None:
        results.append(function(*next(rotation)))

    def both_passes(function: Function) -> None:
        tensors = next(rotation)
        results.append(torch.autograd.grad(function(*tensors), tensors, grad_out, allow_unused=True))

    return {name: partial(forward if grad_out is None else both_passes, f) for name, f in functions.items()}


def our_context(case: Case, backend: str | None = None) -> AbstractContextManager:
    stack = ExitStack()
    if case.interface == "patch":
        stack.enter_context(dx.patch())
    if backend is not None:
        stack.enter_context(dx.use_backend(backend))
    return stack


def measure(case: Case, device: torch.device, seconds: float, compiled: bool, backend: str | None) -> Result:
    timed = calls(case, device, compiled)
    contexts: dict[str, Callable[[], AbstractContextManager]] = dict.fromkeys(timed, overrides.removed)
    contexts["ours"] = lambda: our_context(case, backend)
    timings = time_interleaved(timed, device, seconds, contexts, patience=seconds * len(timed))
    labels = case.labels() | ({"backend": backend} if backend else {})
    if case.passes == "eval":
        return Result(labels, timings)

    operation, figures = operations()[case.op], {}
    if operation.is_elementwise:
        elements = operation.largest(case.shape) + math.prod(case.shape) * operation.inputs(case.shape).count(
            case.shape
        )
        moved = elements * getattr(torch, case.dtype).itemsize * (1 + (case.passes == "backward"))
        figures["GB/s"] = moved / (timings["ours"].device_seconds or timings["ours"].seconds) / 1e9
    if case.passes == "backward" and case.interface != "compiled":
        functions, inputs = contenders(case, False), _inputs(case, device)
        with our_context(case):
            figures["saved bytes"] = saved_bytes(lambda: functions["ours"](*inputs))
        figures["torch saves"] = saved_bytes(lambda: functions["torch"](*inputs))
    return Result(labels, timings, figures)
