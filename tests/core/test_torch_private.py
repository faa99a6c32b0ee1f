"""What we rely on in PyTorch's private names, and what users get from a release that lacks one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from dropout_ext._core import torch_private as private
from dropout_ext._core.plain import is_plain, why_direct_route_is_off
from dropout_ext._watch.thread_state import ThreadState, mode_for

PACKAGE = Path(private.__file__).parents[1]
SOURCES = PACKAGE / "_core/torch_private.py", PACKAGE / "_compile/private.py"


def test_no_other_file_touches_a_private_name():
    pattern = (
        r"\btorch(\.\w+)*\._[A-Za-z]|from torch\S* import _|(?<!self)\._(modules|parameters|buffers|forward_\w+)\b"
    )
    files = [path for path in PACKAGE.rglob("*.py") if path not in SOURCES]
    assert len(files) > 50
    assert [path.name for path in files if re.search(pattern, path.read_text())] == []


def test_this_release_has_them_all():
    assert private.missing == []
    assert why_direct_route_is_off() is None


def test_plain_means_an_ordinary_tensor_that_nothing_watches():
    x = torch.ones(2)
    with torch.inference_mode():
        assert is_plain(torch.ones(2))
    assert is_plain(x)
    assert is_plain(nn.Parameter(x))
    for other in (x.to("meta"), x.to_sparse(), torch.ones(2, dtype=torch.cfloat).conj().imag):
        assert not is_plain(other)
    for context in (FlopCounterMode(display=False), FakeTensorMode(), forward_ad.dual_level()):
        with context:
            assert not is_plain(x)
    seen = []
    torch.vmap(lambda row: seen.append((is_plain(row), private.inside_torch_func())) or row)(x)
    assert seen == [(False, True)]


def test_a_tensor_guard_tells_every_difference():
    x = torch.ones(2, 3)
    recognises = private.tensor_guard(x)
    assert recognises(torch.zeros(2, 3))
    others = x.double(), x[:1], torch.ones(3, 2).T, x.to("meta"), nn.Parameter(x), x.clone().requires_grad_(), "text"
    assert not any(map(recognises, others))


def test_backward_knows_its_node():
    x, seen = torch.ones(2, requires_grad=True), []
    number = private.next_node_number()
    y = x * 2

    def hook(_):
        seen.append((private.inside_backward(), private.running_node_number()))
        private.after_backward(lambda: seen.append("end"))

    y.register_hook(hook)
    y.sum().backward()
    assert seen == [(True, number), "end"]
    assert not private.inside_backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_shows(reentrant):
    seen = []
    checkpoint(
        lambda x: seen.append(private.may_be_checkpointed()) or x * 2,
        torch.ones(1).requires_grad_(),
        use_reentrant=reentrant,
    )
    assert seen == [True]
    assert not private.may_be_checkpointed()


def test_a_watching_mode_sees_composite_operators_whole_and_can_be_hidden_from():
    names, state, x = [], ThreadState(print), torch.ones(2)
    mode = mode_for(lambda op, args, kwargs: names.append(op.name()) or op(*args, **kwargs))
    try:
        state.watch(mode, lambda: (torch.dropout(x, 0.5, True), private.unobserved(torch.sin, x)))
    finally:
        state.restore()
    assert names == ["aten::dropout"]
    assert torch.is_grad_enabled()
    assert is_plain(x)


@pytest.mark.skipif(private.hide_storage is None, reason="only GPU builds can hide a storage")
def test_a_hidden_storage_raises_until_data_is_set():
    x = torch.ones(2)
    private.hide_storage(x, "hidden")
    with pytest.raises(RuntimeError, match="hidden"):
        x.numpy()
    x.data = torch.zeros(2)
    assert x.numpy().tolist() == [0, 0]


def test_a_refused_pointer_raises():
    x = torch.ones(2)
    private.refuse_pointers(x)
    with pytest.raises(RuntimeError, match="data pointer"):
        x.numpy()


def test_a_storage_counts_its_tensors():
    x = torch.ones(4)
    views = [x[1:], x.detach()]
    assert private.tensors_on(x.untyped_storage()) == 1 + len(views)


WITHOUT_EACH_NAME = """
import os, pkgutil, sys
import torch, torch._dynamo
torch.set_num_threads(1)
resolve, failed = pkgutil.resolve_name, []
for name in sys.argv[1:]:
    if os.fork():
        failed += [name] * bool(os.wait()[1])
        continue
    pkgutil.resolve_name = lambda path: resolve(path + "_gone" * (path == name))
    from dropout_ext._cli.check_features import FEATURES
    from dropout_ext._cli.info import report
    from dropout_ext._core.torch_private import ChangedPyTorch
    for label, feature in FEATURES.items():
        try:
            feature(torch.device("cpu"))
        except ChangedPyTorch as error:
            assert name in str(error), (name, label, error)
    assert f"missing from this PyTorch: {name}" in report()
    os._exit(0)
assert not failed, failed
"""


@pytest.mark.slow
def test_without_a_name_each_feature_is_right_or_says_what_it_lacks():
    names = re.findall(r'\bfind\("(.*?)"\)', "".join(path.read_text() for path in SOURCES))
    assert len(names) > 30
    result = subprocess.run(
        [sys.executable, "-Wignore", "-c", WITHOUT_EACH_NAME, *names], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
