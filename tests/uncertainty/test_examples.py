import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_quickly(tmp_path, monkeypatch):
    """Run an example as a script, and return one of its tables as {method: {column: value}}."""

    def run(script, table):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [script, "--quick", "--out", str(tmp_path)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        lines = (tmp_path / table).read_text().splitlines()
        (_, *columns), _, *rows = (line.strip("| ").split(" | ") for line in lines)
        return {method: dict(zip(columns, map(float, cells), strict=True)) for method, *cells in rows}

    return run


def test_every_regulariser_learns_the_digits(run_quickly, tmp_path):
    results = run_quickly("compare_regularisers.py", "regularisers_table.md")
    assert len(results) == 8
    assert all(row["held-out error, %"] < 15 for row in results.values()), results
    assert plt.imread(tmp_path / "regularisers.png").std() > 0


def test_every_uncertainty_method_learns_the_digits_and_doubts_noise(run_quickly, tmp_path):
    results = run_quickly("compare_uncertainty.py", "uncertainty_table.md")
    assert len(results) == 6
    assert all(row["accuracy, %"] > 85 and row["noise AUROC, %"] > 60 for row in results.values()), results
    assert all(plt.imread(tmp_path / name).std() > 0 for name in ("reliability.png", "scores.png"))


def test_active_learning_learns_from_few_labels(run_quickly, tmp_path):
    results = run_quickly("active_learning.py", "active_learning_table.md")
    assert list(results) == ["random", "BALD", "BatchBALD"]
    accuracy = {method: row["100 labels"] for method, row in results.items()}
    assert min(accuracy["random"], accuracy["BatchBALD"]) > 60, accuracy
    assert accuracy["BALD"] > 30, accuracy  # its picks resemble each other, which is what BatchBALD mends
    assert plt.imread(tmp_path / "active_learning.png").std() > 0
