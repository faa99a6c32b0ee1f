"""The models and options of the Monte Carlo benchmarks. Weights are random, which costs the same as trained ones."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

P = 0.2


def parser(description: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", type=torch.device, default="cpu")
    options.add_argument("--out", type=Path, help="folder for the results, as JSON")
    options.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    return options


@dataclass
class Case:
    model: nn.Module
    inputs: Callable[[], Tensor]
    task: str = "classification"
    samples: int = 100
    batch_dim: int | None = None


def mlp(widths: tuple[int, ...], batch: int, samples: int = 100) -> Case:
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU(), nn.Dropout(P))][:-2]
    return Case(nn.Sequential(*layers), partial(torch.randn, batch, widths[0]), samples=samples)


def resnet18(batch: int, side: int) -> Case:
    from torchvision.models import resnet18

    trunk = resnet18()
    trunk.fc = nn.Identity()
    return Case(nn.Sequential(trunk, nn.Dropout(P), nn.Linear(512, 10)), partial(torch.randn, batch, 3, side, side))


def efficientnet(batch: int, side: int) -> Case:
    from torchvision.models import efficientnet_b0

    model = efficientnet_b0(num_classes=10)
    model.classifier[0].inplace = False  # which vmap could not run
    return Case(model, partial(torch.randn, batch, 3, side, side))


class Forecaster(nn.Module):
    """A recurrent cell that is fed its own output."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.cell, self.drop, self.head, self.steps = nn.GRUCell(4, 64), nn.Dropout(P), nn.Linear(64, 4), steps

    def forward(self, x: Tensor) -> Tensor:
        state, outputs = None, []
        for _ in range(self.steps):
            state = self.cell(x, state)
            outputs.append(x := self.head(self.drop(state)))
        return torch.stack(outputs, 1)


def forecaster(steps: int) -> Case:
    return Case(Forecaster(steps), partial(torch.randn, 1, 4), "regression")


def cnn(batch: int, side: int) -> Case:
    first = [nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Dropout(P), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    head = [nn.Dropout(P), nn.Linear(64 * (side // 4) ** 2, 128), nn.ReLU(), nn.Dropout(P), nn.Linear(128, 10)]
    return Case(nn.Sequential(*first, *second, *head), partial(torch.randn, batch, 1, side, side))


def _block(inputs: int, outputs: int) -> nn.Sequential:
    convolutions = nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, padding=1)
    return nn.Sequential(*(part for conv in convolutions for part in (conv, nn.BatchNorm2d(outputs), nn.ReLU(True))))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_block(*sizes) for sizes in pairwise((3, 16, 32, 64)))

    def forward(self, x: Tensor) -> list[Tensor]:
        levels = [self.blocks[0](x)]
        for block in self.blocks[1:]:
            levels.append(block(F.max_pool2d(levels[-1], 2)))
        return levels


class UNet(nn.Module):
    """With dropout at the bottom and after each block of the decoder."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.drop, self.last = Encoder(), nn.Dropout(P), nn.Conv2d(16, 4, 1)
        self.ups = nn.ModuleList(nn.ConvTranspose2d(width, width // 2, 2, 2) for width in (64, 32))
        self.blocks = nn.ModuleList(_block(width, width // 2) for width in (64, 32))

    def forward(self, x: Tensor) -> Tensor:
        *skips, x = self.encoder(x)
        for up, block, skip in zip(self.ups, self.blocks, reversed(skips), strict=True):
            x = block(torch.cat([up(self.drop(x)), skip], 1))
        return self.last(self.drop(x))


def unet(batch: int, side: int) -> Case:
    return Case(UNet(), partial(torch.randn, batch, 3, side, side), "segmentation")


class Logits(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: Tensor) -> Tensor:
        return self.inner(tokens).logits


def bert(batch: int, tokens: int, **sizes: int) -> Case:
    from transformers import BertConfig, BertForSequenceClassification

    return Case(
        Logits(BertForSequenceClassification(BertConfig(**sizes))), partial(torch.randint, 1, 99, (batch, tokens))
    )


def minilm(kind: str, tokens: int, **sizes: int) -> Case:
    own = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    case = replace(bert(1, tokens, **own | sizes), samples=30)
    if kind == "int8":  # its scales follow the whole batch, so only `batch_dim` lets the samples share one
        model = torch.ao.quantization.quantize_dynamic(case.model.eval(), {nn.Linear})
        return replace(case, model=model, batch_dim=0)
    return replace(case, model=case.model.to(getattr(torch, kind)))


class Writer(nn.Module):
    """Generates a few tokens, and gives them as numbers that have a mean."""

    def __init__(self, inner: nn.Module, tokens: int) -> None:
        super().__init__()
        self.inner, self.tokens = inner, tokens

    def forward(self, prompt: Tensor) -> Tensor:
        texts = self.inner.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=self.tokens)
        return F.pad(texts, (0, prompt.shape[1] + self.tokens - texts.shape[1])).float()


def generation(family: str, width: int, layers: int, tokens: int) -> Case:
    from transformers import GPT2Config, GPT2LMHeadModel, T5Config, T5ForConditionalGeneration

    common = {"vocab_size": 16 * width, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 0}
    if family == "gpt2":
        inner = GPT2LMHeadModel(GPT2Config(n_embd=width, n_layer=layers, n_head=4, **common))
    else:
        sizes = {"d_model": width, "d_ff": 4 * width, "num_layers": layers, "d_kv": width // 8}
        inner = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes, **common))
    return Case(Writer(inner, tokens), partial(torch.randint, 2, 99, (1, 8)), "regression", 20, batch_dim=0)
