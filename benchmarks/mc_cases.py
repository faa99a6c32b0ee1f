"""The models and options of the Monte Carlo benchmarks. Weights are random, which costs the same as trained ones."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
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


def mlp(widths: tuple[int, ...], batch: int) -> Case:
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU(), nn.Dropout(P))][:-2]
    return Case(nn.Sequential(*layers), partial(torch.randn, batch, widths[0]))


def resnet18(batch: int, side: int) -> Case:
    from torchvision.models import resnet18

    trunk = resnet18()
    trunk.fc = nn.Identity()
    return Case(nn.Sequential(trunk, nn.Dropout(P), nn.Linear(512, 10)), partial(torch.randn, batch, 3, side, side))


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


def distilbert(batch: int, tokens: int, **sizes: int) -> Case:
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    model = Logits(DistilBertForSequenceClassification(DistilBertConfig(**sizes)))
    return Case(model, partial(torch.randint, 1, 99, (batch, tokens)))


def bert(batch: int, tokens: int, **sizes: int) -> Case:
    from transformers import BertConfig, BertForSequenceClassification

    return Case(
        Logits(BertForSequenceClassification(BertConfig(**sizes))), partial(torch.randint, 1, 99, (batch, tokens))
    )
