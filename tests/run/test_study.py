import csv
import json
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import tokenizers

import jaxlm
from jaxlm.errors import UserError
from jaxlm.run.folder import RunFolder
from jaxlm.run.job import Job
from jaxlm.run.pipeline import run_job
from jaxlm.run.start import open_job, start_run
from jaxlm.studies.study.arms import plan_arms
from jaxlm.studies.study.config import read_study
from jaxlm.studies.study.gather import task_rows
from jaxlm.studies.study.parallel import read_parallel, require_round_trip, sentences, swap_words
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
    run_job(Job(config, RunFolder(alone), like=plan))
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
        evaluate.pairs = ["a/pairs.csv", "b/pairs.csv"]
        evaluate.tasks = ["quiz.csv"]
        [study]
        text_bytes = 800
        both_budgets = true
        seeds = [0]
        control = true
        parallel = "sample"
        languages = ["zh-TW"]
        documents = 1
        timed_sentences = 1
        arms.whole = {}
        arms.LoRA = {adapt.lora_rank = 2, replay.share = 0.5}
        [study.arms.extended]
        tokenizer = {extend = "run/tokenizer", vocab_size = "auto", min_count = 2}
        replay.share = 0.25
        adapt.fit_tokens = 200
    """)
    for folder, row in (
        ("a", "The cat jumps {},Zqx zqx zqxzq {}"),
        ("b", "Zqx zqx zqxzq {1},The cat jumps {1}"),
    ):
        Path(folder).mkdir()
        Path(folder, "pairs.csv").write_text("\n".join(["good,bad", *(row.format(n, n) for n in range(10))]))
    Path("quiz.csv").write_text("question,A,B,answer\nThe cat,jumps,zqxzq,A\nA dog,zqxzqx,sleeps,B\n")
    assert cli("run", "adapt.toml", "--out", "study", "--cell", 1)[0] is None
    error, output = cli("run", "adapt.toml", "--out", "study", "--json")
    assert error is None
    whole, lora, extended, control = json.loads(output)["runs"]
    assert lora["learning_parameters"] < whole["learning_parameters"]
    assert lora["step"] == pytest.approx(2 * whole["step"], abs=1)  # replay is not the text
    assert lora["settings"]["optimizer.learning_rate"] > whole["settings"]["optimizer.learning_rate"]
    assert control["settings"] == whole["settings"]
    assert control["val_loss"] != whole["val_loss"]
    assert "Ways to adapt run" in Path("study/index.html").read_text()

    study = json.loads(Path("study/study.json").read_text())
    right = {row["task"]: sum(row["totals"]) for row in study["tasks"] if row["tokenizer"] == "whole"}
    assert right == {"pairs.csv": 10, "pairs.csv (2)": 0, "quiz.csv": 2}

    windows = [
        {row["source"]: row["window"] for row in RunFolder(folder).read_measurement("parallel")["scores"]}
        for folder in ("study/whole,seed=0", "study/extended,seed=0")
    ]
    assert windows[0]["zho_Hant"] == 32 > windows[1]["zho_Hant"]

    # Distillation reads replay too, and the base reads all of it in its own tokens, here bytes.
    (size,) = read_study("adapt.toml")
    _, lora, arm, _ = plan_arms(size, "study", sentences(read_parallel(size.study)))
    assert arm.config(0, "text").adapt.label_tokens == 0  # or it would learn from more text than the others
    sources, fitted = arm.plan.store.train.values(), extended["settings"]["adapt.fit_tokens"]
    token_bytes = sum(each.text_bytes for each in sources) / sum(len(each.tokens) for each in sources)
    distilled = fitted - 32  # one snippet of repeats, which are no text
    assert arm.spent("text", 0) == pytest.approx(0.75 * distilled * token_bytes, rel=0.02)
    in_tokens = 64 * arm.spent("compute", 0) / (arm.spent("compute", 1) - arm.spent("compute", 0))
    forward = distilled * (0.25 + 0.75 * token_bytes) + fitted - distilled
    assert in_tokens == pytest.approx(distilled + forward / 3, rel=0.02)

    # With replay and interpolation too, a branch ends where a run that took every step does.
    branch, alone = lora.folder("study", 0, "compute"), RunFolder("alone")
    assert branch.read_metrics()[0]["step"] > 0 and lora.plan.config.optimizer.interpolation < 1
    job = Job(lora.config(0, "compute"), alone, like=lora.plan)
    start_run(open_job(job))
    alone.write_result(branch.read_result("replay"), "replay")
    run_job(job)
    ours, theirs = (jax.tree.leaves(jaxlm.load(str(each)).params) for each in (branch, alone))
    for left, right in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(left, right, atol=1e-6)


def test_tasks_are_paired_only_where_every_model_was_asked_the_same():
    def finished(arm, asked):
        items = {"totals": [1], "weights": [1], "higher_is_better": True}
        row = {"language": "eng_Latn", "metric": "accuracy", "chance": 0.5}
        rows = [row | {"task": task, "items": items | {"data": data}} for task, data in asked.items()]
        arm = SimpleNamespace(name=arm, size=SimpleNamespace(name="main"))
        return SimpleNamespace(arm=arm, seed=0, where={}, result={"tasks": rows}, parallel={"tasks": []})

    both = {"next-sentence:/data/news/": "a", "true-translation:/data/news/": "b"}
    runs = [
        finished("one", both | {"edited.csv": "c", "new": "d"}),
        finished("two", both | {"edited.csv": "e"}),
    ]
    assert [row["task"] for row in task_rows(runs)] == 2 * ["next-sentence:news"] + 2 * [
        "true-translation:news"
    ]


def test_a_base_may_compose_characters_only_if_every_arm_does(tmp_path):
    (size,) = read_study("study-quick", SMALL)
    arms, parallel = plan_arms(size, str(tmp_path)), read_parallel(size.study)
    parallel = replace(parallel, lines={"ibo_Latn": ["u\u0323lo\u0323"] * len(parallel.document_ids)})

    def composing(arm):
        tokenizer, record = arm.plan.tokenizer.to_hugging_face(), arm.plan.record
        tokenizer.pipeline.normalizer = tokenizers.normalizers.NFC()
        record = record.model_copy(update={"config": record.config.model_copy(update={"base": "a base"})})
        return replace(arm, plan=replace(arm.plan, tokenizer=tokenizer, record=record))

    with pytest.raises(UserError, match="English BPE composes characters"):
        require_round_trip([arms[0], composing(arms[1])], parallel)
    require_round_trip(list(map(composing, arms)), parallel)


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
        (["study.arms.bytes.train.epochs=2"], "sets train.epochs itself"),
        (["study.arms.bytes.evaluate.limit=5"], "All arms are measured alike"),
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
