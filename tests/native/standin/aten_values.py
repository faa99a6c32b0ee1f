"""Gives values to PyTorch's CUDA operators.

Each still runs its real host code, with its checks, allocations, generator steps, waits and empty launches. Then the
CPU kernel's result is written into its outputs.
"""

import itertools
import threading
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from . import enqueue, is_capturing
from .cuda_only import ON_CPU

_NEED_NO_VALUES = {
    *("empty", "empty_strided", "resize_", "set_", "record_stream", "_local_scalar_dense", "is_pinned"),
    *("_efficientzerotensor", "_reshape_alias", "is_set_to", "_fused_sdp_choice", "_assert_async"),
}
# Their host code would read a size or an index that no kernel has computed. All of them wait for the GPU.
_DATA_DEPENDENT = {
    *("nonzero", "masked_select", "unique_dim", "_unique", "_unique2", "unique_consecutive", "bincount"),
    *("equal", "repeat_interleave", "histc"),
}
_generator_lock, _graph_nodes = threading.RLock(), itertools.count()
_library = torch.library.Library("aten", "IMPL")


def _on_host(x):
    """An argument as the CPU's kernel takes it. A tensor shares its memory with `x`, and does not keep that alive."""
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if isinstance(x, torch.Generator):
        return None
    if not (isinstance(x, torch.Tensor) and x.is_cuda):
        return x
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
    storage = torch._C._construct_storage_from_data_pointer(x.data_ptr(), torch.device("cpu"), span * x.itemsize)
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(storage, 0, x.shape, x.stride())


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _is_wrapped_number(value, argument):
    return type(value) in (int, float, bool, complex) and argument.type == torch.TensorType.get()


def _generator_position(generator, stream):
    """A function that gives the generator's seed and offset, as a kernel that is launched now would see them."""
    if is_capturing(stream):
        node = next(_graph_nodes)  # each replay moves the generator before it runs
        return lambda: (generator.initial_seed(), generator.get_offset(), node)
    words = generator.initial_seed(), generator.get_offset()
    return lambda: words


def _write(outputs, values):
    with torch.inference_mode(), torch._C._DisableTorchDispatch():
        for output, value in zip(outputs, values(), strict=False):
            if output.numel() == value.numel():
                output.copy_(value.reshape(output.shape))


class _Kernel:
    def __init__(self, operator, on_cpu):
        self._operator, self._on_cpu = operator, on_cpu
        self._native = torch.library.get_kernel(operator, "CUDA")
        self._name, self._arguments = operator.overloadpacket.__name__, operator._schema.arguments
        self._written = [(i, a.name) for i, a in enumerate(self._arguments) if a.alias_info and a.alias_info.is_write]
        self._is_random = torch.Tag.nondeterministic_seeded in operator.tags

    def _targets(self, args, kwargs):
        return [args[index] if index < len(args) else kwargs[name] for index, name in self._written]

    def _computed(self, args, kwargs, position):
        """The CPU's results, and what it leaves in the arguments that it writes. No argument is changed."""
        args, kwargs = list(args), dict(kwargs)
        for index, name in self._written:
            place, key = (args, index) if index < len(args) else (kwargs, name)
            place[key] = tree_map_only(torch.Tensor, torch.clone, place[key])
        if position is None:
            has_number = any(map(_is_wrapped_number, args, self._arguments))
            out = (self._operator.overloadpacket if has_number else self._on_cpu)(*args, **kwargs)
        else:
            with _generator_lock, torch.random.fork_rng([]):
                torch.default_generator.manual_seed(hash(position()) % 2**63)
                out = self._on_cpu(*args, **kwargs)
        return _tensors((out, self._targets(args, kwargs)))

    def _run_host_code(self, keys, args, kwargs):
        """Python cannot wrap a number again as the dispatcher had. Its value is not needed, so a tensor stands in."""
        args = [
            torch.ones((), dtype=torch.result_type(_tensors(args)[0], value), device="cpu")
            if _is_wrapped_number(value, argument)
            else value
            for value, argument in zip(args, self._arguments, strict=False)
        ]
        return self._native.call_boxed(keys, *args, **kwargs)

    def __call__(self, keys, *args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
            return self._run(keys, args, kwargs)

    def _run(self, keys, args, kwargs):
        leaves = tree_leaves((args, kwargs))
        devices = (x.device for x in leaves if isinstance(x, torch.Tensor) and x.is_cuda)
        stream, position = torch.cuda.current_stream(next(devices, kwargs.get("device"))), None
        if self._is_random:
            given = (x for x in leaves if isinstance(x, torch.Generator) and x.device.type == "cuda")
            generator = next(given, torch.cuda.default_generators[stream.device_index])
            position = _generator_position(generator, stream.cuda_stream)
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        has_mask = self._name == "index" and any(x.dtype == torch.bool for x in _tensors(args[1]))
        if has_mask or self._name in _DATA_DEPENDENT:
            stream.synchronize()
            return tree_map_only(torch.Tensor, lambda x: x.to(stream.device), self._on_cpu(*host_args, **host_kwargs))

        def compute():
            return self._computed(host_args, host_kwargs, position)

        # The host code may itself overwrite an input, so the values come first. Its own error comes before theirs.
        try:
            values = None if is_capturing(stream.cuda_stream) else compute()
        finally:
            result = self._run_host_code(keys, args, kwargs)
        outputs = [_on_host(x) for x in _tensors((result, self._targets(args, kwargs)))]
        enqueue(stream.cuda_stream, lambda: _write(outputs, lambda: values or compute()))
        return result


def _giving_zeros(operator):
    native = torch.library.get_kernel(operator, "CUDA")

    def kernel(keys, *args, **kwargs):
        result = native.call_boxed(keys, *args, **kwargs)
        outputs = [_on_host(x) for x in _tensors(result)]
        _write(outputs, lambda: map(torch.zeros_like, outputs))
        return result

    return kernel


def _kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        library, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if library != "aten" or not (rest == "copy_" or has_kernel(full_name, "CUDA")):
            continue
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        if name in _NEED_NO_VALUES or operator.is_view or torch.Tag.inplace_view in operator.tags:
            continue
        if rest in ON_CPU or torch._C._dispatch_has_computed_kernel_for_dispatch_key(full_name, "CPU"):
            yield operator, _Kernel(operator, ON_CPU.get(rest, operator))
        else:
            yield operator, _giving_zeros(operator)


def install():
    frames = torch._C._dynamo.eval_frame  # Dynamo has to leave these kernels alone, as it does PyTorch's
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(_Kernel.__call__.__code__, frames._FrameExecStrategy(skip, skip))
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for operator, kernel in _kernels():
            _library.impl(operator, kernel, "CUDA", with_keyset=True, allow_override=True)
