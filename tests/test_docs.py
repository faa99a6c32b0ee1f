"""Runs every Python block of the README and the docs, top to bottom for each page, and the docstrings' examples."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
import torch

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext import uncertainty

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    for package in {"peft", "sklearn", "transformers"} & set(re.findall(r"\w+", "".join(blocks(page)))):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_names_everything():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in (*dx.__all__, *dx.functional.__all__) if name not in text] == []


@pytest.mark.parametrize("package", [dx, DF, uncertainty], ids=lambda package: package.__name__)
def test_public_functions_have_examples_that_run(package, tmp_path, monkeypatch):
    pytest.importorskip("sklearn")
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "dx": dx, "DF": DF}
    runner = doctest.DocTestRunner(verbose=False)
    for name in package.__all__:
        public = getattr(package, name)
        test = doctest.DocTestParser().get_doctest(public.__doc__, names | vars(package), name, None, 0)
        assert test.examples or not inspect.isfunction(public), name
        assert not runner.run(test).failed, name
