"""The demo and the benchmarks run."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from dropout_ext.bench import load_results

from .native.standin import launch
from .native.test_standin import needs_standin, output_of

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(script, *options):
        monkeypatch.syspath_prepend((ROOT / script).parent)
        monkeypatch.setattr(sys, "argv", [script, "--quick", "--out", str(tmp_path), *options])
        runpy.run_path(str(ROOT / script), run_name="__main__")

    return run


def test_demo(run, tmp_path, capsys):
    pytest.importorskip("sklearn")
    image = pytest.importorskip("matplotlib.image")
    run("examples/demo.py")
    printed = capsys.readouterr().out
    plain, sampled, surest = map(float, re.findall(r"Accuracy.*: ([\d.]+)%", printed))
    assert min(plain, sampled) > 85
    assert surest > sampled
    assert "vs PyTorch" in printed
    assert image.imread(tmp_path / "digits.png").std() > 0.1


def test_scoring_goes_on_after_it_was_killed(monkeypatch, tmp_path):
    def score(folder):
        monkeypatch.setattr(sys, "argv", ["score_rows.py", str(folder), "--rows", "50", "--batch", "8"])
        runpy.run_path(str(ROOT / "examples/score_rows.py"), run_name="__main__")
        return sorted(folder.iterdir())

    paths = score(tmp_path)
    whole = [torch.load(path).entropy for path in paths]
    for path in paths[3:]:
        path.replace(tmp_path / "unfinished")
    assert score(tmp_path) == paths
    assert sum(map(len, whole)) == 50
    torch.testing.assert_close([torch.load(path).entropy for path in paths], whole)


def test_speed_benchmark(run, tmp_path):
    pytest.importorskip("torchvision")
    pytest.importorskip("transformers")
    run("benchmarks/mc.py")
    results = [result for path in tmp_path.iterdir() for result in load_results(path)[1]]
    assert len(results) == 16
    for result in results:
        assert {"prepared", "MCPredictor", "repeat", "converted loop"} <= result.timings.keys()
        assert result.figures["chunk"] > 1


def test_memory_benchmark(run, tmp_path):
    run("benchmarks/mc_memory.py")
    (path,) = tmp_path.iterdir()
    assert [result.labels["samples"] for result in load_results(path)[1]] == ["2", "20", "200", "2", "20"]


def test_batch_bald_benchmark(run, tmp_path):
    run("benchmarks/batch_bald.py")
    (path,) = tmp_path.iterdir()
    assert load_results(path)[1][0].timings["batch_bald"].seconds > 0


def test_whole_model_benchmark(run, tmp_path):
    pytest.importorskip("transformers")
    run("benchmarks/models.py", "--models", "small-gpt2", "small-bart", "lstm")
    for result in load_results(tmp_path / "models-cpu.json")[1]:
        assert list(result.timings) == ["patched", "torch", "converted", "no dropout"]
        assert result.figures["saved MB"] < result.figures["torch saves, MB"]


def test_moments_benchmark(run, tmp_path):
    run("benchmarks/moments.py")
    assert len(load_results(tmp_path / "moments-cpu.json")[1]) == 3


@pytest.mark.parametrize(("name", "cases"), [("layers", 4), ("sgld", 1)])
def test_benchmarks_of_other_layers(run, tmp_path, name, cases):
    pytest.importorskip("timm")
    run(f"benchmarks/{name}.py")
    assert len(load_results(tmp_path / f"{name}-cpu.json")[1]) == cases


@needs_standin
def test_host_time_benchmark(tmp_path):
    pytest.importorskip("transformers")
    output_of(launch.environment(computes=False), "benchmarks/host_time.py", "--quick", "--out", tmp_path)
    results = load_results(tmp_path / "host-time-stand-in.json")[1]
    on_gpu = [result for result in results if result.labels["device"] == "cuda"]
    assert [r.figures["launches"] for r in on_gpu if r.labels["call"] == "dropout_add_norm"] == [1, 3]
    assert all(result.figures["launches"] <= result.figures["torch launches"] for result in on_gpu)
