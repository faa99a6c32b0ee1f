"""FX, TorchScript, torch.export and ONNX."""

import io

import pytest
import torch
from torch import fx, nn

import dropout_ext as dx
import dropout_ext.functional as DF

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is (deprecated|not supported)")

X = torch.ones(6, 8, 4, 4)


def standard():
    layers = [nn.Dropout(), nn.Dropout2d(), nn.Dropout3d(), nn.AlphaDropout(), nn.FeatureAlphaDropout()]
    return dx.convert(nn.Sequential(*layers, nn.Flatten(2), nn.Dropout1d(), nn.Unflatten(2, (4, 4))))


def everything():
    extras = dx.GaussianDropout(), dx.UniformDropout(), dx.GaussianNoise(), dx.DropPath(), dx.FusedDropout(0.5, "relu")
    return nn.Sequential(*standard(), *extras)


def targets(program):
    return {str(node.target) for node in program.graph.nodes if node.op == "call_function"}


def test_fx_keeps_modules_whole():
    model = everything()
    traced = fx.symbolic_trace(model)
    assert [node.op for node in traced.graph.nodes].count("call_module") == len(model)
    assert not torch.equal(traced(X), X)
    assert torch.equal(traced.eval()(X), X)


def test_fx_runs_a_hook_once():
    model = nn.Sequential(dx.Dropout())
    model[0].register_forward_hook(lambda module, inputs, output: output + 1)
    assert torch.equal(fx.symbolic_trace(model).eval()(X), X + 1)


def test_fx_records_functions():
    traced = fx.symbolic_trace(lambda x, key: DF.fused_dropout(DF.dropout2d(x, key=key), residual=x, key=key))
    key = dx.make_key(1)
    assert torch.equal(traced(X, key), DF.fused_dropout(DF.dropout2d(X, key=key), residual=X, key=key))
    assert fx.symbolic_trace(dx.Dropout())(X).unique().tolist() == [0, 2]


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")


@needs_torchscript
def test_script():
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(standard()), file)
    scripted = torch.jit.load(io.BytesIO(file.getvalue()))
    assert not torch.equal(scripted(X), X)
    assert torch.equal(scripted.eval()(X), X)
    assert torch.jit.script(dx.MCDropout().eval())(X).unique().tolist() == [0, 2]
    with pytest.raises(RuntimeError, match="shared_dims"):
        torch.jit.script(nn.Sequential(dx.Dropout(shared_dims=(0,))))


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_trace_does_not_freeze_a_mask():
    for model in (standard(), dx.GaussianDropout()):
        traced = torch.jit.trace(model, X, check_trace=False)
        assert not torch.equal(traced(X), traced(X))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    program = torch.export.export(everything().eval(), (X,), strict=strict)
    assert not any("dropout" in target for target in targets(program))
    assert torch.equal(program.module()(X), X)

    program = torch.export.export(dx.MCDropout().eval(), (X,), strict=strict)
    assert targets(program) == {"aten.dropout.default"}
    assert program.module()(X).unique().tolist() == [0, 2]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_training_graph_has_gradients(strict):
    module = torch.export.export(nn.Sequential(dx.Dropout(), dx.GaussianDropout()), (X,), strict=strict).module()
    x = X.clone().requires_grad_()
    y = module(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(module(x), y)


def test_onnx():
    pytest.importorskip("onnxruntime")
    program = torch.onnx.export(everything().eval(), (X,), verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    assert torch.equal(program(X)[0], X)

    program = torch.onnx.export(dx.MCDropout().eval(), (X,), verbose=False)
    assert "Dropout" in {node.op_type for node in program.model_proto.graph.node}
    assert program(X)[0].unique().tolist() == [0, 2]
