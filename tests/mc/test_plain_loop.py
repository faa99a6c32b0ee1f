"""Random models, made of code that is hard to batch, give the very samples of a plain loop with the same keys."""

import copy
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._watch.visits import Visit

from .models import Net
from .test_predictor import double_into, with_autograd

WIDTH, SAMPLES = 6, 7


def written_in_part(self, x, state):
    out = torch.ones(len(x), WIDTH, dtype=x.dtype)
    view = out[:, 1:]
    out[:, ::2] += x[:, 1::2]
    view.mul_(x[:, :-1])
    return out


def aliased(self, x, state):
    x = x.clone(memory_format=torch.contiguous_format)
    flat, before = x.view(-1), x.T
    x.relu_()
    flat[0] = 1
    return x + before.T


def through_a_buffer(self, x, state):
    out = torch.empty_like(x)
    double_into(x, out)
    return out


def growing_cache(self, x, state):
    state["cache"].append(x)
    return torch.stack(state["cache"]).mean(0)


def overwritten_input(self, x, state):
    state["extra"] = state["extra"].mul_(0.5) + x
    return state["extra"].clone()


def own_state(self, x, state):
    self.total += x.sum(0)
    self.calls = self.calls + 1
    return x + self.total / self.calls


def with_a_loop(self, x, state):
    for _ in range(int(x[0].argmax()) % 3):
        x = self.drop(x).tanh()
    return x


def in_another_thread(self, x, state):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.add, x, x).result()


def linear():
    return {"linear": nn.Linear(WIDTH, WIDTH)}


def norm():
    layer = nn.BatchNorm1d(WIDTH)
    for x in (layer.running_mean, layer.running_var, layer.weight.data, layer.bias.data):
        x.uniform_(0.5, 1.5)
    return {"norm": layer, **linear()}


def drop():
    return {"drop": nn.Dropout(0.3)}


def linear_and_drop():
    return linear() | drop()


# Each is a function of (self, x, state), and the parts that it needs.
INGREDIENTS = [
    (lambda self, x, state: self.drop(x), drop),
    (lambda self, x, state: self.drop(x.T).T + self.drop(x), drop),
    (lambda self, x, state: self.drop(x.clone()), lambda: {"drop": nn.Dropout(0.2, inplace=True)}),
    (lambda self, x, state: self.drop(x) if self.training else x, drop),
    (lambda self, x, state: self.drop(x) if x.sum() > 0 else -x, drop),
    (with_a_loop, drop),
    (lambda self, x, state: F.gelu(self.linear(x)) + x, linear),
    (lambda self, x, state: self.norm(self.linear(x)).relu(), norm),
    (lambda self, x, state: self.norm(y := self.linear(x)) + y, norm),
    (lambda self, x, state: (y := self.linear(x)).sigmoid() * y[:, :1], linear),
    (lambda self, x, state: F.layer_norm(x, [WIDTH]).softmax(0), dict),
    (lambda self, x, state: x.sort(1).values.cumsum(0) - x.mean(), dict),
    (lambda self, x, state: x[x.sum(1).argsort()] @ (x.T @ x).tanh(), dict),
    (lambda self, x, state: x + torch.tensor([x.argmax()]), dict),
    (lambda self, x, state: x + x[x > 0].sum(), dict),
    (lambda self, x, state: torch.from_numpy(x.detach().numpy() * 2), dict),
    (lambda self, x, state: torch.tensor(x.tolist(), dtype=x.dtype), dict),
    (lambda self, x, state: with_autograd(x), dict),
    (lambda self, x, state: self.linear(torch.cat([state["cache"][0][:, :2], x[:, 2:]], 1)), linear),
    (lambda self, x, state: F.layer_norm(self.drop(self.linear(x) + x), [WIDTH])[-1:].expand_as(x), linear_and_drop),
    (
        lambda self, x, state: x + (self.drop(x.relu() * x[:1] + x[:, :1]) + self.linear.bias)[:, 2, None],
        linear_and_drop,
    ),
    (lambda self, x, state: (y := self.drop(self.linear(x))[:, :])[1] + y[0] + x, linear_and_drop),
    (lambda self, x, state: torch.tensor([list(row) for row in x], dtype=x.dtype) + torch.asarray(x, copy=True), dict),
    (lambda self, x, state: torch.from_dlpack(x.contiguous()) + copy.copy(x), dict),
    (in_another_thread, dict),
    (written_in_part, dict),
    (aliased, dict),
    (through_a_buffer, dict),
    (growing_cache, dict),
    (overwritten_input, dict),
    (own_state, lambda: {"total": nn.Buffer(torch.zeros(WIDTH)), "calls": 0}),
]


def chain(self, x, state):
    for block in self.blocks:
        x = block(x, state)
    return x


@torch.no_grad()
def plain_sample(model, inputs, seed, sample):
    model, turns = copy.deepcopy(model).train(), Counter()

    def keyed(name, p):
        def forward(x):
            key = dx.fold_in(dx.make_key(seed), Visit(name, turns[name], (), "", p).number)
            turns[name] += 1
            return DF.dropout(x.contiguous(), p, key=key + torch.tensor([0, sample]))

        return forward

    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout):
            module.forward = keyed(name, module.p)
        elif isinstance(module, nn.BatchNorm1d):
            module.eval()
    return model(*copy.deepcopy(inputs))


@pytest.mark.parametrize("seed", range(150))
def test_each_sample_is_the_plain_loops(seed, torch_build):
    choice = random.Random(seed)
    torch.manual_seed(seed)
    recipe = choice.choices(INGREDIENTS, k=choice.randint(2, 5))
    recipe.insert(choice.randint(0, 1), INGREDIENTS[0])
    model = Net(chain, blocks=nn.ModuleList(Net(function, **parts()) for function, parts in recipe)).double()
    model.train(choice.random() < 0.5)
    predictor = dx.MCPredictor(model, SAMPLES, seed, chunk_size=choice.choice([None, 1, 3]))
    prepared = predictor.prepare()
    # No call may leave anything behind that a later one could trip over.
    for x in (torch.zeros(2, WIDTH).double(), *torch.randn(2, 2, WIDTH).double()):
        inputs = x, {"cache": [x + 1], "extra": x.clone()}
        before = copy.deepcopy((inputs, model.state_dict()))
        expected = torch.stack([plain_sample(model, inputs, seed, sample) for sample in range(SAMPLES)])
        torch.testing.assert_close(predictor.sample(*inputs), expected)
        torch.testing.assert_close(prepared.sample(*inputs), expected)
        torch.testing.assert_close((inputs, model.state_dict()), before, rtol=0, atol=0)
