"""PyTorch's private names, apart from the compiler's. tests/core/test_torch_private.py tests what we rely on in each.

A name that this PyTorch lacks does not stop the import. Using it raises `ChangedPyTorch`, and if the direct route
needs it, every call goes through the dispatcher instead.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import Function, forward_ad


class ChangedPyTorch(RuntimeError):
    """This release of PyTorch no longer has something that the call needs."""


class _Missing:
    def __init__(self, path: str) -> None:
        self._path = path

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise ChangedPyTorch(f"this call needs {self._path}, which torch {torch.__version__} does not have")

    __instancecheck__ = __call__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self()


missing: list[str] = []


def find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        missing.append(path)
        return _Missing(path)


def find_now(path: str) -> Any:
    """For the compiler's names, which take seconds to import and so are looked up only when it is running."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return _Missing(path)()


def has(*names: Any) -> bool:
    return not any(type(name) is _Missing for name in names)


def require(*names: Any) -> None:
    for name in names:
        if type(name) is _Missing:
            name()


# ---- The direct route

keys_of = find("torch._C:_dispatch_keys")
keys_of_thread = find("torch._C:_dispatch_tls_local_include_set")
count_dispatch_modes = find("torch._C:_len_torch_dispatch_stack")
has_function_mode = find("torch._C:_is_torch_function_mode_enabled")
TensorGuards = find("torch._C._dynamo.guards:TensorGuards")
# Inductor's allocators, which take half the time of `torch.empty`. The second uses the current device.
empty_on_cpu = find("torch._C._dynamo.guards:_empty_strided_cpu")
empty_on_gpu = find("torch._C._dynamo.guards:_empty_strided_cuda")
current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """A test for the same type, dtype, sizes, strides, ``requires_grad`` and dispatch keys, with the thread's."""
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


# ---- Operators and autograd

OpOverload = find("torch._ops:OpOverload")
below_autograd = find("torch._C:_AutoDispatchBelowAutograd")
inside_torch_func = find("torch._C:_are_functorch_transforms_active")
_allow_one_level = find("torch._functorch.utils:enable_single_level_autograd_function")
is_forward_grad_enabled = find("torch._C:_is_fwd_grad_enabled")
set_forward_grad_enabled = find("torch.autograd.forward_ad:_set_fwd_grad_enabled")


def inside_forward_ad() -> bool:
    """Whether tensors may have tangents. If PyTorch no longer says, they may."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def inside_transform() -> bool:
    return inside_torch_func() or inside_forward_ad()


def schema_of(operator: Any) -> Any:
    return operator._schema


def one_level_function(
    name: str, run_backward: Callable[..., Any], **methods: Callable[..., Any]
) -> Callable[..., Any]:
    """The ``apply`` of an autograd Function that records at the current level of ``torch.func``, as C++ nodes do.

    The engine calls ``run_backward`` as a method of the node, and is spared a search for ``backward``.
    """
    members = {label: staticmethod(method) for label, method in methods.items()}
    base = getattr(torch.autograd.function, "_SingleLevelFunction", Function)  # else torch.func refuses it
    if hasattr(Function, "_compiled_autograd_key"):
        members["_compiled_autograd_key"] = staticmethod(Function._compiled_autograd_key)
    function: Any = type(name, (base,), members)
    if hasattr(function, "_backward_cls"):
        function._backward_cls.apply = run_backward
    return function.apply


def apply_at_this_level(apply: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a `one_level_function` from an operator's autograd kernel, which ``torch.func`` runs at each level."""
    with _allow_one_level():
        return apply(*arguments)


_no_dispatch_modes = find("torch._C:_DisableTorchDispatch")
_function_state = find("torch._C:_get_torch_function_state")
_set_function_state = find("torch._C:_set_torch_function_state")
_FunctionState = find("torch._C:_TorchFunctionState")
_no_transforms = find("torch._C:_DisableFuncTorch")


