"""The options for models without dropout, several outputs, generation, active learning and budgets."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dropout_ext as dx
from dropout_ext._watch.recurrent import in_one_buffer
from dropout_ext.mc._replay import optimiser

from .models import MODELS, Net, distribution_gap, gpt2, mlp, train_mode_samples


def values(model, **options):
    return dx.MCPredictor(model, 30, **options).sample(torch.ones(2, 20)).unique().tolist()


def test_rates_override_even_a_rate_of_zero():
    functional = Net(lambda self, x: F.dropout(x, 0.0, self.training))
    model = nn.Sequential(nn.Dropout(0.0), dx.Dropout(0.0), functional, dx.FusedDropout(0.0))
    with pytest.raises(RuntimeError, match=r"its rate is 0.*rates="):
        values(model)
    assert values(model, rates={"*": 0.5}) == [0, 16]
    assert values(model, rates={"*": 0.5, "[01]": 0.0, "3": 0.75}) == [0, 8]
    assert model[0].p == 0
    with pytest.raises(ValueError, match="rates: 'head' matches no site"):
        values(model, rates={"head": 0.1})


@pytest.mark.parametrize("name", ["attention", "attention_weights", "encoder", "lstm", "dropconnect", "weight_dropout"])
def test_rates_reach_dropout_inside_layers(name):
    def at_rate(model, p):
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = p
            elif isinstance(module, (nn.MultiheadAttention, nn.RNNBase)):
                module.dropout = p
        return model

    model, x = MODELS[name]()
    truth = train_mode_samples(at_rate(model, 0.3), 400, lambda model: model(x))
    ours = dx.MCPredictor(at_rate(model, 0.0), 400, seed=0, rates={"*": 0.3}).sample(x)
    assert distribution_gap(ours, truth) < 5


def test_insert_adds_dropout_and_leaves_the_model_alone():
    model = nn.Sequential(nn.ReLU(), Net(lambda self, x: (x + 1, "extra")), Net(lambda self, pair: pair[0]))
    with pytest.raises(RuntimeError, match=r"no dropout runs.*insert="):
        values(model)
    assert values(model, insert={"0": 0.5}) == [1, 3]
    assert values(model, insert={"1": 0.75}) == [0, 8]
    assert model(torch.ones(3)).tolist() == [2] * 3
    with pytest.raises(ValueError, match="insert: 'layer4' matches none"):
        dx.MCPredictor(model, insert={"layer4": 0.1})


def test_several_outputs_come_from_one_set_of_samples():
    body, x = mlp()
    model = Net(lambda self, x: {"logits": (y := self.body(x)), "size": y[:, 0]}, body=body)
    predictor = dx.MCPredictor(
        model, 9, seed=0, output={"label": "logits", "size": "size"}, task={"size": "regression"}
    )
    results, draws = predictor(x), predictor.sample(x)
    assert torch.equal(draws["label"][..., 0], draws["size"])
    torch.testing.assert_close(results["label"].mean, draws["label"].softmax(-1).mean(0))
    torch.testing.assert_close(results["size"].std, draws["size"].std(0))
    assert predictor.predict_loader([x, x], progress=False)["size"].mean.shape == (8,)


def test_generate():
    model, prompt = gpt2(), torch.tensor([[1, 2, 3]])
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "pad_token_id": 0, "attention_mask": torch.ones_like(prompt)}
    ours = dx.MCPredictor(model, 100, seed=0, method="generate").sample(prompt, **options)
    truth = train_mode_samples(model, 100, lambda model: model.generate(prompt, **options))
    assert len(ours.unique(dim=0)) > 3
    assert distribution_gap(F.one_hot(ours, 20), F.one_hot(truth, 20)) < 5


@pytest.mark.parametrize("name", ["mlp", "cnn", "unet", "vit", "fused", "encoder"])
def test_consistent_masks_do_not_depend_on_the_batch(name):
    model, x = MODELS[name]()
    predictor = dx.MCPredictor(model, 5, seed=0, task="regression", consistent=True)
    pool = torch.cat([x, x + 1, x])
    whole = predictor.sample(pool)
    torch.testing.assert_close(whole[:, : len(x)], whole[:, -len(x) :])
    result = predictor.predict_loader([pool[:1], pool[1:3], pool[3:]], keep_samples=True, progress=False)
    torch.testing.assert_close(result.samples, whole)
    assert result.samples_used == 5
    assert whole.std(0).max() > 0


@pytest.mark.parametrize("batch_first", [False, True])
def test_consistent_masks_do_not_depend_on_the_padding(batch_first):
    def forward(self, tokens):
        x = self.embedding(tokens if batch_first else tokens.T)
        return self.encoder(x, src_key_padding_mask=tokens == 0).select(int(batch_first), 0)

    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    model, tokens = Net(forward, embedding=nn.Embedding(50, 16), encoder=encoder), torch.randint(1, 50, (4, 6))
    predictor = dx.MCPredictor(model, 8, seed=0, consistent=True)
    expected = predictor.sample(tokens)
    for rows, padding in [(4, 3), (2, 11), (1, 1)]:
        padded = nn.functional.pad(tokens[:rows], (0, padding))
        torch.testing.assert_close(predictor.sample(padded), expected[:, :rows], rtol=1e-4, atol=1e-4)


def test_consistent_refuses_what_it_cannot_keep():
    flat = Net(lambda self, x: self.drop(x.flatten()).view_as(x), drop=nn.Dropout())
    for model, cause in (
        (flat, "cannot tell the examples apart at drop"),
        (dx.DropConnectLinear(20, 3), "per_example"),
    ):
        with pytest.raises(ValueError, match=cause):
            values(model, consistent=True)


def test_quantiles_and_chunks():
    model, x = mlp()
    predictor = dx.MCPredictor(model, 25, seed=0, chunk_size=10, quantiles=(0, 0.05, 0.5, 1))
    chunks = list(predictor.chunks(x))
    assert [len(chunk) for chunk in chunks] == [10, 10, 5]
    assert torch.equal(torch.cat(chunks), predictor.sample(x))
    expected = torch.cat(chunks).softmax(-1).quantile(torch.tensor([0, 0.05, 0.5, 1]), 0)
    torch.testing.assert_close(predictor(x).quantiles, expected)


def test_a_tolerance_stops_neither_early_nor_late():
    def run(p, tolerance):
        return dx.MCPredictor(nn.Dropout(p), 5000, 0, "regression", tolerance=tolerance)(torch.ones(3))

    result = run(0.5, 0.05)
    assert 390 <= result.samples_used <= 510
    assert result.standard_error.max() < 0.05
    assert run(0.5, 1).samples_used == 32
    assert run(0.01, 1).samples_used == run(0.99, 10).samples_used == 688  # 0.99**688 is just below 0.001
    assert run(0.5, 1e-4).samples_used == 5000


@pytest.mark.parametrize("drop", [nn.Dropout(0.02), Net(lambda self, x: x * (torch.rand_like(x) > 0.02) / 0.98)])
def test_a_tolerance_waits_for_a_rare_drop(drop):
    model = nn.Sequential(drop, dx.GaussianNoise(1e-3))
    for seed in range(20):
        result = dx.MCPredictor(model, 1000, seed, "regression", tolerance=0.01)(torch.full((1, 1), 100.0))
        assert result.samples_used == 1000
        assert result.std.item() == pytest.approx(14.3, rel=0.6)


def test_a_loader_keeps_each_batchs_own_standard_error():
    predictor = dx.MCPredictor(nn.Dropout(), 5000, 0, "regression", tolerance=0.05)
    result = predictor.predict_loader([torch.ones(1, 2) / 100, torch.ones(1, 2)], progress=False)
    assert result.standard_error[0].tolist() == pytest.approx([0.01 / 32**0.5] * 2, rel=0.1)


@pytest.mark.parametrize("packs", [False, True])
def test_prepared_weights_follow_every_change(monkeypatch, packs):
    monkeypatch.setattr(optimiser, "prefers_onednn", lambda: packs)
    model = nn.Sequential(nn.Dropout(), nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 256))
    predictor, x = dx.MCPredictor(model.eval(), 4, seed=0), torch.randn(33, 256)
    x[0, :9] = math.nan
    masked = dx.MCPredictor(nn.Sequential(nn.Dropout()), 4, seed=0).sample(x)
    for changed in (model[1].weight, model[2].running_var, model[4].bias):
        changed.data.mul_(1.5)
        with torch.no_grad(), torch.profiler.profile(acc_events=True) as profile:
            expected = torch.stack([model[1:](sample) for sample in masked])
            torch.testing.assert_close(predictor.sample(x), expected, equal_nan=True)
    assert any("_linear_pointwise" in event.name for event in profile.events()) == packs


@pytest.mark.parametrize(
    "layer", [nn.LSTM(3, 4), nn.LSTM(3, 4, proj_size=2, bidirectional=True), nn.GRU(3, 4, bias=False), nn.RNN(3, 4)]
)
def test_an_rnns_weights_are_copied_for_cudnn(layer):
    weights = [x.detach() for x in copy.deepcopy(layer).parameters()]
    copies = in_one_buffer(layer.mode.lower(), weights, layer.bias, 1 + layer.bidirectional)
    torch.testing.assert_close(copies, weights, rtol=0, atol=0)
    assert {x.data_ptr() for x in copies}.isdisjoint(x.data_ptr() for x in weights)


def information(probabilities, picks):
    joint = probabilities.new_ones(len(probabilities), 1)
    for pick in picks:
        joint = (joint[:, :, None] * probabilities[:, pick, None]).flatten(1)
    return torch.special.entr(joint.mean(0)).sum() - torch.special.entr(joint).sum(1).mean()


@pytest.mark.parametrize("seed", range(4))
def test_batch_bald_is_the_greedy_choice_by_brute_force(seed, monkeypatch):
    monkeypatch.setattr("dropout_ext.mc._batch_bald._BLOCK", 200)
    probabilities = (2 * torch.randn(12, 40, 3, generator=torch.Generator().manual_seed(seed))).double().softmax(-1)
    picks = []
    for _ in range(6):
        picks.append(max(set(range(40)) - set(picks), key=lambda n: information(probabilities, [*picks, n])))
    assert dx.batch_bald(probabilities, 6).tolist() == picks
    estimated = dx.batch_bald(probabilities, 6, labellings=100).tolist()
    assert information(probabilities, estimated) > 0.98 * information(probabilities, picks)


def test_batch_bald_passes_over_copies():
    # Three questions, whose answers are the three bits of the sample's number, each asked twice.
    bits = torch.tensor(list(itertools.product([0, 1], repeat=3))).repeat_interleave(2, 1)
    assert sorted((dx.batch_bald(F.one_hot(bits).float(), 3) // 2).tolist()) == [0, 1, 2]


@pytest.mark.parametrize(
    ("probabilities", "k", "cause"),
    [(torch.randn(4, 5, 3), 2, "logits"), (torch.ones(5, 3) / 3, 2, "shape"), (torch.ones(4, 5, 2) / 2, 6, "only 5")],
)
def test_batch_bald_names_bad_input(probabilities, k, cause):
    with pytest.raises(ValueError, match=cause):
        dx.batch_bald(probabilities, k)
