"""What a run or a study scores never reaches its training."""

import json
import shutil
from pathlib import Path

import pytest

import jaxlm
from jaxlm.evaluate import EvaluationConfig
from jaxlm.run.folder import RunFolder
from jaxlm.run.plan import new_plan
from jaxlm.run.stores import reachable_store, trained_stores
from jaxlm.run.text import Text
from jaxlm.studies.study.arms import plan_arms
from jaxlm.studies.study.config import read_study
from jaxlm.studies.study.parallel import learnt_from, read_parallel, sentences

SAMPLE = jaxlm.load_parallel("sample").lines
ENGLISH = [line for line in SAMPLE["eng_Latn"] if len(line) > 40]
TRAINING, TEST = ENGLISH[:30], [f"{line} Zzqx zzqx zzqx zzqx." for line in ENGLISH[30:40]]
LEAKY = ["corpus.files=my-text", "corpus.unit=lines", "evaluate.files=my-text/test.txt"]


def write_lines(name, lines):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")


def trained_text(store, tokenizer):
    return "".join(tokenizer.decode(documents.tokens.tolist()) for documents in store.train.values())


def knows_the_test_word(tokenizer):
    return len(tokenizer.encode(" zzqx")) < 4


@pytest.fixture(autouse=True)
def my_text(project):
    write_lines("my-text/train.txt", TRAINING)
    write_lines("my-text/test.txt", TEST)


def test_neither_the_model_nor_the_tokenizer_trains_on_a_file_that_is_scored():
    trained = [*LEAKY, "tokenizer.kind=bpe", "tokenizer.vocab_size=300"]
    plan = new_plan(Text(jaxlm.read_config("tiny.toml", trained), "prepared"))
    assert "zzqx" not in trained_text(plan.store, plan.tokenizer)
    assert plan.store.report["dropped"]["test_text"] == len(TEST)
    assert not knows_the_test_word(plan.tokenizer)
    unscored = new_plan(Text(jaxlm.read_config("tiny.toml", [*trained, "evaluate="]), "prepared"))
    assert knows_the_test_word(unscored.tokenizer)


def test_a_store_that_was_prepared_earlier_is_checked(cli):
    cli("prepare", "my-text", "--unit", "lines", "-t", "bytes", "--out", "store")
    plan = new_plan(Text(jaxlm.read_config("tiny.toml", ["corpus=", "store=store", *LEAKY[2:]]), "prepared"))
    assert "zzqx" in trained_text(jaxlm.prepare.open_store("store", plan.tokenizer), plan.tokenizer)
    assert "zzqx" not in trained_text(plan.store, plan.tokenizer)


@pytest.mark.slow
def test_what_is_removed_is_counted_and_fixed_and_later_overlap_is_left_out(cli):
    error, output = cli("run", "tiny.toml", *LEAKY, "--out", "run")
    assert (error, f"{len(TEST)} document(s) left out" in " ".join(output.split()), "†" in output) == (
        None,
        True,
        False,
    )
    tokens = reachable_store(RunFolder("run")).fingerprint

    shutil.rmtree("run/prepared")
    later = ("run", "tiny.toml", *LEAKY, "evaluate.files=my-text/train.txt", "--out", "run")
    scores = json.loads(cli(*later, "--json")[1])["scores"]
    assert reachable_store(RunFolder("run")).fingerprint == tokens
    (row,) = (row for row in scores if row["trained_on"])
    assert (row["corpus"], row["left_out"]) == ("my-text/train.txt", pytest.approx(0.75, abs=0.1))


@pytest.mark.slow
def test_what_an_ancestor_trained_on_is_left_out_and_a_lost_ancestor_is_unknown(monkeypatch):
    first = ["corpus.files=my-text/train.txt", "corpus.unit=lines", "prepare.validation_fraction=0.01"]
    jaxlm.run_config("tiny.toml", "first", first)
    trained = trained_text(reachable_store(RunFolder("first")), jaxlm.load_tokenizer("bytes"))
    write_lines("mixed.txt", [line for line in TRAINING if line in trained][:10] + ENGLISH[30:40])
    write_lines("fresh.txt", ENGLISH[30:40])
    second = ["base=first", "tokenizer=", "model=", "replay.share=0", "evaluate.files=mixed.txt"]
    result = jaxlm.run_config("tiny.toml", "second", second)
    after, before = ({row["corpus"]: row for row in each["scores"]} for each in (result, result["before"]))
    assert (
        after["mixed.txt"]["bytes"]
        == before["mixed.txt"]["bytes"]
        == len("\n".join(ENGLISH[30:40]).encode()) + 1
    )
    assert after["mixed.txt"]["left_out"] > 0.3 and not result["unchecked"]

    def trained_on(name):
        config = EvaluationConfig(files=f"../{name}")
        return jaxlm.report_card("../second", config)["rows"][0]["trained_on"]

    monkeypatch.chdir("my-text")
    assert (trained_on("mixed.txt"), trained_on("fresh.txt")) == (after["mixed.txt"]["trained_on"], 0)
    shutil.rmtree("../first")
    assert trained_on("mixed.txt") is None


def test_a_teachers_text_is_followed_through_later_stages(finished, monkeypatch):
    def start(name, *settings):
        config = jaxlm.read_config("tiny.toml", ["corpus.files=my-text", "corpus.unit=lines", *settings])
        plan = new_plan(Text(config, f"{name}/prepared"))
        RunFolder(name).start(plan.record, plan.tokenizer)
        return plan.store.fingerprint

    def stores(name):
        return [each and each[0].fingerprint for each in trained_stores(name)]

    teacher = RunFolder(finished).read_record().store
    student = start("student", "objective.name=distill", "objective.teacher=run/checkpoints/6")
    second = start("second", "objective.name=distill", "objective.teacher=student")
    monkeypatch.chdir("my-text")
    assert stores("../second") == [second, student, teacher]
    shutil.rmtree(finished)
    assert stores("../student") == [student, None]


def test_a_study_keeps_its_parallel_text_from_models_tokenizers_and_their_balancing():
    chinese = SAMPLE["zho_Hant"]
    write_lines("text/en.txt", TRAINING + TEST)
    write_lines("text/zh-TW.txt", chinese[:40])
    write_lines("test/en.txt", TEST)
    write_lines("test/zh-TW.txt", chinese[30:40])
    overrides = [
        *(
            "corpus.files=text",
            "corpus.unit=lines",
            "study.parallel=test",
            "study.languages=",
            "study.documents=",
        ),
        "study.tokenizers.parity BPE={kind='parity-bpe', vocab_size=300, balance_on='text'}",
    ]
    others = ["study.tokenizers.English BPE=", "study.tokenizers.mixture BPE=", "study.baseline="]
    (size,) = read_study("study-quick", overrides + others)
    parallel = read_parallel(size.study)
    for arm in plan_arms(size, "study", sentences(parallel)):
        text = trained_text(arm.plan.store, arm.plan.tokenizer)
        assert not any(line in text for line in sentences(parallel))
        assert not knows_the_test_word(arm.plan.tokenizer)
        assert not learnt_from(arm, parallel)
    assert len(list(Path("study/prepared/.cleaned").glob("corpus-*"))) == 1
    assert learnt_from(plan_arms(size, "leaky")[0], parallel)
