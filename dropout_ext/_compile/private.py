"""The private names of Dynamo, AOTAutograd and Inductor. Most are looked up only once a compiler is running."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core.torch_private import find, find_now, inside_forward_ad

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


def _unfinished_graph() -> Any:
    """The same, unless it has gone to the backend."""
    output = _dynamo_output()
    return output if output and not output.should_exit else None


def guard_compiled_code(holds: Callable[[], bool], description: str) -> None:
    """Makes the code that Dynamo is compiling run only while ``holds()``, after the call that compiles it."""
    compile_id = find_now("torch._guards:CompileContext.current_compile_id")
    own = compile_id()

    def add_guard(builder: Any, guard: Any) -> None:
        # Dynamo raises if a new guard fails, and another thread may have changed the answer by then.
        builder.guard_manager.root.add_lambda_guard(lambda *_: holds() or compile_id() == own, [description], None)

    if _dynamo_output():
        source = find_now("torch._dynamo.source:GlobalStateSource")()
        running_compilation().guards_context.dynamo_guards.add(source.make_guard(add_guard))


def depends_on(*facts: Any) -> None:
    """Stands in a graph to tell it from others that look the same."""


def note_in_graph(*facts: Any) -> None:
    """AOTAutograd caches by Dynamo's graph, so all else that decides how it is compiled has to be written there."""
    if output := _unfinished_graph():
        output.root_tracer.create_node("call_function", depends_on, facts, {})


def _nodes_in(module: torch.nn.Module) -> Iterator[torch.fx.Node]:
    return (node for part in module.modules() if isinstance(part, torch.fx.GraphModule) for node in part.graph.nodes)


def _enter_dual_levels_in_python(module: torch.fx.GraphModule) -> None:
    for node in _nodes_in(module):
        name = getattr(node.target, "__name__", None)
        if name == "_enter_dual_level":
            node.target = forward_ad.enter_dual_level
        elif name == "_exit_dual_level":
            node.target, node.args, node.kwargs = forward_ad.exit_dual_level, (), {}
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            part.recompile()


def keep_forward_ad_visible() -> None:
    """Dynamo's graphs begin forward AD in C++ alone, where our operators would not see it and would drop tangents."""
    output = inside_forward_ad() and _unfinished_graph()
    if output and _enter_dual_levels_in_python not in output.register_finalizer_fns:
        output.add_graph_finalizer(_enter_dual_levels_in_python)


def no_compilation_meanwhile() -> AbstractContextManager:
    """Waits for any that runs in another thread."""
    return find_now("torch._dynamo.convert_frame:compile_lock") if "torch._dynamo" in sys.modules else nullcontext()


def has_compiled_code() -> bool:
    return "torch._dynamo" in sys.modules and bool(find_now("torch._dynamo.convert_frame:input_codes").seen)


def discard_compiled_code() -> None:
    find_now("torch._dynamo:reset_code_caches")()


def compiled_apart(model: torch.nn.Module) -> Any:
    """``torch.compile(model)``, sharing no code with any other compilation."""
    inductor = find_now("torch._dynamo:lookup_backend")("inductor")
    options = (
        {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
    )
    # Dynamo keeps code apart by its backend.
    return torch.compile(model, backend=lambda *graph: inductor(*graph), **options)  # type: ignore[call-overload]


def count_compilations() -> int:
    return len(find_now("torch._dynamo.convert_frame:output_codes").seen) if "torch._dynamo" in sys.modules else 0


def replace_compiler_kernels(operator: Any, replace: Callable[[Any], Any]) -> None:
    """For the Python kernels that stand in for the operator's composite one while PyTorch compiles."""
    for key in (torch.DispatchKey.Autograd, torch.DispatchKey.CompositeImplicitAutograd):
        if key in operator.py_kernels:
            operator.py_kernels[key] = replace(operator.py_kernels[key])
    operator._dispatch_cache.clear()


def has_memory_budget() -> bool:
    """Whether the graph that is being compiled may recompute any operator to save memory, even a random one."""
    config = find_now("torch._functorch.config")
    name = getattr(torch.fx.traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None)
    # A budget on any node holds for the whole graph.
    output, notes = _dynamo_output(), [torch.fx.traceback.get_current_meta()]
    if output and output.graph.owning_module:
        notes += [node.meta for node in _nodes_in(output.graph.owning_module)]
    annotated = any("memory_budget" in note or name in note.get("custom", ()) for note in notes)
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


def make_cacheable(functions: Iterable[Callable[..., Any]], version: str) -> None:
    """Lets graphs that call these into the compiler's disk caches, whose keys then all depend on ``version``.

    PyTorch provides this setting for functions whose code it cannot see. Each thread has its own copy of the default.
    """
    if config := sys.modules.get("torch._inductor.config"):
        setting = "unsafe_marked_cacheable_functions"
        versions = {f"{function.__module__}.{function.__name__}": version for function in functions}
        if not versions.items() <= getattr(config, setting).items():
            setattr(config, setting, getattr(config, setting) | versions)
            config._config[setting].default.update(versions)
