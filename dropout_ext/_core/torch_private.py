"""The only file that touches PyTorch's private names. tests/test_torch_private.py tests what we rely on in each.

A name that this PyTorch lacks does not stop the import. Using it raises `ChangedPyTorch`, and if the direct route
needs it, every call goes through the dispatcher instead.
"""

import pkgutil
import sys
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from types import SimpleNamespace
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
    return type(name, (base,), members).apply  # type: ignore[attr-defined]


def apply_at_this_level(apply: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a `one_level_function` from an operator's autograd kernel, which ``torch.func`` runs at each level."""
    with _allow_one_level():
        return apply(*arguments)


# ---- The compiler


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


# `torch.compiler.disable`, but without importing Dynamo until the function is called.
never_compiled = _find("torch._compile:_disable_dynamo")


# ---- GPUs

raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
spin_gpu = _find("torch.cuda:_sleep")


# ---- Inductor's lowerings, and DTensors


def inductor_is_loaded() -> bool:
    return "torch._inductor.lowering" in sys.modules


def inductor_names() -> SimpleNamespace:
    """What a lowering is written with. ``ops`` builds the value of one element, and ``graph()`` is being lowered."""
    lowering, virtualized = "torch._inductor.lowering", "torch._inductor.virtualized"
    state = find_now(f"{virtualized}:V")
    return SimpleNamespace(
        register=partial(find_now(f"{lowering}:register_lowering"), type_promotion_kind=None),
        opaque=partial(find_now(f"{lowering}:fallback_handler"), add_to_fallback_set=False),
        pointwise=find_now("torch._inductor.ir:Pointwise.create"),
        ops=find_now(f"{virtualized}:ops"),
        quotient=find_now("torch.utils._sympy.functions:FloorDiv"),
        is_known_at_most=lambda size, limit: state.graph.sizevars.statically_known_leq(size, limit),
    )


def add_to_inductor_cache_keys(name: str, version: str) -> None:
    """Makes the compiler's disk caches depend on ``version``, if the compiler is loaded. ``name`` must be no function.

    PyTorch provides this setting for functions whose code it cannot see. Each thread has its own copy of the default.
    """
    if config := sys.modules.get("torch._inductor.config"):
        setting = "unsafe_marked_cacheable_functions"
        if getattr(config, setting).get(name) != version:
            setattr(config, setting, getattr(config, setting) | {name: version})
            config._config[setting].default[name] = version


def dtensor_like(local: Tensor, like: Any) -> Tensor:
    """``DTensor.from_local`` with the shape, strides, dtype and placements of ``like``, but quicker. No autograd."""
    return type(like)(local, like._spec, requires_grad=False)
