"""A stored report card still opens: `jaxlm eval` of the run in tests/fixtures/version-2, against itself."""

from pathlib import Path

import pytest

from jaxlm.intervals import Items, compare_rows
from jaxlm.report import card
from jaxlm.report.card_tables import task_table, text_table
from jaxlm.report.results import Result
from jaxlm.storage import read_record

RECORDS = Path(__file__).parents[1] / "fixtures/version-2/records"


def test_a_cards_rows_give_their_figures_and_pair_again():
    rows = read_record(RECORDS / "card.json", "card", card.VERSION)["rows"]
    for row in rows:
        assert Items(**row["items"]).value == pytest.approx(row["against"])
    assert [compare_rows(row, row)["verdict"] for row in rows[:2]] == ["unchanged", "not shown"]
    results = list(map(Result.of, rows))
    text, task = text_table(results).rows[0], task_table(results).rows[0]
    assert (text["Resampled"], text["Verdict"], task["Chance"]) == ("10 documents", "not shown", "50.0%")
