"""Small models, each with its inputs, that between them have every kind of site."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import dropout_ext as dx
import dropout_ext.functional as DF


class Net(nn.Module):
    """A model from a function of (self, *inputs) and the parts that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(dropout=nn.Dropout):
    layers = nn.Linear(6, 32), nn.ReLU(), dropout(0.3), nn.Linear(32, 16), nn.ReLU(), dropout(0.3), nn.Linear(16, 3)
    return nn.Sequential(*layers), torch.randn(4, 6)


def cnn():
    first = nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout2d(0.3)
    second = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*first, *second, nn.Dropout(0.3, inplace=True), nn.Linear(32, 3))
    return model, torch.randn(3, 2, 8, 8)


def channels_last():
    model, x = cnn()
    model[3] = nn.Dropout(0.3)
    return model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)


def resnet18():
    model = pytest.importorskip("torchvision").models.resnet18(num_classes=3)
    model.fc = nn.Sequential(nn.Dropout(0.3), model.fc)
    return model, torch.randn(1, 3, 8, 8)


def unet():
    def forward(self, x):
        skip = self.first(x)
        low = self.drop(self.down(F.max_pool2d(skip, 2)))
        return self.last(torch.cat([self.up(low) + F.interpolate(low, scale_factor=2, mode="bilinear"), skip], 1))

    def block(channels):
        return nn.Sequential(nn.Conv2d(channels, 4, 3, padding=1), nn.InstanceNorm2d(4), nn.ReLU())

    parts = {"first": block(1), "down": block(4), "up": nn.ConvTranspose2d(4, 4, 2, 2), "last": nn.Conv2d(8, 3, 1)}
    return Net(forward, drop=nn.Dropout2d(0.3), **parts), torch.randn(2, 1, 4, 4)


def vit(**rates):
    vision = pytest.importorskip("timm.models.vision_transformer")
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 3}
    return vision.VisionTransformer(**sizes, **(rates or {"attn_drop_rate": 0.3})), torch.randn(2, 3, 8, 8)


def gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=1.0)
    return transformers.GPT2LMHeadModel(config)


def recurrent(kind=nn.LSTM, **options):
    def forward(self, x):
        out, state = self.rnn(x)
        return torch.cat([out.flatten(), state[0].flatten()])

    return Net(forward, rnn=kind(4, 6, 3, dropout=0.4, **options)), torch.randn(3, 2, 4)


def cells():
    def forward(self, x):
        state, pair = None, None
        for _ in range(3):
            state = self.gru(x, state)
            pair = self.lstm(self.drop(state), pair)
            x = self.rnn(pair[0])
        return x

    parts = {"gru": nn.GRUCell(3, 5), "lstm": nn.LSTMCell(5, 4), "rnn": nn.RNNCell(4, 3, bias=False)}
    return Net(forward, drop=nn.Dropout(0.3), **parts), torch.randn(2, 3)


def packed():
    def forward(self, x):
        sequences = pack_padded_sequence(self.drop(x), [2, 3], enforce_sorted=False)
        return pad_packed_sequence(self.rnn(sequences)[0])[0]

    return Net(forward, drop=nn.Dropout(0.1), rnn=nn.GRU(4, 3, 2, dropout=0.4)), torch.randn(3, 2, 4)


def attention(need_weights):
    def forward(self, x):
        padding = torch.tensor([[False, False, True], [False] * 3], device=x.device)
        return self.attention(x, x, x, key_padding_mask=padding, need_weights=need_weights)[0]

    return Net(forward, attention=nn.MultiheadAttention(8, 2, 0.3, batch_first=True)), torch.randn(2, 3, 8)


def causal_attention():
    def forward(self, x):
        p = 0.3 if self.training else 0.0
        return F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], None, p, True, scale=0.2, enable_gqa=True)

    return Net(forward), torch.randn(1, 4, 3, 2)


def attention_after_dropout():
    def forward(self, x):
        h = self.drop(x)
        for mask in (None, x[0, 0, :, :1] @ x[0, 0, :, :1].T, x[:, :1, None, :, 0] > -1, h @ h.mT):
            h = F.scaled_dot_product_attention(h, h, h, mask) + F.adaptive_avg_pool2d(h, 1)
        return F.scaled_dot_product_attention(x, h, h)

    return Net(forward, drop=nn.Dropout(0.3)), torch.randn(2, 2, 3, 4)


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.2, batch_first=True)
    return nn.TransformerEncoder(layer, 2), torch.randn(2, 3, 8)


def functional():
    def forward(self, x):
        x = F.dropout(F.dropout(x, 0.9, training=False), 0.2, self.training)
        return self.linear(F.alpha_dropout(x, 0.2, self.training))

    return Net(forward, linear=nn.Linear(6, 3)), torch.randn(4, 6)


