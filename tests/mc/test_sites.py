"""Which sites are on, what is refused, and `enable_dropout_only`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dropout_ext as dx

from .models import MODELS, Net, distribution_gap, encoder, mlp, train_mode_samples, vit


def on(model, *args, **options):
    return [site.name for site in dx.MCPredictor(model, **options).explain(*args).sites if site.on]


def test_explain_lists_sites_rates_states_and_batching():
    model, x = encoder()
    explanation = dx.MCPredictor(model, chunk_size=5, sites="layers.1").explain(x)
    assert [site[:4] for site in explanation.sites if site.on] == [
        ("layers.1.self_attn:attention", "attention", 0.2, True),
        *((f"layers.1.{name}", "dropout", 0.2, True) for name in ("dropout1", "dropout", "dropout2")),
    ]
    assert [site.note for site in explanation.sites if not site.on] == ["not in sites="] * 4
    assert "chunks of 5" in str(explanation)
    assert "layers.0.dropout2" in str(explanation)


def test_last_is_the_last_call_even_of_a_shared_module():
    model = Net(lambda self, x: self.a(self.a(self.b(x))), a=nn.Dropout(0.5), b=dx.MCDropout(0.2))
    predictor = dx.MCPredictor(model, 20, sites="last")
    assert predictor.sample(torch.ones(9)).unique().tolist() == [0, 2]
    assert predictor.explain(torch.ones(9)).sites[1].note == "1 of 2 calls"


def test_a_shared_module_with_one_call_that_only_training_makes():
    model = Net(lambda self, x: self.drop(self.drop(x) if self.training else x), drop=nn.Dropout())
    assert dx.MCPredictor(model, 20).sample(torch.ones(9)).unique().tolist() == [0, 4]


def test_names_and_wildcards():
    model, x = mlp()
    assert on(model, x, sites=["5"]) == ["5"]
    assert on(*encoder(), sites="*:attention") == [f"layers.{i}.self_attn:attention" for i in range(2)]
    for wrong in ("dropout", "3"):
        with pytest.raises(ValueError, match=f"'{wrong}' matches no site; the model has: 2, 5"):
            dx.MCPredictor(model, sites=["2", wrong])(x)


def test_stochastic_depth_is_opt_in():
    model = nn.Sequential(nn.Dropout(), dx.DropPath(0.5))
    assert on(model, torch.ones(4, 3)) == ["0"]
    assert on(model, torch.ones(4, 3), stochastic_depth=True) == ["0", "1"]


def test_stochastic_depth_of_timm_and_torchvision():
    model, x = vit(drop_path_rate=0.5)
    model.head_drop = pytest.importorskip("torchvision.ops").StochasticDepth(0.2, "row")
    with pytest.raises(RuntimeError, match="stochastic_depth=False"):
        dx.MCPredictor(model)(x)
    ours = dx.MCPredictor(model, 500, seed=0, stochastic_depth=True).sample(x)
    assert distribution_gap(ours, train_mode_samples(model, 500, lambda model: model(x))) < 5


def test_layer_drop_and_other_training_noise_stay_off():
    def forward(self, x):
        x = F.dropout(x + torch.randn_like(x) if self.training else x, 0.5, self.training)
        return x if self.training and torch.rand(()) < 2 else self.layer(x)

    model = Net(forward, layer=nn.Dropout(0.75))
    assert dx.MCPredictor(model, 50).sample(torch.ones(9)).unique().tolist() == [0, 8]
    assert on(model, torch.ones(9)) == [":dropout", "layer"]


def drawn_ahead(self, x):
    mask = torch.rand(x.shape) > 0.5
    return x * mask * 2 if self.training else x


def by_a_hook():
    model = nn.Sequential(nn.Identity())
    model[0].register_forward_hook(lambda module, _, out: F.dropout(out, 0.5, module.training))
    return model


class SwitchedByTrain(nn.Module):
    rate = 0.0

    def train(self, mode=True):
        self.rate = 0.5 * mode
        return super().train(mode)

    def forward(self, x):
        return F.dropout(x, self.rate)


def in_training(drop):
    return lambda: Net(lambda self, x: drop(x) if self.training else x)


@pytest.mark.parametrize(
    "build",
    [
        in_training(lambda x: x * (torch.rand_like(x) > 0.5) / 0.5),
        in_training(lambda x: 2 * x * torch.bernoulli(x / 2)),
        in_training(lambda x: x.masked_fill(torch.rand(x.shape) < 0.5, 0) * 2),
        in_training(lambda x: torch.where(torch.randint(2, x.shape).bool(), 2 * x, 0)),
        in_training(lambda x: x * torch.from_numpy(np.random.binomial(1, 0.5, x.shape)) * 2),
        in_training(lambda x: x * torch.distributions.Bernoulli(0.5).sample(x.shape) * 2),
        in_training(lambda x: torch.native_dropout(x, 0.5, True)[0]),
        lambda: Net(drawn_ahead),
        by_a_hook,
        SwitchedByTrain,
    ],
)
@pytest.mark.parametrize("mode", [True, False])
def test_dropout_is_known_by_what_it_does(build, mode):
    model = nn.Sequential(build(), nn.Dropout(0.75)).train(mode)
    samples = dx.MCPredictor(model, 200).sample(torch.ones(2, 50))
    assert samples.unique().tolist() == [0, 8]
    assert samples.mean() == pytest.approx(1, abs=0.1)
    assert len(samples.unique(dim=0)) == 200
    assert dx.MCPredictor(model, 20, sites="1").sample(torch.ones(2, 50)).unique().tolist() == [0, 4]
    assert all(module.training is mode for module in model.modules())


def test_a_class_name_means_nothing():
    named = type("DropPath", (nn.Module,), {"forward": lambda self, x: F.dropout(x, 0.5, self.training)})
    per_example = in_training(lambda x: x * torch.rand(len(x), 1).round() * 2)
    model = nn.Sequential(named(), per_example())
    assert on(model, torch.ones(4, 3)) == ["0"]
    assert on(model, torch.ones(4, 3), stochastic_depth=True) == ["0", "1:random"]


def test_a_part_that_train_leaves_in_eval_mode_stays_off():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            return super().train(False)

    model = nn.Sequential(Frozen(nn.Dropout(0.75)), nn.Dropout())
    assert dx.MCPredictor(model, 20).sample(torch.ones(9)).unique().tolist() == [0, 2]


def test_a_flag_is_read_anew_in_each_call():
    model = Net(lambda self, x, more: F.dropout(F.dropout(x, 0.5, self.training and more), 0.5, self.training))
    predictor = dx.MCPredictor(model, 20)
    for more, kept in ((False, 2), (True, 4), (False, 2)):
        assert predictor.sample(torch.ones(9), more).unique().tolist() == [0, kept]


def test_an_auxiliary_head_and_a_training_only_loss_are_passed_over():
    def forward(self, x, target=None):
        y = self.drop(x)
        return (y, F.mse_loss(self.aux(x), target)) if self.training else y

    model = Net(forward, drop=nn.Dropout(), aux=nn.Sequential(nn.Dropout(), nn.Linear(3, 3)))
    assert on(model, torch.ones(3)) == on(model, torch.ones(3), torch.ones(3)) == ["drop"]


def test_the_plan_follows_new_branches_and_new_rates():
    def attend(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=self.p if self.training else 0.0)

    model = Net(
        lambda self, x, deep: self.deep(x) if deep else self.drop(x), drop=nn.Dropout(), deep=Net(attend, p=0.0)
    )
    predictor, x = dx.MCPredictor(model, 30), torch.ones(1, 1, 4)
    assert predictor.sample(x, False).unique().tolist() == [0, 2]
    with pytest.raises(RuntimeError, match="no dropout runs"):
        predictor.sample(x, True)
    model.deep.p = model.drop.p = 0.75
    assert predictor.sample(x, deep=True).unique().tolist() == [0, 4]
    assert predictor.sample(x, deep=False).unique().tolist() == [0, 4]


def counting(self, x):
    if self.training:
        self.count += 1
        x = F.dropout(x)
    return x


def test_dropout_beside_a_counter_or_under_another_modules_flag():
    counter = Net(counting, count=nn.Buffer(torch.zeros(())))
    for model in (counter, Net(lambda self, x: F.dropout(x) if self.other.training else x, other=nn.ReLU())):
        assert dx.MCPredictor(model, 20).sample(torch.ones(9)).unique().tolist() == [0, 2]
    assert counter.count == 0


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (nn.Linear(4, 4), "no dropout runs"),
        (nn.Dropout(0.0), "its rate is 0"),
        (Net(lambda self, x: F.dropout(x, 0.5, False)), "no dropout runs"),
        (Net(lambda self, x: (self.drop(x), x)[1], drop=nn.Dropout()), "drop: the output does not use it"),
        (Net(lambda self, x: F.dropout(x) + 1 if self.training else x), "cannot turn on :dropout.*changes the output"),
        (Net(lambda self, x: F.dropout(x) + 0 * torch.rand(()) if self.training else x), "other random numbers"),
        (Net(lambda self, x: F.dropout(x) + 1 / 0 if self.training else x), "cannot turn on :dropout.*ZeroDivision"),
        (Net(lambda self, x: F.dropout(x, 0.5, self.training and 1 / 0)), "cannot tell whether training turns on"),
    ],
)
def test_no_spread_is_never_silent(model, cause):
    with pytest.raises(RuntimeError, match=cause):
        dx.MCPredictor(model)(torch.ones(2, 4))
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("name", ["cnn", "lstm", "attention", "encoder", "our_noise", "dropconnect", "weight_dropout"])
def test_enable_dropout_only_knows_pytorchs_modules_and_ours(name):
    model, x = MODELS[name]()
    truth = train_mode_samples(model, 400, lambda model: model(x))
    assert dx.enable_dropout_only(model.train()) is model
    assert not any(module.training for module in model.modules() if type(module) in (nn.BatchNorm2d, nn.Linear))
    with torch.no_grad():
        assert distribution_gap(torch.stack([model(x) for _ in range(400)]), truth) < 5


@pytest.mark.parametrize("name", ["functional", "if_training", "causal_attention", "vit"])
def test_enable_dropout_only_finds_functions_from_example_inputs(name):
    model, x = MODELS[name]()
    truth = train_mode_samples(model, 400, lambda model: model(x))
    dx.enable_dropout_only(model, x)
    with torch.no_grad():
        assert distribution_gap(torch.stack([model(x) for _ in range(400)]), truth) < 5


def test_enable_dropout_only_refuses_a_model_without_dropout():
    model = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="pass example inputs"):
        dx.enable_dropout_only(model)
    with pytest.raises(RuntimeError, match="no dropout runs"):
        dx.enable_dropout_only(model, torch.ones(2))
    assert model.training


def test_enable_dropout_only_takes_dropout_that_is_always_on():
    model = Net(lambda self, x: F.dropout(self.norm(x), 0.5, True), norm=nn.BatchNorm1d(20))
    x = torch.ones(4, 20)
    dx.enable_dropout_only(model, x)
    assert not model.norm.training
    assert not torch.equal(model(x), model(x))
