"""The only file that touches PyTorch's private names. tests/test_torch_private.py tests what we rely on in each.

A name that this PyTorch lacks does not stop the import. Using it raises `ChangedPyTorch`, and if the direct route
needs it, every call goes through the dispatcher instead.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling


class ChangedPyTorch(RuntimeError):
    """This release of PyTorch no longer has something that the call needs."""


class _Missing:
    def __init__(self, path: str) -> None:
        self._path = path

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise ChangedPyTorch(f"this call needs {self._path}, which torch {torch.__version__} does not have")


missing: list[str] = []


def _find(path: str) -> Any:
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


# ---- The direct route

_keys_of = _find("torch._C:_dispatch_keys")
_keys_of_thread = _find("torch._C:_dispatch_tls_local_include_set")
_TYPES = Tensor, torch.nn.Parameter
_TENSOR_KEYS: set[int] = set()
_THREAD_KEYS: set[int] = set()


def is_plain_tensor(x: Tensor) -> bool:
    """An ordinary CPU or CUDA tensor. Whole key sets are compared, so any kind that we do not know is not plain."""
    return type(x) in _TYPES and _keys_of(x).raw_repr() in _TENSOR_KEYS


def is_plain(x: Tensor) -> bool:
    """A plain tensor, with no compiler, tracer, transform or dispatch mode active."""
    return (
        not is_dynamo_compiling()
        and type(x) in _TYPES
        and _keys_of(x).raw_repr() in _TENSOR_KEYS
        and _keys_of_thread().raw_repr() in _THREAD_KEYS
        and forward_ad._current_level < 0
    )


def _open_direct_route() -> str | None:
    """Notes the dispatch keys of ordinary tensors and threads, and returns the reason if it cannot."""

    def bits(*names: str) -> int:
        return reduce(or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, name)).raw_repr() for name in names))

    try:
        for device in ("CPU", "CUDA"):
            # An inference tensor has no autograd keys, and inference mode drops one key from the thread's.
            _TENSOR_KEYS.add(bits(device, f"Autocast{device}", f"Autograd{device}", "ADInplaceOrView"))
            _TENSOR_KEYS.add(bits(device, f"Autocast{device}"))
        _THREAD_KEYS.update((bits("BackendSelect", "ADInplaceOrView"), bits("BackendSelect")))
        _keys_of_thread().raw_repr(), _keys_of(torch.empty(0)).raw_repr(), forward_ad._current_level
    except (AttributeError, TypeError, ChangedPyTorch) as error:
        return f"PyTorch's dispatch keys cannot be read ({error})"
    return None


_why_closed = _open_direct_route()
if _why_closed:
    _TYPES = ()  # type: ignore[assignment]


def why_direct_route_is_off() -> str | None:
    """None if an ordinary call reaches its kernel directly."""
    if _why_closed or is_plain(torch.empty(0, device="cpu")):
        return _why_closed
    return "an ordinary tensor has dispatch keys that this release of dropout_ext does not know"


_TensorGuards = _find("torch._C._dynamo.guards:TensorGuards")
_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
_has_function_mode = _find("torch._C:_is_torch_function_mode_enabled")
_CAN_RECOGNISE = not (missing or _why_closed)


def recogniser_of(x: Tensor) -> Callable[[Any], bool]:
    """For a plain ``x``, a test that passes only for tensors of the same kind, in the same state of this thread.

    It compares the type, dtype, device, shape, strides and dispatch keys in one call, which takes a fraction of the
    time of `is_plain`. It does not see modes, so ask `nothing_is_watching` too.
    """
    return _TensorGuards(x, dynamic_dims_sizes=[list(x.shape)], dynamic_dims_strides=[list(x.stride())]).check


def nothing_is_watching() -> bool:
    """Whether no compiler, mode or forward AD is active."""
    return _CAN_RECOGNISE and not (
        is_dynamo_compiling() or _dispatch_modes() or _has_function_mode() or forward_ad._current_level >= 0
    )


# ---- Operators and autograd

OpOverload = _find("torch._ops:OpOverload")
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
inside_torch_func = _find("torch._C:_are_functorch_transforms_active")
_allow_one_level = _find("torch._functorch.utils:enable_single_level_autograd_function")
is_forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled")
set_forward_grad_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")


def inside_forward_ad() -> bool:
    """Whether tensors may have tangents. If PyTorch no longer says, they may."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def schema_of(operator: Any) -> Any:
    return operator._schema


