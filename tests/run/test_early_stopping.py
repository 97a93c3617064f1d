"""A run that overfits is judged, loaded and exported at its best step."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.errors import UserError
from jaxlm.run.folder import RunFolder
from jaxlm.train.validation import has_overfit

SETTINGS = ["base=base", "corpus.files=text.jsonl", "prepare.validation_fraction=0.5", "replay.share=0"]
OVERFITS = [
    *SETTINGS,
    "train.epochs=300",
    "optimizer.learning_rate=0.03",
    "optimizer.warmup_steps=2",
    "model.dropout=0",
]


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = jaxlm.load_parallel("sample", ["tr"]).lines["tur_Latn"][:40]
    Path("text.jsonl").write_text("".join(json.dumps({"text": t, "language": "tr"}) + "\n" for t in lines))
    config = jaxlm.ModelConfig(vocab_size=258, context=32, layers=1, width=32, heads=2)
    params = jaxlm.init_params(config, jax.random.key(0))
    model = jaxlm.LanguageModel(config, params, jaxlm.load_tokenizer("bytes"), (257,))
    jaxlm.export(model, "base")
    return model


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([3, 2, 2.1, 2.2, 2.3], True),
        ([3, 2, 2.1, 2.2], False),
        ([3, 2, 2.3, 2.2, 2.1], False),
        ([3, 2, 2.001, 2.002, 2.003], False),
        ([-1, -2, -1.9, -1.8, -1.7], True),
        ([], False),
    ],
)
def test_only_losses_that_stay_well_above_the_best_and_rise_stop_a_run(losses, expected):
    assert has_overfit(losses) == expected


@pytest.mark.slow
def test_the_best_step_is_shipped_with_its_interpolation_and_the_last_stays(base, cli):
    result, folder = jaxlm.run_config("adapt", "run", OVERFITS), RunFolder("run")
    losses = {line["step"]: line["selection_loss"] for line in folder.read_metrics() if "val_loss" in line}
    assert result["shipped_step"] == min(losses, key=losses.get) < result["step"] == max(losses)
    assert result["stopped_early"] and result["step"] < result["settings"]["train.steps"]

    shipped, best = jaxlm.load("run"), jaxlm.load(f"run/checkpoints/{result['shipped_step']}")
    expected = jax.tree.map(lambda first, trained: 0.3 * first + 0.7 * trained, base.params, best.params)
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-5), shipped.params, expected)
    assert "results" in shipped.card and "results" not in best.card
    assert "results" not in jaxlm.load("run/checkpoints/latest").card

    assert cli("export", "run", "exported")[0] is None
    jax.tree.map(np.testing.assert_array_equal, jaxlm.load("exported").params, shipped.params)
    (row,) = (row for row in result["scores"] if row["corpus"] == "held-out")
    assert len(row["items"]["totals"]) < 20, "the documents that chose the step are not scored"

    assert jaxlm.run_config("adapt", "run", OVERFITS) == result
    assert jaxlm.compare_runs(["run"]).groups[0].measures["val_loss"].values == [result["val_loss"]]
    shutil.rmtree("run/shipped")
    with pytest.raises(UserError, match="checkpoint of its result is gone"):
        jaxlm.load("run")
    assert jaxlm.run_config("adapt", "run", OVERFITS)["scores"] == result["scores"]

    shutil.move(f"run/checkpoints/{result['shipped_step']}", "best")
    again = jaxlm.run_config("adapt", "run", [*OVERFITS, "evaluate.max_bytes=9999"])
    assert (again["shipped_step"], again["scores"]) == (result["shipped_step"], result["scores"])
    shutil.move("best", f"run/checkpoints/{result['shipped_step']}")

    folder.forget_results()  # as if it had been killed at its last step
    jax.tree.map(np.testing.assert_array_equal, jaxlm.load("run").params, best.params)
    shutil.rmtree(f"run/checkpoints/{result['step']}")
    again = jaxlm.run_config("adapt", "run", OVERFITS)
    assert (again["step"], again["scores"]) == (result["step"], result["scores"])

    lora = [*SETTINGS, "base=run", "adapt.lora_rank=1", "train.steps=1", "optimizer.learning_rate=1e-9"]
    jaxlm.run_config("adapt", "next", lora)
    np.testing.assert_array_equal(jaxlm.load("next").params["embedding"], shipped.params["embedding"])


@pytest.mark.slow
def test_one_epoch_ships_its_last_step_and_saves_nothing_on_the_way(base):
    result = jaxlm.run_config("adapt", "run", [*SETTINGS, "train.batch_size=1", "train.validate_every=5"])
    assert result["shipped_step"] == result["step"] > 10 and not result["stopped_early"]
    assert RunFolder("run").checkpoints().steps == [result["step"]]
    assert not any("selection_loss" in line for line in RunFolder("run").read_metrics())
    assert {"Preparing the text", "Scoring the base", "Training"} <= result["stage_seconds"].keys()


@pytest.mark.slow
def test_a_later_stage_inherits_neither_the_dropout_nor_the_lack_of_early_stopping(base):
    often = jaxlm.run_config("adapt", "often", [*SETTINGS, "train.epochs=6"])["settings"]
    assert (often["model.dropout"], often["train.early_stopping"]) == (0.1, True)
    once = jaxlm.run_config("adapt", "once", [*SETTINGS, "base=often", "optimizer.interpolation=1"])[
        "settings"
    ]
    assert (once["model.dropout"], once["train.early_stopping"]) == (0, False)
    branch = [*SETTINGS, "base=once", "optimizer.from_base=true", "train.steps=24"]
    assert jaxlm.run_config("adapt", "branch", branch)["settings"]["train.early_stopping"]
    assert sum("selection_loss" in line for line in RunFolder("branch").read_metrics()) > 2
