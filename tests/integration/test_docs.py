"""Runs the Python code blocks of the README and of every page in docs/."""

import re

import matplotlib.pyplot as plt
import pytest
from helpers import ROOT

import keras_pmd as pmd


def read_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if read_python_blocks(page)]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in read_python_blocks(page):
        exec(block, namespace)
    plt.close("all")
    assert namespace["pmd"] is pmd
