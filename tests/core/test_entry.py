"""A call that finds a plan does just what the call that made the plan would have done."""

import subprocess
import sys
import weakref

import pytest
import torch
from torch.autograd import forward_ad

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._core.entry import forget_plans
from dropout_ext._ops.noise import NOISE
from dropout_ext.functional import _fused, _noise_call

from ..composition.operations import SHAPE, each, value_and_gradient

KEY = dx.make_key(5)


@pytest.fixture
def plans(monkeypatch):
    """Grows by one for each plan of the noise operator."""
    made, plan = [], NOISE.plan
    monkeypatch.setattr(NOISE, "plan", lambda *arguments: made.append(None) or plan(*arguments))
    return made


def test_one_plan_serves_every_spelling_and_rate(plans):
    x = torch.ones(64)
    DF.dropout(x, 0.5)
    assert DF.dropout(x, p=0.75, training=True, inplace=False).max() == 4
    assert DF.dropout(inplace=False, input=x + 1).max() == 4
    assert dx.Dropout(0.875)(x).max() == 8
    assert len(plans) == 1
    assert not DF.dropout(x, 1.0).any()
    assert DF.dropout(x, 0.0) is x


@pytest.mark.parametrize("options", [{"bias": torch.arange(6.0)}, {"key": KEY}], ids=["bias", "key"])
def test_a_result_that_is_put_back_in_order_has_a_plan_too(monkeypatch, options):
    x = torch.randn(6, 40).T.requires_grad_()
    DF.fused_dropout(x, 0.5, **options)
    for module in (_fused, _noise_call):
        monkeypatch.setattr(module, "choose_walk", None)
    out = DF.fused_dropout(x, 0.75, **options)
    assert out.stride() == x.stride()
    torch.testing.assert_close(out, (x + options.get("bias", 0)) * 4 * (out != 0))
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], 4.0 * (out != 0))


@each
def test_a_plan_never_serves_a_call_that_differs(operation):
    x = torch.randn(SHAPE)
    inputs = [x, x.double(), x.mT.contiguous().mT, x[:1].expand(SHAPE), torch.stack([x, x], -1)[..., 0], x[:, :, :, :4]]
    calls = [(y, p, dx.fold_in(KEY, n)) for n, y in enumerate(inputs) for p in (0.25, 0.5)]

    def outcome(y, p, key):
        return operation(y, p, key=key), *value_and_gradient(lambda y: operation(y, p, key=key), y)

    wanted = [forget_plans() or outcome(*call) for call in calls]
    for _ in range(2):
        torch.testing.assert_close([outcome(*call) for call in calls], wanted, rtol=0, atol=0, check_stride=True)


def test_arguments_that_were_one_tensor_may_be_two_next_time():
    x, y = torch.ones(64), torch.full((64,), 10.0)
    assert DF.fused_dropout(x, residual=x).unique().tolist() == [1, 3]
    assert DF.fused_dropout(x, residual=y).unique().tolist() == [10, 12]
    assert DF.fused_dropout(y, residual=y).unique().tolist() == [10, 30]


def test_the_state_of_the_thread_is_part_of_a_call():
    x, weight = torch.ones(4, 8, requires_grad=True), torch.ones(3, 8)
    for _ in range(2):
        assert DF.dropout(x).requires_grad
        with torch.no_grad():
            assert not DF.dropout(x).requires_grad
        with forward_ad.dual_level():
            torch.testing.assert_close(*forward_ad.unpack_dual(DF.dropout(forward_ad.make_dual(x, x))))
        assert DF.dropconnect_linear(x, weight).dtype == torch.float32
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cpu", dtype):
                assert DF.dropconnect_linear(x.bfloat16(), weight.bfloat16()).dtype == dtype


def test_warnings_and_errors_come_every_time():
    x = torch.ones(2, 3, 4)
    DF.dropout(x), DF.dropout(x, key=KEY)
    for _ in range(2):
        with pytest.warns(UserWarning, match="3D input"):
            DF.dropout2d(x)
        with pytest.raises(ValueError, match="between 0 and 1"):
            DF.dropout(x, 1.5)
        with pytest.raises(TypeError, match="multiple values"):
            DF.dropout(x, 0.5, p=0.5)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        DF.dropout(x)


@each
def test_a_plan_keeps_no_tensor(operation):
    x, key = torch.randn(SHAPE, requires_grad=True), KEY.clone()
    operation(x, key=key).sum().backward()
    references = weakref.ref(x.untyped_storage()), weakref.ref(key)
    del x, key
    assert [reference() for reference in references] == [None, None]


def test_old_plans_make_room(plans):
    for size in (*range(1, 5000), 1):
        DF.dropout(torch.empty(size))
    assert len(plans) == 5000


@pytest.mark.slow
def test_nothing_of_the_patch_stays_in_front_unless_it_is_needed():
    program = """
import torch, dropout_ext as dx
from torch.utils.checkpoint import checkpoint
x, ours = torch.ones(64, requires_grad=True), lambda: "overrides.py" in torch._C._dispatch_dump("aten::dropout")
def idle():
    for _ in range(300):
        torch.dropout(x, 0.5, True)
for _ in range(2):
    with dx.patch():
        torch.dropout(x, 0.5, True).sum().backward()
        assert ours()
    idle()
    assert not ours()
with dx.patch():
    y = checkpoint(lambda x: torch.dropout(x, 0.5, True) ** 2 / 2, x, use_reentrant=False)
idle()
assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
