"""Every operation in the contexts where its two routes meet, or where its tensors may change under it."""

import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
import torch._functorch.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._core.primitive import OPERATORS

from .operations import ALL, LINEAR, MATMULS, SHAPE, each, value_and_gradient

KEY = dx.make_key(2)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.gpu

watched = partial(FlopCounterMode, display=False)  # any dispatch mode sends a call down the other route


@pytest.fixture
def x():
    return torch.randn(SHAPE, device=DEVICE, requires_grad=True)


def seeded(function, *arguments):
    torch.manual_seed(3)
    return function(*arguments)


def test_the_table_reaches_every_operator_that_draws_noise(x):
    def everything(x):
        return [torch.autograd.grad(operation(x, key=KEY).sum(), x) for operation in ALL.values()]

    reached = {node.target for node in make_fx(everything)(x).graph.nodes}
    ours = [primitive for primitive in OPERATORS.values() if type(primitive).__module__.startswith("dropout_ext.")]
    assert [primitive.name for primitive in ours if primitive.draws_noise and primitive.operator not in reached] == []


@each
@pytest.mark.parametrize("source", ["drawn", "keyed", "empty"])
def test_both_routes_draw_and_save_the_same(operation, source, x):
    def outcome(context):
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t)
        with context(), hooks:
            out = operation(x[..., :0] if source == "empty" else x, key=KEY.to(DEVICE) if source == "keyed" else None)
        return (out, torch.rand(4, device=DEVICE)), saved

    (plain, plain_saved), (other, other_saved) = seeded(outcome, nullcontext), seeded(outcome, watched)
    torch.testing.assert_close(plain, other, rtol=0, atol=0)
    assert plain_saved == other_saved


@each
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("contexts", [(watched, nullcontext), (nullcontext, watched)], ids=["forward", "backward"])
def test_a_recomputation_on_the_other_route(operation, reentrant, contexts, x):
    def block(x):
        return operation(x).sin()

    (wanted,) = torch.autograd.grad(seeded(block, x).sum(), x)
    with contexts[0]():
        out = seeded(partial(checkpoint, block, use_reentrant=reentrant), x)
    with contexts[1]():
        out.sum().backward()
    torch.testing.assert_close(x.grad, wanted)


@each
@pytest.mark.parametrize("context", [nullcontext, watched])
def test_a_key_may_be_overwritten_before_backward(operation, context, x):
    key = KEY.to(DEVICE, copy=True)
    (wanted,) = torch.autograd.grad(operation(x, key=key).sum(), x)
    with context():
        out = operation(x, key=key)
    key.zero_()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], wanted)


def cut_storage(keep):
    def damage(tensor):
        view = torch.cat([tensor.new_zeros(3), tensor.flatten()])[3:].view(tensor.shape)
        view.untyped_storage().resize_(int(view.nbytes * keep))
        return view

    return damage


DAMAGE = {
    "bfloat16": lambda tensor: tensor.bfloat16(),
    "float64": lambda tensor: tensor.double(),
    "integer": lambda tensor: tensor.int(),
    "freed": cut_storage(0),
    "halved": cut_storage(0.5),
    "emptied": lambda tensor: tensor.new_empty(0),
    "shortened": lambda tensor: tensor[1:],
    "strided": lambda tensor: torch.stack([tensor, tensor], -1)[..., 0],
    "meta": lambda tensor: tensor.to("meta"),
}


