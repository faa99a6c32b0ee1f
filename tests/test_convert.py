from functools import partial

import pytest
import torch
from torch import nn

import dropout_ext as dx

NAMES = ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"]


class Own(nn.Dropout):
    pass


def test_convert_keeps_everything_but_the_class(launches):
    shared, seen = nn.Dropout(0.2, inplace=True), []
    shared.register_forward_hook(lambda *_: seen.append(1))
    model = nn.Sequential(nn.Linear(4, 4), shared, nn.Sequential(shared, nn.Dropout(0.3).eval()), Own())
    keys = list(model.state_dict())

    assert dx.convert(model) is model
    assert model[1] is model[2][0] is shared
    assert (type(shared), shared.p, shared.inplace, shared.training) == (dx.Dropout, 0.2, True, True)
    assert not model[2][1].training
    assert type(model[3]) is Own
    assert list(model.state_dict()) == keys
    model(torch.ones(2, 4))
    assert len(seen) == len(launches) == 2


@pytest.mark.parametrize("name", NAMES)
def test_there_and_back(name):
    module = getattr(nn, name)(0.3)
    assert type(dx.convert(dx.convert(module))) is getattr(dx, name)
    assert type(dx.revert(module)) is getattr(nn, name)


def test_revert_leaves_what_torch_cannot_do():
    model = nn.Sequential(dx.Dropout(shared_dims=(0,)), dx.Dropout(mode="downscale_in_infer"), dx.MCDropout())
    assert [type(module) for module in dx.revert(model)] == [dx.Dropout, dx.Dropout, dx.MCDropout]


def test_a_wrapped_forward_is_never_left_pointing_at_the_other_class():
    model = nn.Sequential(dx.Dropout(), nn.Dropout(), dx.Dropout())
    for module in model[1:]:
        module.forward = partial(module.forward)
    with pytest.raises(ValueError, match="the forward of 2, a Dropout, has been replaced"):
        dx.revert(model)
    assert [type(module) for module in dx.convert(model)] == [dx.Dropout, nn.Dropout, dx.Dropout]


def test_only_modules_convert():
    with pytest.raises(TypeError, match="got dict"):
        dx.convert({})
