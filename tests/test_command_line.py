"""python -m dropout_ext info | check | bench."""

import json
import os
import subprocess
import sys

import pytest
import torch

from dropout_ext import backends
from dropout_ext.__main__ import main
from dropout_ext.bench import _suites, load_results
from dropout_ext.bench._case import calls
from dropout_ext.bench._operations import operations

QUICK = ["bench", "--device", "cpu", "--seconds", "0.002"]


def run(*arguments, **environment):
    command = [sys.executable, "-m", "dropout_ext", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_info_gives_reasons_and_follows_the_cap():
    text = run("info", DROPOUT_EXT_ISA="baseline").stdout
    assert "instruction set: baseline" in text
    assert "cpu        default" in text
    assert "triton     unavailable: " in text


def test_a_misspelt_cap_is_an_error():
    result = run("info", DROPOUT_EXT_ISA="avx3")
    assert result.returncode == 2
    assert "'avx3'" in result.stderr


def test_check_passes():
    result = run("check")
    assert result.returncode == 0, result.stdout
    assert "cpu on cpu: ok" in result.stdout


def test_check_notices_a_wrong_mask(monkeypatch, capsys):
    right = backends.kernel_for("noise", torch.device("cpu"))
    wrong = right._replace(run=lambda x, out, key, *rest: right.run(x, out, [0, 0], *rest))
    find = backends._find
    monkeypatch.setattr(backends, "NAMES", ["cpu", "reference"])
    monkeypatch.setattr(backends, "_find", lambda *query: wrong if find(*query) == right else find(*query))
    assert main(["check"]) == 1
    assert "cpu on cpu: FAILED" in capsys.readouterr().out


def test_a_forced_backend_that_cannot_run_says_why():
    with backends.use_backend("cuda"), pytest.raises(RuntimeError, match="cuda backend cannot run on cpu"):
        backends.kernel_for("noise", torch.device("cpu"))


def test_bench_prints_saves_and_reloads(tmp_path, capsys):
    saved = tmp_path / "new/results.json"
    main([*QUICK, "--op", "dropout", "fused", "--shape", "8x64", "--dtype", "bfloat16", "--json", str(saved)])
    printed = capsys.readouterr().out
    assert all(column in printed for column in ("vs torch", "vs copy", "GB/s", "saved bytes"))
    environment, results = load_results(saved)
    assert environment["torch"] == torch.__version__
    assert [(r.labels["op"], r.labels["shape"]) for r in results] == 2 * [("dropout", "8x64")] + 2 * [("fused", "8x64")]
    assert (results[1].figures["saved bytes"], results[1].figures["torch saves"]) == (0, 8 * 64 * 2)
    main(["bench", "--load", str(saved)])
    assert capsys.readouterr().out == printed


def test_bench_draws_a_chart(tmp_path):
    pytest.importorskip("matplotlib")
    main([*QUICK, "--shape", "64", "--chart", str(tmp_path / "chart.png")])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_only_our_turns_are_patched(launches):
    main([*QUICK, "--shape", "64", "--through", "patch", "--pass", "forward"])
    assert launches
    launches.clear()
    torch.nn.functional.dropout(torch.ones(64))
    assert not launches


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "8x0"], "'8x0'"),
        (["--shape", "99999x99999"], "limit"),
        (["--op", "dropout2d", "--shape", "64"], "dropout2d"),
        (["--backend", "cuda"], "cannot run on cpu"),
        (["--seconds", "0"], "positive"),
        (["--suite", "sweep", "--count", "0"], "count"),
        (["--load", "missing.json"], "missing.json"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*QUICK, *arguments])
    assert message in capsys.readouterr().err


def test_a_later_results_format_is_refused(tmp_path):
    (tmp_path / "later.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ValueError, match="format 99"):
        load_results(tmp_path / "later.json")


def test_every_case_of_every_suite_can_be_called():
    cases = {*_suites.default(), *_suites.full(), *_suites.gpu(), *_suites.sweep(0, 130)}
    assert {case.op for case in _suites.sweep(0, 130)} == set(operations())
    for case in cases:
        if case.interface != "compiled":
            for call in calls(case, torch.device("meta")).values():
                call()
