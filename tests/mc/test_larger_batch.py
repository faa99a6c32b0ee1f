"""With ``batch_dim``, a model that would run once a sample runs on one larger batch."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import dropout_ext as dx

from .models import MODELS, Net, distribution_gap, gpt2, mlp, train_mode_samples
from .test_predictor import with_autograd
from .test_prepared import counted, runs_in


def through_numpy(y):
    return torch.from_numpy(y.detach().numpy())


@pytest.mark.parametrize("name", ["mlp", "converted", "cnn", "vit", "encoder", "if_training", "fused", "functional"])
def test_samples_are_distributed_as_in_train_mode(name):
    model, x = MODELS[name]()
    state = copy.deepcopy(model.state_dict())
    predictor = dx.MCPredictor(model, 600, seed=1, chunk_size=250, batch_dim=0, output=through_numpy)
    assert re.match(r"Up to 250 samples run as one larger batch, .*larger_batch.py:\d+", predictor.explain(x).batching)
    ours = predictor.sample(x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert len(ours.unique(dim=0)) > 590
    assert distribution_gap(ours, train_mode_samples(model, 600, lambda model: model(x))) < 5


def test_generation_whose_samples_end_at_different_steps():
    model, prompt = gpt2(), torch.tensor([[1, 2, 3], [4, 5, 6]])
    runs, options = counted(model), {"max_new_tokens": 8, "pad_token_id": 0, "do_sample": True}
    options["attention_mask"] = torch.ones_like(prompt)
    plain = dx.MCPredictor(model, 200, seed=0, method="generate", batch_dim=0)
    prepared, generator = plain.prepare(), torch.get_rng_state()
    texts = plain.sample(prompt, **options)
    assert texts.shape == (200, 2, 11)
    assert torch.equal(texts[..., :3], prompt.expand(200, 2, 3))
    assert len((texts != 0).sum(-1).unique()) > 2
    assert torch.equal(prepared.sample(prompt, **options), texts)
    assert torch.equal(torch.get_rng_state(), generator)
    options["attention_mask"] = torch.ones(2, 2, dtype=torch.int64)
    assert runs_in(runs, lambda: prepared.sample(prompt[:, :2], **options)) == 8
    assert torch.equal(prepared.sample(prompt[:, :2], **options), plain.sample(prompt[:, :2], **options))


def test_a_model_that_can_be_replayed_still_is():
    model, x = mlp()
    assert torch.equal(*(dx.MCPredictor(model, 9, seed=0, batch_dim=dim).sample(x) for dim in (0, None)))


def test_another_dimension_options_and_autograd():
    def forward(self, x, table):
        self.calls += 1
        return with_autograd(self.off(self.same(self.on(x)))) * table.sum() * self.calls

    model = Net(forward, on=nn.Dropout(), off=nn.Dropout(), same=nn.Identity(), calls=nn.Buffer(torch.zeros(())))
    options = {"sites": ["on", "same"], "rates": {"on": 0.75}, "insert": {"same": 0.5}, "batch_dim": 1}
    predictor = dx.MCPredictor(model, 50, task="regression", **options)
    x, table = torch.ones(3, 2, 5), torch.ones(7)
    samples = predictor.sample(x, table)
    assert samples.shape == (50, 3, 2, 5)
    torch.testing.assert_close(samples.unique(), 7 * torch.tensor([8.0, 0]).cos())
    assert model.calls == 0
    assert predictor.predict_loader([x, x[:, :1]], inputs=lambda x: (x, table), progress=False).mean.shape == (3, 3, 5)


@pytest.mark.parametrize("tail", [torch.sum, lambda y: (y, y.tolist()), lambda y: (y, y.sum().item())])
def test_an_output_that_mixes_the_rows_is_refused(tail):
    model = Net(lambda self, x: tail(through_numpy(self.drop(x))), drop=nn.Dropout())
    with pytest.raises(ValueError, match="ran 12 rows as one batch"):
        dx.MCPredictor(model, 4, batch_dim=0).sample(torch.ones(3, 2))


def test_other_threads_keep_their_own_dropout():
    model, x = mlp()
    predictor = dx.MCPredictor(model, 9, seed=0, batch_dim=0, output=through_numpy).prepare()
    expected, plain = predictor.sample(x), model.eval()(x)
    with ThreadPoolExecutor(4) as pool:
        calls = [(predictor.sample, expected), (model, plain)] * 40
        assert all(pool.map(lambda call: torch.equal(call[0](x), call[1]), calls))


def test_a_compiled_part_runs_eagerly():
    graphs, (body, x) = [], mlp()
    part = torch.compile(body, backend=lambda graph, _: graphs.append(graph) or graph)
    assert dx.MCPredictor(nn.Sequential(part), 9, batch_dim=0, output=through_numpy)(x).std.min() > 0
    assert not graphs
