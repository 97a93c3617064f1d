import json
import shutil
import sys
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm

EXAMPLE = Path(__file__).parents[2] / "experiments" / "template" / "gated_attention.py"


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def curve(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line.get("loss"), line.get("val_loss")) for line in lines]


def interrupt_after_step_6(folder):
    shutil.rmtree(folder / "checkpoints" / "10")
    (folder / "result.json").unlink()


def assert_same_weights(first, second, **options):
    jax.tree.map(
        np.testing.assert_array_equal, *(jaxlm.load(run, **options).params for run in (first, second))
    )


@pytest.mark.slow
def test_a_run_learns_and_its_folder_alone_serves_generation_and_evaluation(project, cli):
    error, output = cli(
        "run", "tiny.toml", "tokenizer.kind=bpe", "tokenizer.vocab_size=270", "--out", "run", "--json"
    )
    result = json.loads(output)
    assert (error, result["step"], result["run_dir"]) == (None, 10, str(project / "run"))
    assert result["val_loss"] < result["first_val_loss"]
    assert [row["source"] for row in result["scores"]] == ["eng_Latn", "zho_Hant"]
    assert tomllib.loads((project / "run/config.toml").read_text())["model"]["vocab_size"] == 270
    assert json.loads((project / "run/run.json").read_text())["versions"]["jax"] == jax.__version__
    assert (project / "run/loss.png").read_bytes().startswith(b"\x89PNG")

    (project / "run").rename("moved")
    shutil.rmtree(project / "moved/prepared")
    (project / "text.jsonl").unlink()
    (project / "cat.txt").write_text("小貓")
    completions = json.loads(cli("generate", "moved", "The", "小", "--max-new-tokens", 3, "--json")[1])[
        "completions"
    ]
    assert [(len(each["ids"]), each["finish_reason"]) for each in completions] == [(3, "length")] * 2
    (row,) = json.loads(cli("eval", "moved", "cat.txt", "--json")[1])["rows"]
    assert (row["source"], row["bytes"]) == ("cat.txt", 6)
    assert row["bits_per_byte"] == pytest.approx(row["loss"] * row["tokens"] / np.log(2) / 6)
    assert "context holds 32" in cli("generate", "moved", "猫" * 40)[0]


@pytest.mark.slow
def test_ten_steps_equal_six_a_restart_and_four_with_dropout_across_epochs(project):
    whole = jaxlm.run_config("tiny.toml", "whole")
    assert min(source["epochs"] for source in whole["sources"]) * 0.4 > 1
    shutil.copytree("whole", "resumed")
    interrupt_after_step_6(project / "resumed")
    resumed = jaxlm.run_config("resumed/config.toml", "resumed")
    assert_same_weights("whole", "resumed")
    assert curve(project / "resumed") == curve(project / "whole")
    assert resumed["scores"] == whole["scores"]


@pytest.mark.usefixtures("finished")
def test_mistakes_give_one_line_and_leave_a_finished_run_untouched(project, cli):
    finished = jaxlm.run_config("tiny.toml", "run")
    before = files(project / "run")
    (project / "empty.txt").touch()
    (project / "big5.txt").write_bytes("小貓跳上沙發".encode("cp950"))
    (project / "other.jsonl").write_text((project / "text.jsonl").read_text().replace("cat", "rat"))
    for override, message in {
        "train.seed=1": "train.seed (0 there, 1 here)",
        "train.steps=20": "train.steps",
        "train.batch_size=4": "train.batch_size",
        "model.width=32": "model.width",
        "optimizer.learning_rate=0.5": "optimizer.learning_rate",
        "data.stride=3": "data.stride",
        "prepare.clean=false": "prepare.clean",
        "tokenizer.kind=char": "the tokenizer",
        "corpus.files=other.jsonl": "the corpus",
        "corpus.files=missing.txt": "missing.txt",
        "evaluate.files=empty.txt": "empty.txt is empty",
        "evaluate.files=big5.txt": "cp950",
        "model.layers=0": "Bad model.layers",
    }.items():
        error, output = cli("run", "tiny.toml", override, "--out", "run")
        assert message in error
        assert ("\n" not in error, output, files(project / "run")) == (True, "", before)

    (project / "text.jsonl").rename("renamed.jsonl")
    harmless = ["corpus.files=renamed.jsonl", "train.log_every=5", "train.micro_batch_size=1"]
    assert jaxlm.run_config("tiny.toml", "run", harmless) == finished