@pytest.mark.parametrize("name", ["fused_gelu", "dropconnect", "masked_matmul"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("position", [0, 1])
def test_a_damaged_saved_tensor_gives_the_right_gradient_or_an_error(device, name, damage, position):
    x = torch.randn(3, 2, 2, 8, device=device, requires_grad=True)
    (wanted,) = torch.autograd.grad(ALL[name](x, key=KEY).sum(), x)
    packed = []
    hooks = (
        lambda tensor: (packed.append(None) or len(packed) - 1, tensor.detach()),
        lambda pair: DAMAGE[damage](pair[1]) if pair[0] == position else pair[1],
    )
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        out = ALL[name](x, key=KEY)
    assert len(packed) == 2
    try:
        (grad,) = torch.autograd.grad(out.sum(), x)
    except (RuntimeError, ValueError):
        assert damage != "strided"
    else:
        torch.testing.assert_close(grad, wanted, rtol=0.03, atol=0.03)


@each
@pytest.mark.parametrize("keep", [0, 0.5])
def test_an_input_whose_storage_was_cut_is_an_error(device, operation, keep):
    if operation is ALL["in_place"]:
        operation = partial(DF.dropout, inplace=True)  # the table's own `clone` would read the storage first
    elif operation is ALL["fast_dropout"]:
        operation = partial(DF.fast_dropout_linear, weight=torch.ones(2, SHAPE[-1], device=device))
    elif operation in MATMULS:
        operation = partial(
            DF.dropconnect_linear, weight=torch.ones(2, SHAPE[-1], device=device), per_example=operation is MATMULS[0]
        )
    x = cut_storage(keep)(torch.ones(SHAPE, device=device))
    with pytest.raises(RuntimeError, match=r"freed|out of bounds"):
        operation(x)


@pytest.mark.parametrize(("compiler", "budget"), [("aot_eager", 0.0), ("inductor", 0.0), ("inductor", 0.4)])
@pytest.mark.slow
def test_a_memory_budget_never_draws_a_key_twice(compiler, budget):
    operations = (
        ALL if compiler == "aot_eager" else {name: ALL[name] for name in ("dropout", "dropout2d", "fused_relu")}
    )
    weight = torch.eye(SHAPE[-1], device=DEVICE, requires_grad=True)

    def everything(xs):
        return [operation(x @ weight) @ weight for operation, x in zip(operations.values(), xs, strict=True)]

    def outcome(function):
        xs = [torch.ones(SHAPE, device=DEVICE, requires_grad=True) for _ in operations]
        ys = seeded(function, xs)
        return ys, torch.autograd.grad([y.sum() for y in ys], xs)

    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = outcome(torch.compile(everything, fullgraph=True, backend=compiler))
    for name, y, grad in zip(operations, *compiled, strict=True):
        if name in LINEAR:
            torch.testing.assert_close(grad, y)
    if DEVICE == "cpu":  # on a GPU the compiler gives each recomputed draw a generator of its own
        torch.testing.assert_close(compiled, outcome(everything))


@pytest.mark.skipif(
    not hasattr(torch._functorch.config, "activation_memory_budget_require_full_coverage"),
    reason="this torch has no budgets for a part of a graph",
)
@pytest.mark.parametrize("budget", [0.0, 0.3])
@pytest.mark.parametrize("functions", [DF, torch.nn.functional], ids=["ours", "patched"])
@pytest.mark.slow
def test_a_budget_on_another_part_of_the_graph(budget, functions):
    def block(x, weight):
        y = functions.dropout(x @ weight)
        with torch.autograd.graph.region_activation_memory_budget(budget):
            return y @ weight

    torch.compiler.reset()
    x, weight = torch.ones(32, 32, device=DEVICE, requires_grad=True), torch.eye(32, device=DEVICE, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget_require_full_coverage=False), dx.patch():
        y = torch.compile(block, backend="aot_eager", fullgraph=True)(x, weight)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.slow
def test_compiled_autograd(x):
    def everything(x):
        return sum(operation(x).sum() for operation in ALL.values())

    torch.compiler.reset()
    for seed in range(3):
        torch.manual_seed(seed)
        out, x.grad = everything(x), None
        (wanted,) = torch.autograd.grad(out, x, retain_graph=True)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
            out.backward()
        torch.testing.assert_close(x.grad, wanted, rtol=1e-5, atol=1e-4)


def total(function):
    return lambda x: function(x).sin().sum()


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(total(f)),
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),)),
    "vmap": lambda f: lambda x: torch.vmap(f)(torch.stack([x, -x])),
    "functionalize of grad": lambda f: torch.func.functionalize(torch.func.grad(total(f))),
    "grad of functionalize": lambda f: torch.func.grad(total(torch.func.functionalize(f))),
}


