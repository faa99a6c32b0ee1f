"""`MCPredictor.iterate`."""

import io
import weakref
from collections import namedtuple
from itertools import islice, repeat

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import dropout_ext as dx

from .models import Net, mlp

Example = namedtuple("Example", "features label")


@pytest.mark.parametrize("consistent", [False, True])
def test_a_restart_gets_the_results_of_an_unbroken_run(consistent):
    model, _ = mlp()
    loader = DataLoader([Example(x, 0) for x in torch.randn(11, 6)], batch_size=3)
    plain = dx.MCPredictor(model, 8, seed=0, consistent=consistent)
    whole = plain.predict_loader(loader, progress=False)
    for predictor in (plain, plain.prepare()):
        results = [*islice(predictor.iterate(loader), 2), *predictor.iterate(loader, start=2)]
        torch.testing.assert_close(torch.cat([result.entropy for result in results]), whole.entropy)
        assert not list(predictor.iterate(loader, start=9))


def test_it_holds_no_earlier_result():
    model, x = mlp()
    results = dx.MCPredictor(model, 4).prepare().iterate(repeat(x))
    assert [weakref.ref(next(results))() for _ in range(3)] == [None] * 3


def test_a_packed_sequence_is_one_input():
    model = Net(lambda self, x: self.drop(x.data), drop=nn.Dropout())
    (result,) = dx.MCPredictor(model, 4).iterate([pack_sequence([torch.randn(3, 2), torch.randn(1, 2)])])
    assert result.mean.shape == (4, 2)


def test_a_saved_result_loads_with_the_defaults():
    model, x = mlp()
    (result,) = dx.MCPredictor(model, 4, output={"a": None}, quantiles=[0.5]).iterate([x], keep_samples=True)
    torch.save(result, file := io.BytesIO())
    file.seek(0)
    torch.testing.assert_close(vars(torch.load(file)["a"]), vars(result["a"]), rtol=0, atol=0)


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="start"):
        dx.MCPredictor(nn.Dropout()).iterate([], start=-1)
    with pytest.raises(ValueError, match="batch_dim"):
        dx.MCPredictor(nn.Dropout(), batch_dim=-1)