def unobserved(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function on ordinary tensors, hidden from modes and transforms."""
    # Ctrl-C can skip a block's exit. These guards then undo themselves when freed, but `DisableTorchFunction` does not.
    before = _function_state()
    try:
        _set_function_state(_FunctionState.ALL_DISABLED)
        with _no_dispatch_modes(), _no_transforms():
            return function(*args, **kwargs)
    finally:
        _set_function_state(before)


_graph_task = find("torch._C:_current_graph_task_id")
_running_node = find("torch._C:_current_autograd_node")
next_node_number = find("torch._C._autograd:_get_sequence_nr")


def inside_backward() -> bool:
    return _graph_task() != -1


def running_node_number() -> float:
    """The number of the autograd node whose backward is running. A leaf's node counts as the newest."""
    node = _running_node()
    return float("inf") if node is None else node._sequence_nr()


def after_backward(callback: Callable[[], object]) -> None:
    """Calls ``callback`` when the running backward pass ends."""
    find_now("torch.autograd:Variable._execution_engine.queue_callback")(callback)


_top_saved_tensor_hooks = find("torch._C._autograd:_top_saved_tensors_default_hooks")


def may_be_checkpointed() -> bool:
    """Inside an autograd Function, which turns forward AD off, or under hooks for saved tensors."""
    return not is_forward_grad_enabled() or _top_saved_tensor_hooks(True) is not None


# `torch.compiler.disable`, but without importing Dynamo until the function is called.
never_compiled = find("torch._compile:_disable_dynamo")
if isinstance(never_compiled, _Missing):
    never_compiled = torch.compiler.disable


# ---- Watching a model

pytree = find("torch.utils._pytree")
TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode")
dispatch_modes = find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
push_mode = find("torch._C:_push_on_torch_dispatch_stack")
mode_at = find("torch._C:_get_dispatch_stack_at")
pop_mode = find("torch._C:_pop_torch_dispatch_stack")
exclude_keys = find("torch._C:_ExcludeDispatchKeyGuard")
force_keys = find("torch._C:_ForceDispatchKeyGuard")
excluded_keys = find("torch._C:_dispatch_tls_local_exclude_set")
state_outside_mode = find("torch._C:_RestorePythonTLSSnapshot")
# A dispatch key above autograd and autocast, for which PyTorch itself has no kernels.
SPARE_KEY = "TESTING_ONLY_GenericMode"
parse_key = find("torch._C:_parse_dispatch_key")
_operator_names = find("torch._C:_dispatch_get_all_op_names")
_has_kernel = find("torch._C:_dispatch_has_kernel_for_dispatch_key")
_make_subclass = find("torch:Tensor._make_subclass")
_storage_users = find("torch._C:_storage_Use_Count")
tell_guards_of_mode = find("torch._C._dynamo.guards:set_is_in_mode_without_ignore_compile_internals")
_frames = find("torch._C._dynamo.eval_frame")
no_autocast = find("torch._C:_DisableAutocast")
no_torch_function = find("torch._C:_disabled_torch_function_impl")
# Takes a tensor's storage from it. Whatever then asks for its memory gets this error, until its `data` is set.
# Only PyTorch's GPU builds have it.
hide_storage = getattr(torch._C, "_set_storage_access_error_msg", None)
# Makes any request for a writable pointer into a tensor's storage an error.
refuse_pointers = find("torch._C:_set_throw_on_mutable_data_ptr")
# Sets this thread's count of the frames compiled within a call with ``fullgraph=True``, and returns the old one.
set_compiled_frame_count = getattr(has(_frames) and _frames, "set_fullgraph_compiled_frame_count", lambda count: 0)
NEEDED_TO_END_A_PASS = (
    *(TorchDispatchMode, no_torch_function, push_mode, pop_mode, tell_guards_of_mode),
    *(_no_dispatch_modes, _function_state, _set_function_state, _FunctionState, _no_transforms),
)
# Members for a mode's class. Without them PyTorch imports Dynamo, which takes seconds, to keep it out of the mode.
MODE_NEEDS_NO_DYNAMO = {"_should_skip_dynamo": classmethod(lambda _: False)}


def skip_in_dynamo(code: CodeType) -> None:
    """Dynamo will compile neither this function nor what it calls."""
    _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(*[_frames._FrameAction.SKIP] * 2))


def stance() -> Any:
    """What ``torch.compiler.set_stance`` has set, or None if Dynamo is not loaded."""
    return find_now("torch._dynamo.eval_frame")._stance if "torch._dynamo" in sys.modules else None


def set_stance(stance: Any) -> None:
    find_now("torch._dynamo.eval_frame")._stance = stance


def alias_of(x: Tensor) -> Tensor:
    """A new leaf tensor with the type, the memory and the ``requires_grad`` of ``x``."""
    return _make_subclass(type(x), x, x.requires_grad and not x.is_inference())


def entry_of(op: Any) -> Callable[..., Any]:
    """What calling an operator calls, without the Python around it."""
    return getattr(op, "_op", op) if type(op) is OpOverload else op


def aten_operators() -> Iterator[Any]:
    for name in _operator_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def has_kernel(op: Any, key: str) -> bool:
    try:
        return _has_kernel(op.name(), key)
    except RuntimeError as error:  # TorchScript has operators that the dispatcher does not know
        if isinstance(error, ChangedPyTorch):
            raise
        return False


