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
