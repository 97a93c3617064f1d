"""A stored report card still opens: `jaxlm eval` of the run in tests/fixtures/version-2, against itself."""

from pathlib import Path

import pytest

from jaxlm.intervals import Items, compare_rows
from jaxlm.report import card
from jaxlm.report.card_tables import task_cells, text_cells
from jaxlm.storage import read_record

RECORDS = Path(__file__).parents[1] / "fixtures/version-2/records"


def test_a_cards_rows_give_their_figures_and_pair_again():
    rows = read_record(RECORDS / "card.json", "card", card.VERSION)["rows"]
    for row in rows:
        assert Items(**row["items"]).value == pytest.approx(row["against"])
        assert compare_rows(row, row)["verdict"] == row["verdict"] == "not shown"
    assert (text_cells(rows)[0]["Resampled"], task_cells(rows)[0]["Chance"]) == ("10 documents", "50.0%")
