"""The private names of Dynamo, AOTAutograd and Inductor. Most are looked up only once a compiler is running."""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._core.torch_private import find, find_now

_TracingContext = find("torch._guards:TracingContext")


def running_compilation() -> Any:
    """An object that lives as long as this thread's current compilation does, or None."""
    return _TracingContext.try_get()


def traced_frames() -> list[Any]:
    """The frames of the user's code that Dynamo is tracing, outermost first."""
    return _TracingContext.extract_stack()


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


def has_compiled_code() -> bool:
    return "torch._dynamo" in sys.modules and bool(find_now("torch._dynamo.convert_frame:input_codes").seen)


def discard_compiled_code() -> None:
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
