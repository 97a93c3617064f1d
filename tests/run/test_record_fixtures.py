"""The small records of tests/fixtures/version-2/records still open, and mean what they did.

`card.json` is of `jaxlm eval` with the run beside them, against itself. The others have made-up figures.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxlm.data import Batch
from jaxlm.data.pairs import with_reference
from jaxlm.intervals import Items, compare_rows
from jaxlm.prepare import TokenizedDocuments
from jaxlm.report import card
from jaxlm.report.card_tables import task_cells, text_cells
from jaxlm.run.divergence import read_labels
from jaxlm.run.folder import RunFolder
from jaxlm.run.preferences import REFERENCE
from jaxlm.run.rate import RATE_SEARCH
from jaxlm.run.replay import REPLAY
from jaxlm.storage import read_record

RECORDS = Path(__file__).parents[1] / "fixtures/version-2/records"
PAIR = Batch(*np.array([[1, 2, 1, 2], [2, 3, 2, 4], [0, 1, 0, 1], [1, 1, 2, 2], [0, 1, 0, 1]])[:, None])


@pytest.fixture
def folder(tmp_path):
    return RunFolder(shutil.copytree(RECORDS, tmp_path / "run"))


def test_a_cards_rows_give_their_figures_and_pair_again():
    rows = read_record(RECORDS / "card.json", "card", card.VERSION)["rows"]
    for row in rows:
        assert Items(**row["items"]).value == pytest.approx(row["against"])
        assert compare_rows(row, row)["verdict"] == row["verdict"] == "not shown"
    assert (text_cells(rows)[0]["Resampled"], task_cells(rows)[0]["Chance"]) == ("10 documents", "50.0%")


def test_the_replay_and_the_rate_search_open(folder):
    assert folder.read_result(REPLAY)["samples"] == [["The cat sleeps.", True], ["小貓在", False]]
    search = folder.read_result(RATE_SEARCH)
    assert search["learning_rate"] == 0.003
    assert [trial["val_loss"] for trial in search["trials"]] == [2.5, 2.25, None]


def test_the_labels_of_the_replay_open_for_their_own_tokens_alone(folder):
    def labels_for(ids):
        return read_labels(folder, TokenizedDocuments.from_lists([ids]))

    assert labels_for([1, 2, 3]).tolist() == [[2, 4], [3, 3], [1, 1]]
    assert labels_for([1, 2, 4]) is None


def test_stored_reference_scores_are_found_by_their_replies(folder):
    stored = folder.read_result(REFERENCE)["log_probs"]
    assert with_reference(PAIR, stored).reference.tolist() == [[-1.5, -2.5]]