def one_level_function(name: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The ``apply`` of an autograd Function that records at the current level of ``torch.func``, as C++ nodes do."""
    members = {label: staticmethod(method) for label, method in methods.items()}
    base = getattr(torch.autograd.function, "_SingleLevelFunction", Function)  # else torch.func refuses it
    if hasattr(Function, "_compiled_autograd_key"):
        members["_compiled_autograd_key"] = staticmethod(Function._compiled_autograd_key)
    function: Any = type(name, (base,), members)
    if hasattr(function, "_backward_cls"):
        function._backward_cls.apply = methods["backward"]  # spares each call a search for it
    return function.apply


def apply_at_this_level(apply: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a `one_level_function` from an operator's autograd kernel, which ``torch.func`` runs at each level."""
    with _allow_one_level():
        return apply(*arguments)


_no_dispatch_modes = _find("torch._C:_DisableTorchDispatch")
_no_function_modes = _find("torch._C:DisableTorchFunction")
_no_transforms = _find("torch._C:_DisableFuncTorch")


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides operators on ordinary tensors from modes and transforms."""
    with _no_dispatch_modes(), _no_function_modes(), _no_transforms():
        yield


_graph_task = _find("torch._C:_current_graph_task_id")
_running_node = _find("torch._C:_current_autograd_node")
next_node_number = _find("torch._C._autograd:_get_sequence_nr")


def inside_backward() -> bool:
    return _graph_task() != -1


def running_node_number() -> float:
    """The number of the autograd node whose backward is running. A leaf's node counts as the newest."""
    node = _running_node()
    return float("inf") if node is None else node._sequence_nr()


def after_backward(callback: Callable[[], object]) -> None:
    """Calls ``callback`` when the running backward pass ends."""
    find_now("torch.autograd:Variable._execution_engine.queue_callback")(callback)


_top_saved_tensor_hooks = _find("torch._C._autograd:_top_saved_tensors_default_hooks")


def may_be_checkpointed() -> bool:
    """Inside an autograd Function, which turns forward AD off, or under hooks for saved tensors."""
    return not is_forward_grad_enabled() or _top_saved_tensor_hooks(True) is not None


def check_patch_is_possible() -> None:
    """Raises `ChangedPyTorch` now, before any kernel of PyTorch's has been replaced."""
    with unobserved():
        inside_backward(), running_node_number(), next_node_number(), may_be_checkpointed(), running_compilation()


# ---- The compiler

_TracingContext = _find("torch._guards:TracingContext")


def running_compilation() -> Any:
    """An object that lives as long as this thread's current compilation does, or None."""
    return getattr(_TracingContext, "try_get", _TracingContext)()


def _dynamo_output() -> Any:
    """What Dynamo is building in this thread, or None if something else is compiling."""
    if "torch._dynamo" not in sys.modules:
        return None
    translator = getattr(find_now("torch._dynamo.symbolic_convert:tls"), "current_tx", None)
    return translator and translator.output


def guard_compiled_code(holds: Callable[[], bool], description: str) -> None:
    """Makes the code that Dynamo is compiling run only while ``holds()``, and compile again otherwise."""

    def add_guard(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda *_: holds(), [description], None)

    if _dynamo_output():
        source = find_now("torch._dynamo.source:GlobalStateSource")()
        running_compilation().guards_context.dynamo_guards.add(source.make_guard(add_guard))


def _depends_on_more_than_this_graph() -> None:
    pass


def keep_out_of_graph_cache() -> None:
    """AOTAutograd caches by Dynamo's graph alone, but not a graph that calls a function unknown to it."""
    if output := _dynamo_output():
        output.root_tracer.create_node("call_function", _depends_on_more_than_this_graph, (), {})


def discard_compiled_code() -> None:
    if "torch._dynamo" in sys.modules:
        find_now("torch._dynamo:reset_code_caches")()


def wrap_compiler_kernels(operator: Any, wrap: Callable[[Any], Any]) -> None:
    """Wraps the Python kernels that stand in for the operator's composite one while PyTorch compiles."""
    for key in (torch.DispatchKey.Autograd, torch.DispatchKey.CompositeImplicitAutograd):
        if key in operator.py_kernels:
            operator.py_kernels[key] = wrap(operator.py_kernels[key])
    operator._dispatch_cache.clear()


def has_memory_budget() -> bool:
    """Whether the graph that is being compiled may recompute any operator to save memory, even a random one."""
    annotations = torch.fx.traceback.get_current_meta().get("custom", {})
    annotated = getattr(torch.fx.traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None) in annotations
    config = find_now("torch._functorch.config")
    return annotated or config.activation_memory_budget < 1 or config.aggressive_recomputation


def traced_node(x: Tensor) -> torch.fx.Node | None:
    """The node that stands for ``x`` in the graph that is being recorded, if there is one."""
    mode = find_now("torch.fx.experimental.proxy_tensor:get_proxy_mode")()
    if mode is None:
        return None
    if isinstance(x, find_now("torch._subclasses.functional_tensor:FunctionalTensor")):
        x = x.from_functional()
    slot = find_now("torch.fx.experimental.proxy_tensor:get_proxy_slot")(x, mode.tracer, None)
    return slot and slot.proxy.node


def rewrite_random_masks(applies: Callable[[torch.fx.Node], bool], mask_of: Callable[..., Tensor]) -> None:
    """Has Inductor replace each ``rand(size) > p`` that ``applies`` accepts by ``mask_of(size, p)``.

    That happens after Inductor has looked for attention, and before it writes its own random numbers.
    """
    matcher, aten = find_now("torch._inductor.pattern_matcher"), torch.ops.aten
    passes = find_now("torch._inductor.fx_passes.replace_random:patterns")

    def accepts(match: Any) -> bool:
        drawn = match.args[0]
        return getattr(drawn, "target", None) is aten.rand.default and len(drawn.users) == 1 and applies(match.nodes[0])

    def replace(match: Any, drawn: torch.fx.Node, p: float) -> None:
        match.replace_by_example(mask_of, [drawn.args[0], p], run_functional_passes=False)
        match.graph.erase_node(drawn)

    pattern = matcher.CallFunction(aten.gt.Scalar, matcher.Arg(), matcher.Arg())
    matcher.register_graph_pattern(pattern, accepts, pass_dict=passes)(replace)


# `torch.compiler.disable`, but without importing Dynamo until the function is called.
never_compiled = _find("torch._compile:_disable_dynamo")


# ---- GPUs

raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
spin_gpu = _find("torch.cuda:_sleep")
