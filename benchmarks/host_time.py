"""What a call costs before its kernel does any work, on a GPU and on a tiny CPU tensor.

Run ``python -m tests.native.standin --no-values benchmarks/host_time.py [--out FOLDER]``. On the stand-in CUDA runtime
a launch does nothing, so each is charged the 4 microseconds that a real one is assumed to take.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from unittest import mock

import torch
import torch.nn.functional as F
from mc_cases import Case, bert, mlp, parser
from torch import Tensor, nn

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._patch import overrides
from dropout_ext.bench import Result, Timing, save_results, table, time_interleaved
from tests.native import standin

LAUNCH_SECONDS = 4e-6
P = 0.1
SHAPES = {"cuda": (16, 200, 640), "cpu": (3, 6, 12)}

Call = Callable[[], object]
Context = Callable[[], AbstractContextManager]


def launches_of(call: Call, context: Context) -> int:
    with context():
        call()
        before = standin.variable("launches").value
        call()
    return standin.variable("launches").value - before


def charged(timing: Timing, more: float) -> Timing:
    return replace(timing, seconds=timing.seconds + more, rounds=tuple(round(x + more, 9) for x in timing.rounds))


def measure(labels: dict[str, str], contenders: dict[str, tuple[Call, Context]], seconds: float) -> Result:
    calls, contexts = ({name: pair[part] for name, pair in contenders.items()} for part in range(2))
    launches = {name: launches_of(*pair) for name, pair in contenders.items()}
    timings = {
        name: charged(timing, launches[name] * LAUNCH_SECONDS)
        for name, timing in time_interleaved(calls, torch.device("cpu"), seconds, contexts, 4 * seconds).items()
    }
    ours, theirs = next(iter(timings)), "torch"
    figures = {"us more": 1e6 * (timings[ours].seconds - timings[theirs].seconds)}
    return Result(labels, timings, figures | {"launches": launches[ours], "torch launches": launches[theirs]})


def single_calls(device: str, tensors: list[Tensor]) -> Iterator[tuple[str, Call, Call, Context]]:
    """A name, our call, PyTorch's, and the context of ours."""
    x, residual, weight, bias = tensors
    key, rates = dx.make_key(1), (0.1 + n % 99_991 * 1e-6 for n in itertools.count())
    module, fused, end = dx.Dropout(P), dx.FusedDropout(P, "gelu"), dx.DropoutAddNorm(len(bias), P, device=device)
    end.weight, end.bias = weight, bias
    norm = nn.LayerNorm(len(bias), device=device)
    norm.weight, norm.bias = weight, bias
    layer, gelu = nn.Dropout(P), nn.GELU()

    def stock() -> Tensor:
        return F.dropout(x, P)

    yield "dropout", lambda: DF.dropout(x, P), stock, nullcontext
    yield "Dropout", lambda: module(x), lambda: layer(x), nullcontext
    yield "with keywords", lambda: DF.dropout(x, p=P, training=True, inplace=False), stock, nullcontext
    yield "with key=", lambda: DF.dropout(x, P, key=key), stock, nullcontext
    yield "a new rate", lambda: DF.dropout(x, next(rates)), lambda: F.dropout(x, next(rates)), nullcontext
    yield (
        "fused_dropout",
        lambda: DF.fused_dropout(x, P, bias=bias, activation="gelu", residual=residual),
        lambda: residual + F.dropout(F.gelu(x + bias), P),
        nullcontext,
    )
    yield "FusedDropout", lambda: fused(x, bias, residual), lambda: residual + layer(gelu(x + bias)), nullcontext
    yield (
        "dropout_add_norm",
        lambda: DF.dropout_add_norm(x, residual, weight, bias, P),
        lambda: F.layer_norm(residual + F.dropout(x, P), bias.shape, weight, bias),
        nullcontext,
    )
    yield "DropoutAddNorm", lambda: end(x, residual), lambda: norm(residual + layer(x)), nullcontext
    if device == "cuda":
        yield "dropout on Triton", lambda: DF.dropout(x, P), stock, partial(dx.use_backend, "triton")
    yield "patched", stock, stock, dx.patch
    yield "after undo", stock, stock, after_undo
    if not x.requires_grad:
        heads = x[None]
        for name, idle in [
            ("patched, eval", lambda: F.dropout(x, P, False)),
            ("patched, attention with no dropout", lambda: F.scaled_dot_product_attention(heads, heads, heads)),
        ]:
            yield name, idle, idle, dx.patch


