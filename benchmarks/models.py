"""Training steps of whole models, as `dropout_ext.report` times them.

Run ``python benchmarks/models.py [--device cuda] [--compiled] [--out FOLDER]``. Every dropout rate is 0.1. With
``--compiled`` the models run under ``torch.compile``.
"""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from mc_cases import parser
from torch import Tensor, nn

from dropout_ext._report import measured, training_step
from dropout_ext.bench import Result, save_results, table

P = 0.1
SMALL = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4}

Workload = tuple[nn.Module, dict[str, Tensor]]


def hugging_face(family: str, head: str, batch: int, tokens: int, **sizes: Any) -> Workload:
    import transformers

    config = getattr(transformers, f"{family}Config")(**sizes)
    ids = torch.randint(3, config.vocab_size, (batch, tokens))
    labels = ids[:, 0] % 2 if head == "ForSequenceClassification" else ids
    return getattr(transformers, family + head)(config), {"input_ids": ids, "labels": labels}


def vit(batch: int, patches: int) -> Workload:
    from transformers import ViTConfig, ViTForImageClassification

    side, rates = 16 * round(patches**0.5), {"hidden_dropout_prob": P, "attention_probs_dropout_prob": P}
    config = ViTConfig(image_size=side, hidden_size=192, num_attention_heads=3, intermediate_size=768, **rates)
    inputs = {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(2, (batch,))}
    return ViTForImageClassification(config), inputs


def encoder(batch: int, tokens: int, width: int = 256, layers: int = 2) -> Workload:
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, P, batch_first=True)
    return nn.TransformerEncoder(layer, layers), {"src": torch.randn(batch, tokens, width)}


def lstm(batch: int, steps: int) -> Workload:
    return nn.LSTM(64, 64, 2, dropout=P), {"input": torch.randn(steps, batch, 64)}


def selu_mlp(batch: int, width: int) -> Workload:
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.SELU(), nn.AlphaDropout(P))]
    return nn.Sequential(*layers), {"input": torch.randn(batch, width)}


bert = partial(hugging_face, "Bert", "ForSequenceClassification")
small_bert = partial(bert, **SMALL, intermediate_size=1024, vocab_size=500)
small_gpt2 = partial(hugging_face, "GPT2", "LMHeadModel", **SMALL, vocab_size=500, bos_token_id=0, eos_token_id=0)
_BART = {"layers": 2, "attention_heads": 4, "ffn_dim": 1024}
small_bart = partial(
    hugging_face,
    "Bart",
    "ForConditionalGeneration",
    **{f"{part}_{size}": value for part in ("encoder", "decoder") for size, value in _BART.items()},
    d_model=256,
    vocab_size=500,
    attention_dropout=P,
    activation_dropout=P,
)

# name -> (builder, batch, length, whether it runs under bfloat16 autocast). "Small" is two layers, 256 wide.
WORKLOADS: dict[str, tuple[Callable[..., Workload], int, int, bool]] = {
    "bert-base": (bert, 1, 512, False),
    "small-bert": (small_bert, 4, 512, False),
    "small-gpt2": (small_gpt2, 2, 1024, False),
    "small-gpt2-bfloat16": (small_gpt2, 2, 1024, True),
    "small-bart": (small_bart, 2, 512, False),
    "vit-tiny": (vit, 8, 196, False),
    "small-encoder": (encoder, 16, 128, False),
    "lstm": (lstm, 128, 64, False),
    "selu-mlp": (selu_mlp, 1024, 256, False),
    "large-encoder": (partial(encoder, width=1024, layers=4), 16, 512, True),
}
DEFAULTS = {
    ("cpu", False): [name for name in WORKLOADS if name != "large-encoder"],
    ("cpu", True): ["small-bert", "small-bart"],
    ("cuda", False): ["large-encoder", "bert-base"],
    ("cuda", True): ["large-encoder"],
}


def measure(name: str, options: argparse.Namespace) -> Result:
    build, batch, length, is_mixed = WORKLOADS[name]
    torch.manual_seed(0)
    model, inputs = build(1, 64) if options.quick else build(batch, length)
    model, inputs = model.to(options.device), {key: x.to(options.device) for key, x in inputs.items()}
    seconds = 0.001 if options.quick else 2 if options.device.type == "cpu" else 0.3
    with torch.autocast(options.device.type, torch.bfloat16) if is_mixed else nullcontext():
        step = partial(training_step, args=(), kwargs=inputs)
        report = measured(model, step, ((), inputs), seconds, options.compiled)
    timings = {"patched": report.timings["patched"], "torch": report.timings["stock"]}
    timings |= {way: report.timings[way] for way in ("converted", "no dropout")}
    stock, ours = report.steps["stock"], report.steps["patched"]
    figures = {"saved MB": ours.saved_bytes / 1e6, "torch saves, MB": stock.saved_bytes / 1e6}
    return Result({"model": name, "batch": "x".join(map(str, next(iter(inputs.values())).shape))}, timings, figures)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--compiled", action="store_true")
    arguments.add_argument("--models", nargs="+", choices=WORKLOADS)
    options, results = arguments.parse_args(), []
    for name in options.models or DEFAULTS[options.device.type, options.compiled]:
        results.append(measure(name, options))
        if options.out:
            file = f"models{'-compiled' * options.compiled}-{options.device.type}.json"
            save_results(options.out / file, results, options.device)
    print(table(results))


if __name__ == "__main__":
    main()
