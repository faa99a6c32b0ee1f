"""What earlier releases stored still opens. The files in stored/ are never rewritten; a new format adds one."""

from pathlib import Path

import pytest
import torch

from dropout_ext.bench import load_results, table

STORED = Path(__file__).parent / "stored"


def test_pickled_modules_and_state_dicts():
    saved = torch.load(STORED / "modules-0.1.0.pt", weights_only=False)
    modules = saved["modules"]
    assert repr(modules) == saved["text"]
    assert list(modules.state_dict()) == list(saved["state"])
    modules.load_state_dict(saved["state"])
    with pytest.warns(UserWarning, match=r"3-?D input"):  # no rank suits all the channel dropouts
        assert modules["layers"](torch.ones(2, 3, 4)).isfinite().all()


def test_benchmark_results():
    environment, (result,) = load_results(STORED / "results-1.json")
    assert environment["threads"] == "2"
    assert result.speedup("torch") == 4
    assert "4x" in table([result])


def test_a_pickled_predictor_draws_the_samples_that_it_drew():
    saved = torch.load(STORED / "monte-carlo-0.1.0.pt", weights_only=False)
    predictor, x = saved["predictor"], saved["x"]
    torch.testing.assert_close(predictor.sample(x), saved["samples"])
    torch.testing.assert_close(predictor(x).mutual_information, saved["fields"]["mutual_information"])
    assert predictor.explain(x).sites == saved["explanation"].sites


def test_pickled_predictions_and_explanations():
    saved = torch.load(STORED / "monte-carlo-0.1.0.pt", weights_only=False)
    for prediction in (saved["prediction"], saved["prediction"].to("cpu")):
        torch.testing.assert_close({name: getattr(prediction, name) for name in saved["fields"]}, saved["fields"])
        assert prediction.samples == 12
    assert saved["regression"].predictive_std(1.0).shape == (4, 3)
    assert repr(saved["explanation"]) == saved["text"]


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_an_exported_program_that_holds_our_operators():
    module = torch.export.load(STORED / "program-0.1.0.pt2").module()
    saved = torch.load(STORED / "program-0.1.0-values.pt")
    out = module(*saved["inputs"])
    torch.testing.assert_close(out, saved["out"])
    out.sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


def assert_has_fields(prediction, fields):
    torch.testing.assert_close({name: getattr(prediction, name) for name in fields}, fields)


def test_modules_of_0_2_0_give_the_outputs_that_they_gave():
    saved = torch.load(STORED / "modules-0.2.0.pt", weights_only=False)
    modules, x = saved["modules"], saved["x"]
    assert repr(modules) == saved["text"]
    assert list(modules.state_dict()) == list(saved["state"])
    modules.load_state_dict(saved["state"])
    torch.manual_seed(1)
    outputs = [modules["layers"](x), modules["layer_norm"](x, x), *modules["rms_norm"](x * 1e-3, x * 1e-3)]
    outputs += [modules["lstm"](x[0])[0], modules["attention"](x[0], x[0], x[0])[0]]
    torch.testing.assert_close(outputs, saved["outputs"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["plain", "chosen", "last", "consistent", "tolerance"])
def test_predictors_of_0_2_0_draw_the_samples_that_they_drew(name):
    saved = torch.load(STORED / "monte-carlo-0.2.0.pt", weights_only=False)
    predictor, x = saved["predictors"][name], saved["x"]
    torch.testing.assert_close(predictor.sample(x), saved["samples"][name])
    assert_has_fields(predictor(x), saved["fields"][name])


def test_results_of_0_2_0():
    saved = torch.load(STORED / "monte-carlo-0.2.0.pt", weights_only=False)
    for name, prediction in saved["predictions"].items():
        assert_has_fields(prediction.to("cpu"), saved["fields"][name])
    assert saved["predictions"]["loader"].samples.shape == (12, 6, 3)
    assert [repr(saved["explanation"]), repr(saved["report"])] == saved["texts"]


def test_exported_programs_of_0_2_0():
    saved = torch.load(STORED / "program-0.2.0-values.pt")
    module = torch.export.load(STORED / "program-0.2.0.pt2").module()
    out = module(*saved["inputs"])
    torch.testing.assert_close(out, saved["out"])
    out.square().sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())

    predictor = torch.export.load(STORED / "predictor-0.2.0.pt2").module()
    torch.manual_seed(2)
    assert_has_fields(predictor(saved["x"]), saved["fields"])