def after_undo() -> AbstractContextManager:
    dx.patch().undo()
    return nullcontext()


def with_backward(call: Call, leaves: list[Tensor]) -> Call:
    grad_out = torch.ones_like(leaves[0])
    return lambda: torch.autograd.grad(call(), leaves, grad_out, allow_unused=True)


def whole_step(seconds: float) -> Result:
    layer = nn.TransformerEncoderLayer(768, 12, 3072, P, batch_first=True, device="cuda", dtype=torch.bfloat16)
    model, x = nn.TransformerEncoder(layer, 12), torch.ones(8, 128, 768, device="cuda", dtype=torch.bfloat16)

    def step(model: nn.Module) -> None:
        model.zero_grad()
        model(x).backward(x)

    contenders = {
        "converted": (partial(step, dx.convert(copy.deepcopy(model))), overrides.removed),
        "torch": (partial(step, model), overrides.removed),
        "patched": (partial(step, model), dx.patch),
    }
    return measure({"device": "cuda", "call": "12-layer transformer", "pass": "step"}, contenders, 10 * seconds)


def prediction(name: str, case: Case, seconds: float) -> Result:
    """A prepared predictor, beside a repeated batch in train mode."""
    x, model = case.inputs().cuda(), case.model.cuda().train()
    prepared = dx.MCPredictor(model, case.samples, probabilities=False).prepare()
    with mock.patch.object(
        import_module("dropout_ext._watch.search"), "_same", return_value=True
    ):  # no pass has values to compare
        prepared(x)

    @torch.no_grad()
    def repeated() -> object:
        return torch.std_mean(model(x.repeat(case.samples, 1)).softmax(-1).unflatten(0, (case.samples, -1)), 0)

    contenders = {"prepared": (partial(prepared, x), nullcontext), "torch": (repeated, overrides.removed)}
    return measure({"device": "cuda", "call": name, "pass": "100 samples"}, contenders, 3 * seconds)


def main() -> None:
    options, results = parser(__doc__).parse_args(), []
    if not standin.IS_ACTIVE:
        raise SystemExit(__doc__)
    seconds = 0.001 if options.quick else 0.15
    for (device, shape), trains in itertools.product(SHAPES.items(), (False, True)):
        sizes = shape, shape, shape[-1:], shape[-1:]
        leaves = [nn.Parameter(torch.ones(size, device=device), trains) for size in sizes]
        for name, *calls, context in single_calls(device, leaves):
            used = leaves if "norm" in name.lower() or "fused" in name.lower() else leaves[:1]
            ours, theirs = [with_backward(call, used) for call in calls] if trains else calls
            labels = {"device": device, "call": name, "pass": "forward + backward" if trains else "forward"}
            results.append(measure(labels, {"ours": (ours, context), "torch": (theirs, overrides.removed)}, seconds))
    step = whole_step(seconds)
    models = {"8-layer MLP": mlp((20, *[256] * 7, 3), 256), "12-layer BERT": bert(1, 32, vocab_size=100)}
    predictions = [prediction(name, case, seconds) for name, case in models.items()]
    print(table(results), table([step]), table(predictions), sep="\n\n")
    if options.out:
        save_results(options.out / "host-time-stand-in.json", [*results, step, *predictions], torch.device("cpu"))


if __name__ == "__main__":
    main()
