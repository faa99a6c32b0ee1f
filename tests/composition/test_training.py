"""A converted and a stock model learn real data equally well."""

import pytest
import torch
from torch import nn

import dropout_ext as dx

SEEDS = 6


def accuracy(seed, prepare, images, labels):
    torch.manual_seed(seed)
    layers = nn.Linear(64, 96), nn.ReLU(), nn.Dropout(0.5), nn.Linear(96, 10)
    model = prepare(nn.Sequential(nn.Dropout(0.2), *layers))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for rows in torch.randint(1200, (250, 128)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return (model.eval()(images[1200:]).argmax(1) == labels[1200:]).double().mean()


def test_accuracy_on_digits_is_within_the_spread_over_seeds(launches):
    images, labels = map(torch.tensor, pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True))
    stock, ours = (
        torch.stack([accuracy(seed, prepare, images.float() / 16, labels) for seed in range(SEEDS)])
        for prepare in (lambda model: model, dx.convert)
    )
    print(f"stock {stock.mean():.4f} +- {stock.std():.4f}, converted {ours.mean():.4f} +- {ours.std():.4f}")
    assert len(launches) == SEEDS * 250 * 3
    assert ours.mean() > 0.9
    assert abs(ours.mean() - stock.mean()) < stock.max() - stock.min()
