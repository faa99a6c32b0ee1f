import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dropout_ext.uncertainty import ConfidenceHead, ConfidenceLoss, preprocess_input


def batch(confidence, size=8):
    """Examples that give their label probability 1/4, all with one confidence."""
    return torch.zeros(size, 4), torch.full((size,), confidence).logit(), torch.zeros(size, dtype=torch.long)


def test_head_gives_logits_and_one_confidence_an_example():
    logits, confidence_logit = ConfidenceHead(6, 3)(torch.randn(1, 6))
    assert (logits.shape, confidence_logit.shape) == ((1, 3), (1,))


@pytest.mark.parametrize(("hint_probability", "likelihood"), [(0.0, 0.25), (1.0, 0.8 * 0.25 + 0.2)])
def test_worked_values(hint_probability, likelihood):
    loss = ConfidenceLoss(hint_probability=hint_probability)(*batch(0.8))
    assert float(loss) == pytest.approx(-math.log(likelihood) - 0.1 * math.log(0.8))


def test_each_example_draws_its_own_hint():
    size, h = 40_000, 0.3
    logits, z, target = batch(0.8, size)
    ConfidenceLoss(hint_probability=h)(logits, z.requires_grad_(), target).backward()
    hinted = z.grad > 0
    assert abs(hinted.double().mean() - h) < 5 * math.sqrt(h * (1 - h) / size)


@pytest.mark.parametrize(("h", "penalty"), [(0.5, 0.1), (1.0, 0.3), (0.25, 0.05)])
@pytest.mark.parametrize("label_probability", [0.1, 0.6, 0.95])
def test_best_confidence_is_the_closed_form(h, penalty, label_probability):
    criterion = ConfidenceLoss(penalty=penalty, hint_probability=h).eval()
    grid = torch.linspace(0.001, 0.999, 999, dtype=torch.float64)
    logits = torch.tensor([[label_probability, 1 - label_probability]], dtype=torch.float64).log()
    losses = torch.vmap(lambda z: criterion(logits, z, torch.tensor([0])))(grid.logit()[:, None])
    best = min(1, penalty / ((h + penalty) * (1 - label_probability)))
    assert float(grid[losses.argmin()]) == pytest.approx(best, abs=0.0011)


@pytest.mark.parametrize(("confidence", "divisor"), [(0.75, 1.01), (0.73, 0.99)])
def test_penalty_follows_the_budget(confidence, divisor):
    criterion = ConfidenceLoss(budget=0.3)  # -log(0.741) = 0.3
    for _ in range(3):
        criterion(*batch(confidence))
    assert float(criterion.penalty) == pytest.approx(0.1 / divisor**3)


def test_backward_uses_the_penalty_of_its_own_call():
    criterion = ConfidenceLoss(hint_probability=0)
    logits, z, target = batch(0.5, size=1)
    loss = criterion(logits, z.requires_grad_(), target)
    criterion(*batch(0.5))
    loss.backward()
    assert float(z.grad) == pytest.approx(-0.1 * 0.5)


@pytest.mark.parametrize(("penalty", "confidence"), [(1e-45, 0.99), (3.4e38, 0.5)])
def test_penalty_never_sticks_at_zero_or_infinity(penalty, confidence):
    criterion = ConfidenceLoss(penalty=penalty)
    criterion(*batch(confidence))
    assert 1e-13 < float(criterion.penalty) < 1e13


def test_eval_mode_changes_nothing():
    criterion, rng = ConfidenceLoss().eval(), torch.get_rng_state()
    criterion(*batch(0.5))
    assert criterion.penalty == torch.tensor(0.1)
    assert torch.equal(torch.get_rng_state(), rng)


def test_a_column_of_confidences_is_not_broadcast():
    criterion = ConfidenceLoss().eval()
    logits, z, target = torch.randn(5, 3), torch.randn(5), torch.randint(3, (5,))
    assert criterion(logits, z[:, None], target) == criterion(logits, z, target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("h", [0.0, 1.0])
def test_finite_at_extreme_logits(dtype, h):
    logits = torch.tensor([[6e4, -6e4]] * 4, dtype=dtype, requires_grad=True)
    z = torch.tensor([6e4, -6e4, 6e4, -6e4], dtype=dtype, requires_grad=True)
    with torch.autocast("cpu"):
        loss = ConfidenceLoss(hint_probability=h)(logits, z, torch.tensor([0, 0, 1, 1]))
    loss.backward()
    assert loss.dtype == torch.float32
    assert all(value.isfinite().all() for value in (loss, logits.grad, z.grad))


def test_no_value_is_read_on_the_host():
    loss = ConfidenceLoss().to("meta")(*(value.to("meta") for value in batch(0.5)))
    assert loss.is_meta


@pytest.mark.parametrize("options", [{"budget": 0}, {"budget": math.nan}, {"penalty": -1}, {"hint_probability": 1.5}])
def test_bad_options(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name} must .* got {value}"):
        ConfidenceLoss(**options)


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, torch.zeros(8), ValueError, r"logits must .* got shape \(8,\)"),
        (0, torch.zeros(0, 4), ValueError, "non-empty"),
        (1, torch.zeros(8, 4), ValueError, r"confidence_logit has shape \(8, 4\)"),
        (2, torch.zeros(7, dtype=torch.long), ValueError, r"target has shape \(7,\)"),
        (2, torch.zeros(8), TypeError, "got torch.float32"),
        (2, torch.full((8,), -100), RuntimeError, "-100 is out of bounds"),
    ],
)
def test_a_bad_batch_leaves_the_penalty_alone(position, value, error, message):
    criterion, arguments = ConfidenceLoss(), list(batch(0.5))
    arguments[position] = value
    with pytest.raises(error, match=message):
        criterion(*arguments)
    assert criterion.penalty == torch.tensor(0.1)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_preprocessing_descends_the_confidence_loss(context):
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), ConfidenceHead(7, 3))
    x = torch.randn(4, 5, requires_grad=True)
    (gradient,) = torch.autograd.grad(-model(x)[1].sigmoid().log().sum(), x)
    with context():
        moved = preprocess_input(model, x + 0)
    assert_close(moved, x.detach() - 0.001 * gradient.sign(), rtol=0, atol=0)
    assert (model(moved.clone())[1] > model(x)[1]).all()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_preprocessing_moves_inputs_whose_confidence_rounds_to_one():
    moved = preprocess_input(lambda x: (x, 1000 + x[:, 0] - x[:, 1]), torch.zeros(1, 2), epsilon=0.5)
    assert moved.tolist() == [[0.5, -0.5]]


def test_preprocessing_refuses_tokens_and_plain_classifiers():
    with pytest.raises(TypeError, match=r"got torch\.int64"):
        preprocess_input(ConfidenceHead(2, 2), torch.zeros(2, 2, dtype=torch.long))
    with pytest.raises(TypeError, match=r"one tensor of shape \(2, 3\)"):
        preprocess_input(nn.Linear(2, 3), torch.zeros(2, 2))
