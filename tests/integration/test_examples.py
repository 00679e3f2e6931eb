"""Runs the examples that need no download, with --quick."""

import runpy
import sys

import pytest
from helpers import ROOT
from table_files import read_table

MIN_FIGURE_BYTES = 10_000  # A blank figure compresses to less than this.


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, "--quick", *map(str, arguments)])
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", ["demo", "conditional", "logistic_regression", "almond_laws"])
def test_example_writes_figure(name, tmp_path, monkeypatch):
    run_example(name, monkeypatch, "--output", tmp_path)
    assert (tmp_path / f"{name}.png").stat().st_size > MIN_FIGURE_BYTES


def test_missing_data_file_exits_with_message(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="frey_rawface.mat is not in"):
        run_example("frey_face", monkeypatch, "--data-dir", tmp_path)


def test_read_table_accepts_bom_semicolons_and_blank_rows(tmp_path):
    path = tmp_path / "surg.csv"
    path.write_text("\ufeffS ; N\r\n0; 26\r\n;\r\n14;14\r\n")
    table = read_table(path, ["n", "s"])
    assert table[["n", "s"]].to_numpy().tolist() == [[26, 0], [14, 14]]


def test_read_table_rejects_decimal_comma(tmp_path):
    path = tmp_path / "surg.csv"
    path.write_text("n;s\n26;0,5\n")
    with pytest.raises(ValueError, match="'0,5' in data row 1"):
        read_table(path, ["n", "s"])
