import csv
import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.run.folder import RunFolder
from jaxlm.run.pipeline import Run
from jaxlm.studies.study.arms import plan_arms
from jaxlm.studies.study.config import read_study
from jaxlm.studies.study.parallel import swap_words
from jaxlm.studies.study.pipeline import cell_order

SMALL = [
    *("study.tokenizers.mixture BPE=", "study.tokenizers.parity BPE=", "study.languages=[zh-TW]"),
    *("study.text_bytes=3e4", "study.documents=2", "study.timed_sentences=1", "model.width=16"),
]


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_study_grows_in_pieces_and_reports_what_its_models_measure(tmp_path, cli):
    settings = [*SMALL, "study.both_budgets=true", "study.first_rate=0.01", "model.dropout=0.1"]
    settings += ["optimizer.learning_rate=auto", "optimizer.schedule=wsd"]
    command = ("run", "study-quick", *settings, "--out", tmp_path, "--json")
    (first,) = json.loads(cli(*command, "study.seeds=[0]", "--cell", 0)[1])["runs"]
    assert "No seed is finished" in cli(*command, "--so-far")[0]
    cli(*command, "--cell", 1)
    assert "2 of its cells are not counted" in cli(*command, "--so-far")[1]
    error, output = cli(*command)
    runs, study = json.loads(output)["runs"], json.loads((tmp_path / "study.json").read_text())
    assert (error, len(runs), runs[0], study["cells_left"]) == (None, 4, first, 0)

    arms = {(arm["tokenizer"], arm["budget"]): arm for arm in study["arms"]}
    assert [arms[name, "text"]["text_bytes"] for name in ("bytes", "English BPE")] == pytest.approx(
        [3e4] * 2, rel=0.02
    )
    assert arms["bytes", "compute"]["flops"] == pytest.approx(arms["English BPE", "text"]["flops"], rel=0.02)
    assert runs[0]["rate_search"] == runs[2]["rate_search"] != runs[1]["rate_search"]

    stories = jaxlm.load_parallel("sample").documents("zho_Hant")[::6]
    scores = [jaxlm.bits_per_byte(jaxlm.load(run["run_dir"]), {"zh": stories})[0] for run in runs[::2]]
    bits = [score.loss * score.tokens / math.log(2) / 20 for score in scores]
    rows = read_rows(tmp_path / "study.csv")
    row = next(row for row in rows if (row["language"], row["tokenizer"]) == ("zho_Hant", "bytes"))
    assert float(row["bits_per_sentence"]) == pytest.approx(sum(bits) / 2, rel=1e-4)
    tokens = len("".join(stories).replace("\n", "").encode()) / 20
    assert float(row["kv_bytes_per_sentence"]) == pytest.approx(tokens * 2 * 16 * 4)
    assert "publish no figure" in (tmp_path / "index.html").read_text()

    # A branch skips its first steps, and still ends where an ordinary run of its config does.
    shorter = min(("text", "compute"), key=lambda budget: arms["bytes", budget]["steps"])
    branch = RunFolder(tmp_path / ("bytes,seed=1" + ",equal=compute" * (shorter == "compute")))
    assert branch.read_metrics()[0]["step"] > 0
    rate = f"optimizer.learning_rate={runs[0]['rate_search']['learning_rate']}"
    alone = tmp_path / "alone"
    plan = plan_arms(read_study("study-quick", settings)[0], str(tmp_path))[0].plan
    config = jaxlm.read_config(branch.read_record().config, [rate])
    Run(config, RunFolder(alone), like=plan).complete()
    ours, theirs = (jax.tree.leaves(jaxlm.load(str(each)).params) for each in (branch, alone))
    for left, right in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(left, right, atol=1e-4)


@pytest.mark.slow
def test_a_study_compares_ways_to_adapt_a_base(finished, cli):
    Path("adapt.toml").write_text("""
        base = "run"
        corpus.files = "sample"
        data.length = 32
        train.batch_size = 2
        replay.share = 0
        [study]
        text_bytes = 800
        seeds = [0]
        control = true
        parallel = "sample"
        languages = ["zh-TW"]
        documents = 1
        timed_sentences = 1
        arms.whole = {}
        arms.LoRA = {adapt.lora_rank = 2, replay.share = 0.5}
    """)
    assert cli("run", "adapt.toml", "--out", "study", "--cell", 1)[0] is None
    error, output = cli("run", "adapt.toml", "--out", "study", "--json")
    assert error is None
    whole, lora, control = json.loads(output)["runs"]
    assert lora["learning_parameters"] < whole["learning_parameters"]
    assert lora["step"] == pytest.approx(2 * whole["step"], abs=1)  # replay is not the text
    assert lora["settings"]["optimizer.learning_rate"] > whole["settings"]["optimizer.learning_rate"]
    assert control["settings"] == whole["settings"]
    assert control["val_loss"] != whole["val_loss"]
    assert "Ways to adapt run" in Path("study/index.html").read_text()


def test_a_budget_of_compute_is_equal_in_compute_and_not_in_text(tmp_path):
    (size,) = read_study("study-quick", [*SMALL[:2], "model.width=16", "study.flops=2e10"])
    by_bytes, by_bpe = (arm.spending("compute") for arm in plan_arms(size, str(tmp_path)))
    assert [by_bytes["flops"], by_bpe["flops"]] == pytest.approx([2e10, 2e10], rel=0.01)
    assert by_bytes["tokens"] > by_bpe["tokens"]


def test_the_first_seeds_of_every_size_come_before_more_seeds():
    sizes = ["study.sizes.small={model.width=8, study.seeds=[0, 1]}", "study.seeds=[0, 1, 2, 3, 4]"]
    order = cell_order(read_study("study-quick", [*SMALL, *sizes, "study.control=true"]))
    rounds = [(size, seed) for arm, size, seed in order.values() if arm == "bytes"]
    assert rounds == [*(("main", seed) for seed in range(4)), ("small", 0), ("small", 1), ("main", 4)]
    assert [name for name in order if "control" in name] == [f"control,seed={seed}" for seed in range(5)]


@pytest.mark.parametrize(
    ("line", "swapped"),
    [
        ("The cat sat on mats.", "The cat on sat mats."),
        ("小貓跳上沙發。", "小貓跳沙上發。"),
        ("वह किताब पढ़ती", "वह पढ़ती किताब"),
        ("Go, go, go!", None),
    ],
)
def test_a_pair_swaps_whole_words(line, swapped):
    assert swap_words(line) == swapped


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["study.tokenizers.words={kind='word', vocab_size=50}", "study.text_bytes=1e6"], "words loses text"),
        (["study.flops=1e9"], "give one budget"),
        (["train.steps=5"], "sets train.steps itself"),
        (["study.arms.bytes.train.seed=5"], "sets train.seed itself"),
        (["tokenizer.vocab_size=4096"], "sets tokenizer itself"),
        (["data.weigh_by=tokens"], "sets data.weigh_by itself"),
        (["study.baseline=nothing"], "baseline must be one of"),
        (["study.seeds=[1, 1]"], "each seed once"),
        (["study.sizes.large.study.flops=1e9"], "another kind of budget"),
        (["study.sizes.large.study.parallel=x"], "may set only"),
        (["study.sizes.large.model.widht=8"], "at the size large: Unknown key model.widht"),
    ],
)
def test_a_study_that_would_mislead_is_refused_before_training(tmp_path, cli, overrides, message):
    assert message in cli("run", "study-quick", *SMALL, *overrides, "--out", tmp_path)[0]
    assert not list(tmp_path.glob("*/run.json"))