def if_training():
    def forward(self, x):
        if self.training:
            x = self.drop(F.dropout(x, 0.2))
        return self.linear(self.norm(x))

    return Net(forward, drop=nn.Dropout(0.3), norm=nn.BatchNorm1d(6), linear=nn.Linear(6, 3)), torch.randn(4, 6)


def in_place_residuals():
    def forward(self, x):
        h = self.first(x)
        front, out = h[:, :3], torch.zeros(4, 6, device=x.device)
        h += self.drop(self.second(h))
        h += self.drop(self.second(h)).relu_()
        out[:, 1:4] = front
        return out + h

    return Net(forward, first=nn.Linear(6, 6), second=nn.Linear(6, 6), drop=nn.Dropout(0.3)), torch.randn(4, 6)


def branch():
    def forward(self, x):
        h = self.drop(x)
        return self.left(h) if h.sum() > x.sum() else self.right(h)

    right = Net(lambda self, x: F.dropout(x, 0.5, self.training)[:, :3])
    return Net(forward, drop=nn.Dropout(0.3), left=nn.Linear(6, 3), right=right), torch.randn(4, 6)


def our_noise():
    layers = dx.GaussianNoise(0.3), dx.GaussianDropout(0.2), nn.Linear(6, 6), dx.UniformDropout(), dx.AlphaDropout(0.1)
    shared = dx.Dropout(0.2, inplace=True, shared_dims=(0,))
    return nn.Sequential(*layers, shared, dx.Dropout1d(0.2), dx.MCDropout(0.1)), torch.randn(2, 3, 6)


def fused():
    def forward(self, x):
        h = DF.fused_dropout(x, 0.3, self.training, bias=self.bias, activation="gelu", residual=x)
        return self.fused(x, None, h)

    return Net(forward, bias=nn.Parameter(torch.randn(6)), fused=dx.FusedDropout(0.2, "relu")), torch.randn(4, 6)


def dropconnect():
    shared = dx.DropConnectLinear(8, 8, p=0.3, per_example=False)
    return nn.Sequential(dx.DropConnectLinear(6, 8, p=0.3), nn.ReLU(), shared, dx.FastDropoutLinear(8, 3)), torch.randn(
        4, 6
    )


def weight_dropout():
    def forward(self, x):
        return self.linear(self.rnn(self.conv(x))[0])

    layers = {"conv": (nn.Conv1d(2, 2, 1), "weight"), "linear": (nn.Linear(3, 3), ["weight", "bias"])}
    layers["rnn"] = nn.LSTM(4, 3, 2, dropout=0.2), "weight_hh_l0"
    return Net(forward, **{name: dx.weight_dropout(*parts, 0.3) for name, parts in layers.items()}), torch.randn(
        3, 2, 4
    )


class LockedDropout(nn.Module):
    def forward(self, x):
        return x * x.new_empty(x.shape[1:]).bernoulli_(0.6) / 0.6 if self.training else x


def hand_written():
    model, x = mlp(lambda p: LockedDropout())
    return model.append(Net(lambda self, x: x + 0.1 * torch.randn_like(x))), x


MODELS = {
    "mlp": mlp,
    "converted": lambda: mlp(dx.Dropout),
    "cnn": cnn,
    "channels_last": channels_last,
    "resnet18": resnet18,
    "unet": unet,
    "vit": vit,
    "lstm": recurrent,
    "bidirectional_gru": lambda: recurrent(nn.GRU, bidirectional=True, batch_first=True),
    "rnn": lambda: recurrent(nn.RNN),
    "cells": cells,
    "packed": packed,
    "attention": lambda: attention(False),
    "attention_weights": lambda: attention(True),
    "causal_attention": causal_attention,
    "attention_after_dropout": attention_after_dropout,
    "encoder": encoder,
    "functional": functional,
    "if_training": if_training,
    "in_place_residuals": in_place_residuals,
    "branch": branch,
    "our_noise": our_noise,
    "fused": fused,
    "dropconnect": dropconnect,
    "weight_dropout": weight_dropout,
    "hand_written": hand_written,
}


@torch.no_grad()
def train_mode_samples(model, count, call):
    """The truth: train mode, but for the statistics of batch norm."""
    model.train()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    samples = torch.stack([call(model) for _ in range(count)])
    model.eval()
    return samples


def distribution_gap(ours, truth):
    """The largest difference, in standard errors, in an element's mean or mean absolute deviation, or their sum."""
    ours, truth = ours.flatten(1).double(), truth.flatten(1).double()
    centre = torch.cat([ours, truth]).mean(0)

    def features(x):
        spread = (x - centre).abs()
        return torch.cat([x, spread, spread.sum(1, keepdim=True)], 1)

    first, second = features(ours), features(truth)
    error = (first.var(0) / len(first) + second.var(0) / len(second)).sqrt() + 1e-6
    return ((first.mean(0) - second.mean(0)).abs() / error).max().item()
