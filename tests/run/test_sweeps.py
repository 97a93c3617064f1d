import json
import re
import shutil
import statistics

import pytest

import jaxlm
from jaxlm.errors import UserError
from jaxlm.intervals import compare_rows
from jaxlm.studies.sweep import sweep_cells

GRID = """extends = "tiny.toml"
[sweep]
train.seed = [0, 1]
[sweep.variant.usual]
[sweep.variant.wild]
optimizer.learning_rate = 1e38
"""


def test_a_grid_varies_any_keys_and_an_override_pins_one(project):
    (project / "grid.toml").write_text(GRID)
    cells = sweep_cells("grid.toml", ["sweep.model.width=[8, 32]"])
    assert len(cells) == 8
    assert cells[5].name == "wild,train.seed=0,model.width=32"
    assert (cells[5].config.optimizer.learning_rate, cells[5].config.model.width) == (1e38, 32)
    pinned = sweep_cells("grid.toml", ["train.seed=5"])
    assert [(cell.name, cell.config.train.seed) for cell in pinned] == [("usual", 5), ("wild", 5)]


@pytest.mark.parametrize(
    "overrides",
    [["optimizer.learning_rate=0.5"], ["sweep.tokenizer.vocab_size=[300, 400]", "tokenizer.name=bytes"]],
)
def test_cells_that_an_override_makes_alike_are_refused(project, overrides):
    (project / "grid.toml").write_text(GRID)
    with pytest.raises(UserError, match="have the same settings"):
        sweep_cells("grid.toml", overrides)


def test_any_value_makes_one_plain_folder_name(project):
    names = [
        cell.name for cell in sweep_cells("tiny.toml", ['sweep.corpus.files=["../a/b", "../a-b", ["c"]]'])
    ]
    assert len(set(names)) == 3
    assert all(re.fullmatch(r"corpus\.files=[\w-]+", name) for name in names)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sweep.model.widht=[8]", "model.width"),
        ("sweep.model.width=8", "must list"),
        ("sweep.model.heads=[2, 3]", "heads=3"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(project, override, message):
    with pytest.raises(UserError, match=message):
        sweep_cells("tiny.toml", [override])


@pytest.mark.slow
def test_a_sweep_runs_by_cell_survives_a_failure_skips_what_is_done_and_compares(project, cli):
    (project / "grid.toml").write_text(
        GRID.replace("[sweep.variant.usual]\n", "") + "[sweep.variant.usual]\n"
    )
    (alone,) = json.loads(cli("run", "grid.toml", "--out", "grid", "--cell", 2, "--json")[1])["runs"]
    done = project / "grid/usual,train.seed=0/metrics.jsonl"
    written = done.stat().st_mtime_ns

    error, output = cli("run", "grid.toml", "--out", "grid", "--json")
    runs = json.loads(output)["runs"]
    assert "2 of 4 cells failed" in error
    assert ["not finite" in run.get("error", "") for run in runs] == [True, True, False, False]
    assert (runs[2], done.stat().st_mtime_ns) == (alone, written)
    assert len(list((project / "grid/prepared").glob("store-*"))) == 1
    assert "There is no cell 4" in cli("run", "grid.toml", "--out", "grid", "--cell", 4)[0]

    cli("run", "tiny.toml", "train.batch_size=4", "--out", "<b>big")
    compared = json.loads(cli("compare", "grid", "<b>big", "--json", "--out", "page")[1])
    usual, big = (row for row in compared["rows"] if row["measure"] == "val_loss")
    losses = [run["val_loss"] for run in runs[2:]]
    assert (usual["group"], usual["train.batch_size"], big["train.batch_size"]) == ("usual", 2, 4)
    assert (usual["mean"], usual["deviation"]) == pytest.approx(
        (statistics.mean(losses), statistics.stdev(losses))
    )
    assert (big["deviation"], len(compared["notes"])) == (None, 2)
    assert "&lt;b&gt;big" in (project / "page/comparison.html").read_text()
    assert "val_loss at step 6" in cli("compare", "grid")[1]


@pytest.mark.slow
def test_compare_tells_apart_how_runs_were_computed_and_warns_of_other_text(project, cli):
    jaxlm.run_config("tiny.toml", "plain")
    shutil.copytree("plain", "again")
    assert "again repeats" in jaxlm.compare_runs(["plain", "again"]).notes[0]

    jaxlm.run_config("tiny.toml", "again", ["train.micro_batch_size=1"])
    groups = jaxlm.compare_runs(["plain", "again"]).groups
    assert [group.settings for group in groups] == [{"train.micro_batch_size": size} for size in (None, 1)]

    (project / "other.jsonl").write_text(
        (project / "text.jsonl").read_text().replace('"text": "', '"text": "Oh! ')
    )
    jaxlm.run_config("tiny.toml", "other", ["corpus.files=other.jsonl"])
    compared = jaxlm.compare_runs(["plain", "other"])
    assert compared.groups[1].settings["corpus"].startswith("other.jsonl (")
    assert "held-out text differs" in compared.notes[1]


@pytest.mark.slow
def test_a_sweep_that_is_run_again_with_other_seeds_keeps_the_earlier_ones(project):
    for seed in (0, 1):
        jaxlm.run_sweep("tiny.toml", "grid", [f"sweep.train.seed=[{seed}]"])
    (group,) = jaxlm.compare_runs(["grid"]).groups
    assert sorted(group.runs) == ["train.seed=0", "train.seed=1"]


@pytest.mark.slow
def test_compare_shows_the_base_and_the_paired_change_from_it(finished, cli):
    overrides = ["base=run", "tokenizer=", "evaluate.files=sample", "evaluate.languages=en"]
    result = jaxlm.run_config("tiny.toml", "branch", overrides)
    rows = json.loads(cli("compare", "branch", "--json", "--out", "page")[1])["rows"]
    base, branch = (row for row in rows if "sample" in row["measure"])
    before, after = result["before"]["scores"][-1], result["scores"][-1]
    assert (base["group"], base["mean"]) == ("base run", before["bits_per_byte"])
    assert branch["difference"] == pytest.approx(after["bits_per_byte"] - before["bits_per_byte"])
    assert branch["difference_interval"] == pytest.approx(compare_rows(after, before)["difference_interval"])
    assert "change from base" in cli("compare", "branch")[1]
