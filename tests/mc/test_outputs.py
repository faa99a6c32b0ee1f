"""Outputs are read for what they are, or refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dropout_ext as dx

from .models import Net, mlp


def ending_in(tail):
    model, x = mlp()
    return Net(lambda self, x: tail(self.body(x)), body=model), x


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: y.softmax(-1).bfloat16(),
        lambda y: (y.softmax(-1) + (2 * y).softmax(-1)) / 2,
        lambda y: y.exp() / y.exp().sum(-1, keepdim=True),
        lambda y: F.interpolate(y.softmax(-1).T[None, :, None], (1, 9), mode="bilinear")[0, :, 0].T,
    ],
)
def test_probabilities_get_no_second_softmax(tail):
    model, x = ending_in(tail)
    with pytest.raises(ValueError, match="looks like probabilities"):
        dx.MCPredictor(model)(x)
    predictor = dx.MCPredictor(model, 9, seed=0, probabilities=True)
    torch.testing.assert_close(predictor(x).mean, predictor.sample(x).float().mean(0), rtol=0, atol=5e-3)


def test_a_sigmoid_is_neither_renormalised_nor_squashed_again():
    model, x = ending_in(torch.sigmoid)
    for options in ({}, {"task": "multilabel"}):
        with pytest.raises(ValueError, match="looks like probabilities"):
            dx.MCPredictor(model, **options)(x)
    with pytest.raises(ValueError, match=r"away from 1.*multilabel"):
        dx.MCPredictor(model, probabilities=True)(x)
    predictor = dx.MCPredictor(model, 9, seed=0, task="multilabel", probabilities=True)
    torch.testing.assert_close(predictor(x).mean, predictor.sample(x).mean(0))


def test_small_logits_pass():
    model, x = ending_in(lambda y: (y - y.mean()) / 100)
    assert dx.MCPredictor(model)(x).mean.sum(1).tolist() == pytest.approx([1] * 4)


def test_one_logit_an_example_gets_no_softmax_across_them():
    model, x = ending_in(lambda y: y[:, 0])
    with pytest.raises(ValueError, match="one number for each example"):
        dx.MCPredictor(model)(x)


class Pair:
    def __init__(self, *parts):
        self.parts = parts


torch.utils._pytree.register_pytree_node(Pair, lambda pair: (pair.parts, None), lambda parts, _: Pair(*parts))


def test_a_container_that_is_registered_without_keys():
    model, x = ending_in(lambda y: Pair(y, y.argmax(-1)))
    predictor = dx.MCPredictor(model, 5, seed=0)
    torch.testing.assert_close(predictor(x).mean, predictor.sample(x).parts[0].softmax(-1).mean(0))
    assert predictor.explain(x).chunk_size is not None
    with pytest.raises(ValueError, match=r"a Pair with a tensor of shape \(4, 3\)"):
        dx.MCPredictor(ending_in(lambda y: Pair(y, y))[0])(x)


def test_python_values_and_varying_sizes_become_lists():
    def tail(y):
        return {"kept": y[y > 0], "count": int((y > 0).sum()), "name": "same", "all": y}

    model = Net(lambda self, x: tail(self.drop(x)), drop=nn.Dropout())
    draws = dx.MCPredictor(model, 9, seed=0).sample(torch.ones(30))
    assert draws["count"] == [len(kept) for kept in draws["kept"]] == (draws["all"] > 0).sum(1).tolist()
    assert draws["name"] == "same"


def test_a_loader_with_outputs_that_have_time_first():
    model = Net(lambda self, x: self.drop(x).transpose(0, 1), drop=nn.Dropout(0.01))
    batches = [torch.randn(size, 5, 3) for size in (5, 5, 1)]
    result = dx.MCPredictor(model, 200, class_dim=-1).predict_loader(batches, progress=False)
    assert result.entropy.shape == (5, 11)
    torch.testing.assert_close(result.mean, torch.cat(batches).transpose(0, 1).softmax(-1), rtol=0, atol=0.03)


def test_a_loader_with_batches_of_different_lengths():
    batches = [torch.randn(2, length, 3) for length in (4, 6)]
    predictor = dx.MCPredictor(nn.Dropout(), 5, class_dim=-1, quantiles=[0.5])
    result = predictor.predict_loader(batches, keep_samples=True, progress=False)
    assert [x.shape for x in result.mean] == [(4, 3)] * 2 + [(6, 3)] * 2
    assert [len(x) for x in result.mutual_information] == [4, 4, 6, 6]
    torch.testing.assert_close([x.mean(0) for x in result.samples], result.mean)
    torch.testing.assert_close([x.median(0, keepdim=True).values for x in result.samples], result.quantiles)