def decompose(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite operator's own C++."""
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def tensors_on(storage: Any) -> int:
    """How many tensors share the storage."""
    return _storage_users(storage._cdata) - 1


def register_container(kind: type, flatten: Callable[..., Any], unflatten: Callable[..., Any], name: str) -> None:
    """Lets ``torch.export`` and ``torch.func`` see the tensors in a class of ours."""

    def with_keys(value: Any) -> tuple[list, Any]:
        tensors, context = flatten(value)
        return [(pytree.SequenceKey(index), x) for index, x in enumerate(tensors)], context

    if not isinstance(pytree, _Missing):
        pytree.register_pytree_node(kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys)


def onednn_weight(weight: Tensor) -> Tensor:
    """A linear layer's weight, packed for `onednn_linear`."""
    return find_now("torch:ops.mkldnn._reorder_linear_weight")(weight.contiguous(), 1024)


def onednn_linear(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    # Its fused ReLU is left unused, because it turns NaN into 0.
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def named_source(name: str) -> Any:
    return find_now("torch._dynamo.source:ConstantSource")(name)


def evaluated(expression: Any, values: dict[Any, Any]) -> Any:
    """A condition on symbolic sizes, computed with Python's operators from a value for each symbol."""
    arithmetic = find_now("torch.utils._sympy.reference:PythonReferenceAnalysis")
    return find_now("torch.utils._sympy.interp:sympy_interp")(arithmetic, values, expression)


def fake_mode_with(sizes: Any) -> Any:
    return find_now("torch._subclasses:FakeTensorMode")(allow_non_fake_inputs=True, shape_env=sizes)


# ---- Modules

FORWARD_HOOKS = "_forward_hooks", "_forward_pre_hooks"
# A module hands each of its calls to the function in this attribute, if it has one.
CALL_OVERRIDE = "_compiled_call_impl"
MODULE_CALL = getattr(getattr(nn.Module, "_call_impl", None), "__code__", None)


def tables_of(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts in which a module keeps its children, its parameters and its buffers."""
    return module._modules, module._parameters, module._buffers


version_of = attrgetter("_version")


def children_of(module: nn.Module) -> dict[str, Any]:
    """The module's children by name. Unlike ``named_children``, this lists a child that is used twice both times."""
    return module._modules


def replace_children(module: nn.Module, children: dict[str, Any]) -> None:
    """Gives a shallow copy of a module its own children, and leaves those of the original alone."""
    object.__setattr__(module, "_modules", children)


def keep_called(module: nn.Module, inputs: tuple[Tensor]) -> None:
    """A forward pre-hook that does nothing, for parents that skip only children without hooks."""


def without_keep_called(state: dict[str, Any]) -> dict[str, Any]:
    hooks = state["_forward_pre_hooks"]
    return state | {"_forward_pre_hooks": type(hooks)(item for item in hooks.items() if item[1] is not keep_called)}


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks) or any(hook is not keep_called for hook in module._forward_pre_hooks.values())


def eager_call(module: nn.Module) -> Callable[..., Any]:
    """The module's call with its hooks, but not compiled."""
    return module._call_impl


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module inside, if this one came from ``torch.compile``."""
    return module._modules.get("_orig_mod") if isinstance(module._modules, dict) else None


def is_uninitialised(table: dict[str, Any]) -> bool:
    """Whether this is the ``__dict__`` of a lazy module that has not run yet."""
    return "_initialize_hook" in table


def refresh_recurrent_weights(stand_in: nn.RNNBase) -> None:
    """Makes a stand-in for an RNN read its weights again, since ``forward`` takes them from a cached list."""
    weights = [getattr(stand_in, name) for name in stand_in._flat_weights_names]
    object.__setattr__(stand_in, "_flat_weights", weights)
    # With no references to compare, forward does not move the layer's other parameters to a new cuDNN buffer.
    object.__setattr__(stand_in, "_flat_weight_refs", [None] * len(weights))


class WideBuffers(nn.Module):
    """A module whose buffers follow ``.to()`` to any device, but to no floating-point type below float32."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(x: Tensor) -> Tensor:
            out = fn(x)
            return x.to(out.device, torch.float32) if out.is_floating_point() and out.itemsize < 4 else out

        return super()._apply(convert, recurse)


def mark_constant_for_dynamo(function: Callable[..., Any]) -> None:
    """All that ``torch.compiler.assume_constant_result`` does, without loading Dynamo, which takes a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


# ---- GPUs

spin_gpu = find("torch.cuda:_sleep")


# ---- DTensors


def dtensor_like(local: Tensor, like: Any) -> Tensor:
    """``DTensor.from_local`` with the shape, strides, dtype and placements of ``like``, but quicker. No autograd."""
    return type(like)(local, like._spec, requires_grad=False)
