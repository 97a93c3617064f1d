"""A study's report, from stored results: committed ones, and made-up ones whose truth is known."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxlm.report.study import VERSION
from jaxlm.report.study_results import AVERAGE, StudyResults
from jaxlm.report.study_summary import cautions, conclusion
from jaxlm.report.study_tasks import compare_tasks
from jaxlm.storage import read_record, write_record

COMMITTED = Path(__file__).parents[2] / "experiments/tokenizer_study"
FIXTURES = Path(__file__).parents[1] / "fixtures"
LANGUAGES, DOCUMENTS = ("eng_Latn", "zho_Hant"), 30
CHANGES = {"main": {"fades": -0.1, "grows": 0.1}, "small": {"fades": -0.2, "grows": 0.02}}


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def made_up(seeds=range(4), changes=CHANGES):
    """Two arms whose changes are `CHANGES`, a control, a task that they can do and one that they cannot."""
    rng, study = (
        np.random.default_rng(0),
        read_record(FIXTURES / "b4469f6/study/study.json", "study", VERSION),
    )
    lengths, (arm, cost, score) = (
        rng.uniform(500, 2000, DOCUMENTS),
        (study[key][0] for key in ("arms", "costs", "scores")),
    )
    names = ("bytes", "fades", "grows", "control")
    study |= {"control": "control", "arms": [], "scores": [], "tasks": []}
    study["costs"] = [cost | {"tokenizer": name, "language": each} for name in names for each in LANGUAGES]
    for size, parameters in ("main", 40_000), ("small", 10_000):
        for name in names[: 4 if size == "main" else 3]:
            where = {"tokenizer": name, "size": size, "budget": "text"}
            study["arms"].append(arm | where | {"parameters": parameters})
            for seed in seeds:
                for language in LANGUAGES:
                    noise = rng.normal(0, 0.003) + rng.normal(0, 0.01, DOCUMENTS)
                    bits = (lengths * (1 + changes[size].get(name, 0) + noise)).tolist()
                    found = {"seed": seed, "corpus": "parallel", "language": language, "bits": bits}
                    study["scores"].append(score | where | found)
                for task, share in ("easy", 0.95 if name == "fades" else 0.7), ("hard", 0.5):
                    row = {"seed": seed, "task": task, "language": None, "metric": "accuracy", "chance": 0.5}
                    row |= {"higher_is_better": True, "trained_on": False, "weights": [100] * DOCUMENTS}
                    study["tasks"].append(
                        where | row | {"totals": rng.binomial(100, share, DOCUMENTS).tolist()}
                    )
    return study


def test_known_changes_trends_and_tasks_are_found_and_the_control_is_not():
    results = StudyResults(made_up())
    for arm, change, verdict in (
        ("fades", -0.1, "better"),
        ("grows", 0.1, "worse"),
        ("control", 0, "not shown"),
    ):
        for language in (*LANGUAGES, AVERAGE):
            tested = results.main.changes[arm, language]
            assert tested.estimate.value == pytest.approx(change, abs=0.01)
            is_small = abs(tested.estimate.value) + tested.estimate.margin() <= 0.01
            assert tested.verdict == ("unchanged" if is_small else verdict)
    assert results.main.changes["control", AVERAGE].verdict == "unchanged"
    assert results.trends["fades", AVERAGE].estimate.value == pytest.approx(0.05, abs=0.005)
    assert [results.gap_with_size(arm, AVERAGE) for arm in ("fades", "grows")] == ["shrinks", "grows"]
    tasks = compare_tasks(results.main)
    assert tasks.at_chance == ["hard"]
    assert [row["against_baseline"] for row in tasks.rows] == [
        "baseline",
        "better",
        "not shown",
        "not shown",
    ]
    assert "fades gives the best model" in conclusion(results.main)
    assert "control" not in " ".join(cautions(results, tasks))


def page_text(study):
    results = StudyResults(study)
    return " ".join([conclusion(results.main), *cautions(results, compare_tasks(results.main))])


def alter(study, kind, arm, key, change):
    for row in study[kind]:
        if row["tokenizer"] == arm:
            row[key] = change(row)


@pytest.mark.parametrize(
    ("small", "main", "gap"),
    [(-0.2, 0.003, "shrinks"), (-0.003, 0.2, "grows"), (-0.1, 0.1, "reverses"), (0.1, -0.1, "reverses")],
)
def test_a_gap_reverses_only_if_both_signs_are_shown(small, main, gap):
    results = StudyResults(made_up(changes={"small": {"fades": small}, "main": {"fades": main}}))
    assert results.gap_with_size("fades", AVERAGE) == gap


def test_a_gap_of_unknown_sign_has_only_a_direction():
    study = made_up()
    alter(study, "scores", "fades", "bits", lambda row: np.add(row["bits"], 400 * (-1) ** row["seed"]))
    assert StudyResults(study).gap_with_size("fades", AVERAGE) == "worsens"


def test_the_best_arm_must_beat_a_noisy_one_further_back():
    study = made_up()
    alter(study, "scores", "grows", "bits", lambda row: np.add(row["bits"], 400 * (-1) ** row["seed"]))
    assert re.search("no tokenizer clearly gives the best model.* against grows", page_text(study))


def test_a_control_that_differs_on_a_task_is_reported():
    study = made_up()
    alter(study, "tasks", "control", "totals", lambda row: np.add(row["totals"], 20))
    assert "distrust the verdicts: easy" in page_text(study)


def test_a_few_items_that_move_alike_show_nothing():
    study = made_up()
    for row in study["tasks"]:
        row |= {"totals": [row["tokenizer"] == "fades"] * 2, "weights": [1, 1]}
    tasks = compare_tasks(StudyResults(study).main)
    assert (tasks.rows, tasks.at_chance[0]) == ([], "easy (too few items to tell)")


def test_scores_of_other_text_are_cautioned_against():
    study = made_up()
    study["scores"] += [row | {"corpus": "held-out"} for row in study["scores"]]
    assert "compare" not in page_text(study)
    alter(study, "scores", "fades", "bytes", lambda row: row["bytes"] + 1)
    alter(study, "tasks", "fades", "lossy", lambda row: row["task"] == "easy")
    assert re.search("loses text.*: easy.*held-out text differs.*English", page_text(study))


def test_one_seed_is_called_untested(tmp_path, cli):
    write_record(tmp_path / "study.json", "study", VERSION, made_up(seeds=[0]))
    output = cli("report", tmp_path)[1]
    for text in output, *((tmp_path / name).read_text() for name in ("index.html", "study.csv")):
        assert "untested" in text
        assert not re.search("†|not shown,", text, re.IGNORECASE)


@pytest.mark.slow
def test_names_stay_text(tmp_path, cli):
    write_record(
        tmp_path / "study.json",
        "study",
        VERSION,
        json.loads(json.dumps(made_up()).replace('"fades"', '"=<script>$x"')),
    )
    assert cli("report", tmp_path)[0] is None
    assert "=<script>" not in (tmp_path / "index.html").read_text()
    assert read_rows(tmp_path / "study-sizes.csv")[0]["tokenizer"] == "'=<script>$x"


@pytest.mark.slow
def test_the_committed_tables_are_rebuilt_from_the_committed_results(tmp_path, cli):
    shutil.copy(COMMITTED / "study.json", tmp_path)
    assert cli("report", tmp_path)[0] is None
    assert read_rows(tmp_path / "study.csv") == read_rows(COMMITTED / "study.csv")
    assert (tmp_path / "study.tex").read_text() == (COMMITTED / "study.tex").read_text()
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


def test_the_first_format_gives_the_figures_that_it_gave():
    folder = FIXTURES / "b4469f6/study"
    results = StudyResults(read_record(folder / "study.json", "study", VERSION))
    for row, old in zip(results.rows(), read_rows(folder / "study.csv"), strict=True):
        for key in ("bits_per_sentence", "held_out_bits_per_byte", "change", "premium"):
            assert row[key] == pytest.approx(float(old[key]), rel=1e-5)
    assert "only the seeds" in cautions(results, compare_tasks(results.main))[-1]


def test_the_second_format_opens():
    results = StudyResults(read_record(FIXTURES / "version-2/records/study.json", "study", VERSION))
    assert [(each.size, each.budget) for each in results.panels] == [
        ("main", "text"),
        ("main", "compute"),
        ("small", "text"),
    ]
    spread = results.main.bits_per_byte("parallel", "parity BPE", "zho_Hant")
    size = next(
        row["bytes"]
        for row in results.stored["scores"]
        if (row["corpus"], row["language"]) == ("parallel", "zho_Hant")
    )
    assert results.main.bits("parity BPE", "zho_Hant").sum(axis=1) / size == pytest.approx(
        spread.values, rel=1e-4
    )


def test_a_report_replaces_no_page_of_the_users(tmp_path, cli):
    shutil.copy(COMMITTED / "study.json", tmp_path)
    (tmp_path / "index.html").write_text("my home page")
    assert "would replace" in cli("report", tmp_path)[0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index.html", "study.json"]
