import csv
import io

import pytest

from jaxlm.cli.blocks import show
from jaxlm.progress import Terminal
from jaxlm.report.blocks import Table
from jaxlm.report.tables import write_csv, write_latex


def test_formulas_stay_text_in_csv_and_numbers_stay_numbers(tmp_path):
    texts = ["=cmd()", "+1", "-x", "@SUM(A1)", " =1", "\t=1"]
    write_csv(tmp_path / "a.csv", [{"=name": text, "value": -1.5, "note": "貓"} for text in texts])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "value", "note"]
    assert rows == [["'" + text, "-1.5", "貓"] for text in texts]


@pytest.mark.parametrize("width", [40, 60, 80, 200])
def test_a_narrow_terminal_loses_and_folds_no_figure(width):
    figures = {f"Long heading {index}": f"−{index}.25 to +{index}.75" for index in range(7)}
    screen = Terminal(file=io.StringIO(), width=width)
    show(screen, [Table([{"Language": "Chinese (Traditional)"} | figures])])
    assert all(screen.file.getvalue().count(figure) == 1 for figure in figures.values())


def test_commands_stay_text_in_latex(tmp_path):
    write_latex(tmp_path / "a.tex", [{"a_b": "\\input{x} 5%\n&", "n": 1200, "x": None}])
    lines = (tmp_path / "a.tex").read_text().splitlines()
    assert lines[2] == r"a\_b & n & x \\"
    assert lines[4] == r"\textbackslash{}input\{x\} 5\% \& & 1,200 & -- \\"
