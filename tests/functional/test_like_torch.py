"""The six standard functions and modules behave as PyTorch's do, errors included."""

import copy
import inspect
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dropout_ext as dx
import dropout_ext.functional as DF

from ..oracle import DTYPES, saved_bytes

# name -> (module, a rank that draws no warning)
STANDARD = {
    "dropout": ("Dropout", 2),
    "dropout1d": ("Dropout1d", 3),
    "dropout2d": ("Dropout2d", 4),
    "dropout3d": ("Dropout3d", 5),
    "alpha_dropout": ("AlphaDropout", 2),
    "feature_alpha_dropout": ("FeatureAlphaDropout", 4),
}
each = pytest.mark.parametrize("name", STANDARD)


def ones(name, **options):
    return torch.ones((12, 10, 3, 2, 2)[: STANDARD[name][1]], **options)


def outcome(call):
    """The result or the type of the exception, and the warnings on the way."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call()
        except Exception as error:
            result = type(error)
    return result, [str(warning.message) for warning in caught]


@each
def test_signatures(name):
    ours, theirs = (list(inspect.signature(getattr(home, name)).parameters.values()) for home in (DF, F))
    assert [(p.name, p.default) for p in ours[:4]] == [(p.name, p.default) for p in theirs]
    assert all(p.kind == p.KEYWORD_ONLY for p in ours[4:])
    assert getattr(DF, name)(input=ones(name), p=0.5, training=True).shape == ones(name).shape


@each
def test_nothing_to_do_returns_the_input_and_leaves_the_generator(name):
    x, function, state = ones(name), getattr(DF, name), torch.get_rng_state()
    empty = x[:0]
    assert function(x, 0.5, False) is x
    assert function(x, 0.0, True) is x
    assert function(empty, 0.5, True) is empty
    assert torch.equal(torch.get_rng_state(), state)


@each
def test_p_of_one(device, interpreted, name):
    x = ones(name, device=device, requires_grad=True)
    out = getattr(DF, name)(-x, 1.0, True)
    out.sum().backward()
    assert not out.any()
    assert out.signbit().all() or interpreted  # which reads a scalar -0.0 as 0.0
    assert not x.grad.any()


@each
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("rank", range(7))
def test_mask_dimensions_warnings_and_errors_on_each_rank(name, rank, training):
    x = torch.ones((24, 5, 4, 3, 3, 2)[:rank])

    def varies(out):
        return out if isinstance(out, type) else [not (out == out.narrow(d, 0, 1)).all() for d in range(rank)]

    (ours, our_warnings), (theirs, their_warnings) = (
        outcome(lambda home=home: getattr(home, name)(x, 0.5, training)) for home in (DF, F)
    )
    assert varies(ours) == varies(theirs)
    assert our_warnings == their_warnings


@each
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("p", [-0.1, 1.1, math.nan, math.inf, "0.5", None])
def test_bad_p(name, p, training):
    x = ones(name)
    ours, theirs = (outcome(lambda home=home: getattr(home, name)(x, p, training, True))[0] for home in (DF, F))
    assert ours is theirs
    assert issubclass(ours, Exception)
    assert (x == 1).all()


@each
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64])
def test_dtypes_without_a_kernel(name, dtype):
    x = ones(name, dtype=dtype)
    results = []
    for home in (DF, F):
        torch.manual_seed(0)
        results.append(outcome(lambda home=home: getattr(home, name)(x, 0.5, True))[0])
    ours, theirs = results
    assert ours is theirs if isinstance(theirs, type) else torch.equal(ours, theirs)  # 2.16 takes complex tensors
    with pytest.raises(RuntimeError, match=str(dtype)):
        getattr(DF, name)(x, 0.5, True, key=dx.make_key(0))


def test_alpha_values(device):
    out = DF.alpha_dropout(torch.ones(64, dtype=torch.float64, device=device), 0.5, True)
    assert out.unique().tolist() == pytest.approx([-0.7791939305180315, 1.6655988251839635], abs=1e-15)


@each
@pytest.mark.parametrize("dtype", DTYPES)
def test_in_place(device, name, dtype):
    function, key = getattr(DF, name), dx.make_key(3)
    leaf = ones(name, dtype=dtype, device=device, requires_grad=True)
    x, wanted = leaf.clone(), function(leaf, 0.5, True, key=key)
    version = x._version
    assert function(x, 0.5, True, True, key=key) is x
    assert torch.equal(x, wanted)
    assert x._version > version
    assert torch.equal(*(torch.autograd.grad(out.sum(), leaf)[0] for out in (x, wanted)))


@pytest.mark.parametrize("view", [lambda x: x[2:5], lambda x: x[:, ::2], lambda x: x.T])
def test_in_place_on_a_view(device, view):
    leaf = torch.ones(8, 16, device=device, requires_grad=True)
    base = leaf.clone()
    DF.dropout(view(base), 0.5, inplace=True)
    base.sum().backward()
    assert torch.equal(leaf.grad, base)
    assert (base == 0).any()


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(64)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(64, requires_grad=True), "leaf Variable"),
        (lambda: torch.ones(64, requires_grad=True)[:32], "leaf Variable"),
        (lambda: torch.ones(1, 8).expand(8, 8), "more than one element"),
        (lambda: torch.ones(2, 32, requires_grad=True).clone().unbind()[0], "multiple views"),
        (inference_tensor, "inference"),
    ],
)
def test_a_refused_in_place_call_leaves_the_data_alone(make, message):
    x = make()
    with pytest.raises(RuntimeError, match=message):
        DF.dropout(x, 0.5, inplace=True)
    assert (x.detach() == 1).all()


@pytest.mark.parametrize("grad_mode", [True, False])
def test_in_place_on_what_backward_needs(grad_mode):
    y = torch.ones(64, requires_grad=True).relu()
    with torch.set_grad_enabled(grad_mode):
        DF.dropout(y, 0.5, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each
def test_modules(name, launches):
    class_name = STANDARD[name][0]
    module, stock = getattr(dx, class_name)(0.5, inplace=True), getattr(nn, class_name)(0.5, inplace=True)
    assert isinstance(module, type(stock))
    assert repr(module) == repr(stock)
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        x, other = ones(name), ones(name)
        assert (twin(x) is x) == (stock(other) is other)  # the alpha modules ignore `inplace`
    assert len(launches) == 3
    x = ones(name)
    assert module.eval()(x) is x
    module.train().p = 0
    assert module(x) is x
    with pytest.raises(ValueError, match=r"1\.5"):
        type(module)(1.5)


@each
def test_backward_keeps_only_the_key(name):
    x = ones(name, requires_grad=True)
    assert saved_bytes(lambda: getattr(DF, name)(x, 0.5, True))[1] <= 64


def test_a_freed_storage_is_an_error():
    x = torch.ones(64)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        DF.dropout(x)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.mT, lambda x: x[1], lambda x: x[..., ::2]])
@pytest.mark.parametrize("function", [DF.dropout, DF.alpha_dropout, DF.feature_alpha_dropout])
def test_in_place_by_position_equals_in_place_by_keyword(function, view):
    """The first takes the quick entry, and the second the general one."""
    leaf, results = torch.randn(3, 6, 8, requires_grad=True), []
    for call in [lambda x: function(x, 0.5, True, True)] * 2 + [lambda x: function(x, 0.5, True, inplace=True)]:
        torch.manual_seed(1)
        whole = leaf * 2
        part = view(whole)
        assert call(part) is part
        results.append((whole, torch.autograd.grad(whole.square().sum(), leaf), torch.get_rng_state()))
    torch.testing.assert_close(results[:2], results[1:], rtol=0, atol=0)