@pytest.mark.parametrize(("content", "message"), [(b"", "is empty"), ("貓".encode("cp950"), "cp950")])
def test_a_bad_corpus_does_not_spoil_the_folder_for_the_mended_one(project, cli, content, message):
    (project / "bad.txt").write_bytes(content)
    assert message in cli("run", "tiny.toml", "corpus.files=bad.txt", "--out", "run")[0]
    assert cli("run", "tiny.toml", "--out", "run")[0] is None


def test_a_folder_of_other_files_is_not_taken(project, cli):
    before = files(project)
    assert "is not a run" in cli("run", "tiny.toml", "--out", ".")[0]
    assert files(project) == before


@pytest.mark.slow
def test_a_prepared_store_trains_like_its_corpus(project, cli):
    cli(
        "prepare", "text.jsonl", "-t", "bytes", "--no-filter", "--validation-fraction", 0.25, "--out", "store"
    )
    stored = jaxlm.run_config("tiny.toml", "stored", ["corpus=", "store=store"])
    assert stored["val_loss"] == jaxlm.run_config("tiny.toml", "direct")["val_loss"]


@pytest.mark.slow
def test_an_attention_variant_of_ones_own_trains_resumes_and_generates(project, cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copy(EXAMPLE, project)
    named = ["model.attention=gated_attention:GatedAttention"]
    jaxlm.run_config("tiny.toml", "whole", named)
    shutil.copytree("whole", "resumed")
    interrupt_after_step_6(project / "resumed")
    jaxlm.run_config("tiny.toml", "resumed", named)
    assert_same_weights("whole", "resumed", trust_code=True)

    assert "--trust-code" in cli("generate", "resumed", "The")[0]
    output = cli("generate", "resumed", "The", "--max-new-tokens", 4, "--trust-code", "--json")[1]
    model = jaxlm.load("resumed", trust_code=True)
    ids, new = model.encode_prompt("The"), json.loads(output)["completions"][0]["ids"]
    logits, _ = jaxlm.forward(model.config, model.params, np.array([ids + new]))
    assert logits[0, len(ids) - 1 : -1].argmax(axis=-1).tolist() == new
    assert np.abs(model.params["layer_0"]["attention"]["gate_weights"]).max() > 0


@pytest.mark.slow
def test_a_block_loss_optimiser_and_evaluation_of_ones_own_are_used(project, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (project / "my_pieces.py").write_text(
        """
import optax
from flax import linen as nn
from jaxlm.model import Block, cross_entropy

class ScaledBlock(Block):
    @nn.compact
    def __call__(self, x, positions, mask, cache):
        return super().__call__(x * self.param("gain", nn.initializers.ones, ()), positions, mask, cache)

def shifted_loss(config, params, batch, key):
    total, count = cross_entropy(config, params, batch, key)
    return total + 100 * count, count

def stand_still(config, schedule):
    return optax.set_to_zero()

def gain(model):
    return float(model.params["layer_0"]["gain"])
"""
    )
    parts = {"model.block": "ScaledBlock", "train.loss": "shifted_loss", "optimizer.name": "stand_still"}
    overrides = [f"{key}=my_pieces:{name}" for key, name in (parts | {"evaluate.custom": "gain"}).items()]
    result = jaxlm.run_config("tiny.toml", "run", overrides)
    assert result["val_loss"] == result["first_val_loss"] > 100
    assert result["custom"] == {"my_pieces:gain": 1.0}


@pytest.mark.slow
def test_a_branch_with_the_optimisers_state_equals_a_run_that_was_planned_so(project, cli):
    stable = ["optimizer.schedule=wsd", "optimizer.decay_fraction=0.25"]
    jaxlm.run_config("tiny.toml", "trunk", [*stable, "train.steps=20", "train.keep_every=6"])
    jaxlm.run_config("tiny.toml", "planned", stable)
    branch = [*stable, "base=trunk/checkpoints/6", "tokenizer=", "optimizer.from_base=true"]
    result = jaxlm.run_config("tiny.toml", "branch", [*branch, "evaluate.max_bytes=100"])
    assert_same_weights("branch", "planned")
    assert result["first_val_loss"] == next(
        val for step, _, val in curve(project / "trunk") if step == 6 and val
    )
    for override, message in {
        "train.steps=6": "count on from 6",
        "adapt.lora_rank=1": "depends on that",
    }.items():
        assert message in cli("run", "tiny.toml", *branch, override, "--out", "other")[0]