@each
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_over_a_recorded_graph(operation, transform, x):
    x, function = x.detach(), partial(operation, key=KEY)
    if "grad" in transform:
        wanted = torch.autograd.functional.jacobian(total(function), x)
    elif transform == "jvp":
        wanted = torch.autograd.functional.jvp(function, x, x.cos())
    else:
        wanted = torch.stack([function(x), function(-x)])
    graph = make_fx(lambda x, key: operation(x, key=key))(x, KEY)
    # In place, the graph holds PyTorch's `copy_`, whose functional form has no derivative.
    lacks_derivative = operation is ALL["in_place"] and transform == "grad of functionalize"
    for candidate in (function, lambda x: graph(x, KEY))[: 1 if lacks_derivative else 2]:
        torch.testing.assert_close(TRANSFORMS[transform](candidate)(x), wanted, rtol=1e-4, atol=1e-4)


@each
def test_second_derivatives_in_every_order(operation):
    x, function = torch.randn(2, 2, 2, 2, dtype=torch.float64, device=DEVICE), total(partial(operation, key=KEY))
    wanted = torch.autograd.functional.hessian(function, x)
    for outer, inner in product((torch.func.jacfwd, torch.func.jacrev), repeat=2):
        torch.testing.assert_close(outer(inner(function))(x), wanted)


@each
def test_a_rate_in_a_tensor_follows_a_schedule_without_recompiling(operation, x):
    torch.compiler.reset()
    p, counter = torch.tensor(0.0), CompileCounterWithBackend("eager")
    compiled = torch.compile(lambda x: operation(x + 1, p, key=KEY) + 1, backend=counter)
    counts = []
    for rate in (0.125, 0.25, 0.5, 0.75):
        p.fill_(rate)
        wanted = value_and_gradient(lambda x, rate=rate: operation(x + 1, rate, key=KEY) + 1, x)
        torch.testing.assert_close(value_and_gradient(compiled, x), wanted)
        counts.append(counter.frame_count)
    assert len(set(counts)) == 1


@each
def test_a_rate_that_requires_grad_is_refused_or_learnt(operation, x):
    if operation is ALL["concrete"]:
        assert torch.autograd.grad(operation(x, p := torch.nn.Parameter(torch.tensor(0.3))).sum(), p)[0] != 0
        return
    with pytest.raises(TypeError, match="requires grad"):
        operation(x, torch.nn.Parameter(torch.tensor(0.3)), key=KEY)


@each
@pytest.mark.parametrize("p", ["1e-1", None, [0.1], 0.1j])
def test_a_rate_that_is_no_number_is_named(operation, p, x):
    with pytest.raises(TypeError, match=rf"\b(p|std|dropout_p) has to be a \w+, but got {type(p).__name__}"):
        operation(x, p, key=KEY)


def test_no_operator_takes_a_meta_key_beside_real_tensors(x):
    graph = make_fx(lambda x, key: [torch.autograd.grad(f(x, key=key).sum(), x) for f in ALL.values()])(x, KEY).graph
    calls = {node.target: node.args for node in graph.nodes if node.target in OPERATORS}
    assert len(calls) > 7
    for operator, arguments in calls.items():
        values = torch.fx.map_arg(arguments, lambda node: node.meta["val"])
        real = [torch.ones(y.shape, dtype=y.dtype, device=DEVICE) if torch.is_tensor(y) else y for y in values]
        real[OPERATORS[operator].tensors] = KEY.to("meta")
        with pytest.raises(ValueError, match="key is on meta"):
            operator(*real)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child():
    torch.ones(2**20).add(1)  # starts the OpenMP threads, which a fork leaves behind
    # PyTorch runs 30,000 elements in one thread, and we would not. The large tensor gets threads of its own.
    x, large = torch.ones(25, 20, 6, 10), torch.ones(2**22)
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            for name in (*LINEAR.keys() - {"mc", "concrete"}, "dropconnect"):  # PyTorch's `sum` and `logit` would hang
                ALL[name](x)
            DF.dropout(large)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_a_forked_child_that_imports_us():
    program = """
import os, signal, torch
torch.set_num_threads(2)
x = torch.ones(2**20).add(1)[:30000]
if not (child := os.fork()):
    signal.alarm(30)
    import dropout_ext
    dropout_ext.Dropout()(x)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)
