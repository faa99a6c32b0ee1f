"""python -m dropout_ext info | check | bench."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dropout_ext import backends
from dropout_ext.__main__ import main
from dropout_ext.bench import Result, Timing, _command, _suites, load_results
from dropout_ext.bench._case import calls
from dropout_ext.bench._operations import operations

QUICK = ["bench", "--device", "cpu", "--seconds", "0.002"]
RESULTS = Path(__file__).parents[2] / "benchmarks/results"
STORED = Path(__file__).parents[1] / "stored/results-1.json"


def run(*arguments, **environment):
    command = [sys.executable, "-m", "dropout_ext", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_info_gives_reasons_and_follows_the_cap():
    text = run("info", DROPOUT_EXT_ISA="baseline").stdout
    assert "instruction set: baseline" in text
    assert "cpu        default" in text
    assert "triton     unavailable: " in text


@pytest.mark.slow
def test_a_misspelt_cap_is_an_error():
    result = run("info", DROPOUT_EXT_ISA="avx3")
    assert result.returncode == 2
    assert "'avx3'" in result.stderr


@pytest.mark.slow
def test_check_passes():
    result = run("check")
    assert result.returncode == 0, result.stdout
    assert "cpu on cpu: ok" in result.stdout
    assert "torch.jit.script" not in result.stderr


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


@pytest.mark.parametrize(
    ("ops", "shape", "rows"),
    [
        (["attention", "causal_attention"], "2x2x9x8", 4),
        (["dropconnect", "dropconnect_one_mask", "fast_dropout"], "3x9x5", 6),
        (["mc_predict"], "2x8", 1),
    ],
)
def test_bench_times_what_is_not_elementwise(ops, shape, rows, tmp_path, capsys):
    main([*QUICK, "--op", *ops, "--shape", shape, "--json", str(tmp_path / "saved.json")])
    results = load_results(tmp_path / "saved.json")[1]
    assert len(results) == rows
    printed = capsys.readouterr().out
    for result in results:
        value, low, high = ratio = result.ratio("torch")
        assert low <= value <= high
        assert str(ratio) in printed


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
        (["--op", "attention", "--shape", "1x1x99999x8"], "limit"),
        (["--op", "dropconnect", "--shape", "8x8"], "dropconnect"),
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


def one_line(capsys, *arguments, status="2"):
    with pytest.raises(SystemExit, match=status):
        main([*QUICK, *map(str, arguments)])
    (line,) = capsys.readouterr().err.splitlines()
    return line


def loaded_rows(capsys, *arguments):
    main(["bench", "--load", *map(str, arguments)])
    header, _, *rows = (line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|"))
    return [{name.strip("| "): cell.strip("| ") for name, cell in zip(header, row, strict=True)} for row in rows]


@pytest.mark.parametrize(
    ("arguments", "labels"),
    [
        (["--op", "alpha", "fused"], {"op": ["alpha", "fused"]}),
        (["--shape", "4096,1024", "256"], {"shape": ["4096x1024", "256"]}),
        (["--dtype", "bfloat16", "--layout", "channels_last"], {"dtype": ["bfloat16"], "layout": ["channels_last"]}),
        (["--pass", "backward", "--through", "module"], {"pass": ["forward + backward"], "through": ["module"]}),
    ],
    ids=str,
)
def test_load_honours_the_filters(arguments, labels, capsys):
    everything = loaded_rows(capsys, RESULTS / "elementwise-cpu.json")
    wanted = [row["ours"] for row in everything if all(row[name] in values for name, values in labels.items())]
    assert 0 < len(wanted) < len(everything)
    assert [row["ours"] for row in loaded_rows(capsys, RESULTS / "elementwise-cpu.json", *arguments)] == wanted


def test_a_filter_that_leaves_nothing_says_what_there_is(capsys):
    assert one_line(capsys, "--load", STORED, "--op", "alpha").endswith("--op alpha; the choices are dropout")
    assert one_line(capsys, "--load", STORED, "--backend", "cpu").endswith("they have no such label")


@pytest.mark.parametrize("path", [STORED, *sorted(RESULTS.glob("*.json"))], ids=lambda path: path.name)
def test_every_shipped_file_makes_a_chart(path, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    environment, results = load_results(path)
    monkeypatch.setattr(_command, "load_results", lambda _: (environment, results[:: 1 + len(results) // 12]))
    main(["bench", "--load", str(path), "--suite", "sweep", "--chart", str(tmp_path / "new/chart.svg")])
    assert "#2b6cb0" in (tmp_path / "new/chart.svg").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_with_a_byte_order_mark(encoding, tmp_path):
    (tmp_path / "saved.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert load_results(tmp_path / "saved.json") == load_results(STORED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("]}", "", "Expecting"),
        ('"environment"', '"surroundings"', "'environment' is missing"),
        ('"results": [', '"results": [7,', "in result 1, 'timings' is missing"),
        ('"results": [', '"results": [], "others": [', "holds no results"),
        ('"timings": {', '"timings": {}, "others": {', "'timings' is empty"),
        ('{"op": "dropout"}', "[]", "'labels' is missing or is not a JSON object"),
        ("0.25", '"0.25"', "'seconds' has to be a number, but is '0.25'"),
        ("0.25", "0", "positive and finite, but is 0"),
        ("0.25", "NaN", "but is nan"),
        ("0.25", "1" + "0" * 400, "too large"),
        ("0.25", '0.25, "rounds": [1, 0]', "'rounds' has to be positive"),
        ('"GB/s": 1.0', '"GB/s": null', "'GB/s' has to be a number"),
        ('{"format"', "[" * 200_000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_file_gets_one_line(old, new, message, tmp_path, capsys):
    (tmp_path / "bad.json").write_text(STORED.read_text().replace(old, new))
    line = one_line(capsys, "--load", tmp_path / "bad.json")
    assert "bad.json" in line
    assert message in line


def test_another_library_is_not_taken_for_pytorch():
    timings = {
        name: Timing(1.0, 0.0) for name in ("patched torch", "torch-uncertainty", "torchvision", "compiled torch")
    }
    assert Result({}, timings).torch_contenders() == ["compiled torch"]


def test_labels_stay_text(tmp_path, capsys):
    (tmp_path / "odd.json").write_text(STORED.read_text().replace("dropout", r"a | b\n\u001b<i>$\\x$"))
    (row,) = loaded_rows(capsys, tmp_path / "odd.json", "--chart", tmp_path / "odd.png")
    assert row["op"] == r"a \| b\\n\\x1b\<i>$\\x$"


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [
        ("--chart", "new/chart.txt", "has to end in one of"),
        ("--chart", "chart", "has to end in one of"),
        ("--chart", "folder.png", "is a folder"),
        ("--chart", "file/chart.png", "is not a folder"),
        ("--chart", "x" * 300 + ".png", "too long"),
        ("--json", "folder.png", "is a folder"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_name_is_refused_before_measuring(option, name, message, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(_command, "measure")
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "file").touch()
    assert message in one_line(capsys, option, tmp_path / name)
    assert len(list(tmp_path.iterdir())) == 2


def test_ctrl_c_gets_one_line_and_keeps_what_was_measured(tmp_path, capsys, monkeypatch):
    saved, measure = tmp_path / "results.json", _command.measure

    def measure_once(*arguments):
        if saved.exists():
            raise KeyboardInterrupt
        return measure(*arguments)

    monkeypatch.setattr(_command, "measure", measure_once)
    assert one_line(capsys, "--shape", "64", "--json", saved, status="130").endswith("bench: interrupted")
    assert len(load_results(saved)[1]) == 1


def test_a_later_results_format_is_refused(tmp_path):
    (tmp_path / "later.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ValueError, match="format 99"):
        load_results(tmp_path / "later.json")


def test_every_case_of_every_suite_can_be_called():
    cases = {*_suites.default(), *_suites.full(), *_suites.gpu(), *_suites.sweep(0, 130)}
    assert {case.op for case in _suites.sweep(0, 130)} == {
        op for op, each in operations().items() if each.is_elementwise
    }
    cases |= {*_suites.attention(), *_suites.dropconnect()}
    assert {case.op for case in cases} == set(operations())
    for case in cases:
        if case.interface != "compiled" and case.op != "mc_predict":  # which reads values
            for call in calls(case, torch.device("meta")).values():
                call()
