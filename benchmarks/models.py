"""Training steps of whole models under ``patch()``: how much of the time that dropout adds is gone."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel

import dropout_ext as dx
from dropout_ext.bench import Result, save_results, saved_bytes, table, time_interleaved

# A model with this dropout probability, and its forward pass on a fixed batch.
Workload = tuple[nn.Module, Callable[[], Tensor]]


def transformer(p: float) -> Workload:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, p, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2), torch.randn(16, 128, 256)
    return model, lambda: model(x)


def bert(p: float) -> Workload:
    sizes = {"vocab_size": 1000, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
    model = BertModel(BertConfig(**sizes, num_hidden_layers=2, hidden_dropout_prob=p, attention_probs_dropout_prob=p))
    tokens = torch.randint(1000, (16, 128))
    return model, lambda: model(tokens).last_hidden_state


def lstm(p: float) -> Workload:
    model, x = nn.LSTM(64, 64, 2, dropout=p), torch.randn(64, 128, 64)
    return model, lambda: model(x)[0]


def selu_mlp(p: float) -> Workload:
    layers = [layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.SELU(), nn.AlphaDropout(p))]
    model, x = nn.Sequential(*layers), torch.randn(1024, 256)
    return model, lambda: model(x)


def training_step(workload: Workload) -> Callable[[], None]:
    model, forward = workload
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step() -> None:
        optimizer.zero_grad()
        forward().square().mean().backward()
        optimizer.step()

    return step


def measure(build: Callable[[float], Workload], seconds: float) -> Result:
    workload = build(0.1)
    steps = {"patched": training_step(workload), "torch": training_step(workload), "p = 0": training_step(build(0.0))}
    timings = time_interleaved(steps, torch.device("cpu"), seconds, {"patched": dx.patch})
    ours, stock, floor = (timing.seconds for timing in timings.values())
    with dx.patch():
        saved = saved_bytes(workload[1])
    figures = {
        "dropout's cost gone, %": 100 * (stock - ours) / (stock - floor),
        "saved MB": saved / 1e6,
        "torch saves, MB": saved_bytes(workload[1]) / 1e6,
    }
    return Result({"model": build.__name__}, timings, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each contender on each model")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    results = [measure(build, options.seconds) for build in (transformer, bert, lstm, selu_mlp)]
    print(table(results))
    if options.json:
        save_results(options.json, results, torch.device("cpu"))


if __name__ == "__main__":
    main()
