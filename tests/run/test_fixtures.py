"""What earlier releases stored still opens, and gives what they computed."""

import json
import shutil
from pathlib import Path

import pytest

import jaxlm
from jaxlm.prepare import open_store
from jaxlm.report.fertility import FORMAT_VERSION
from jaxlm.run.folder import RunFolder
from jaxlm.run.plan import resumed_plan
from jaxlm.run.stores import reachable_store
from jaxlm.run.text import Text
from jaxlm.storage import read_record

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPECTED = json.loads((FIXTURES / "b4469f6/expected.json").read_text(encoding="utf-8"))
PROBE = EXPECTED["probe"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "b4469f6", tmp_path / "stored"))


def test_each_kind_of_tokenizer_gives_its_ids():
    for name, expected in EXPECTED["tokenizers"].items():
        tokenizer = jaxlm.load_tokenizer(f"tokenizers/{name}")
        assert {"ids": tokenizer.encode(PROBE), "fingerprint": tokenizer.fingerprint} == expected, name


def test_the_store_and_the_report_open():
    tokenizer = jaxlm.load_tokenizer("tokenizers/bpe")
    store = open_store("store", tokenizer)
    lines = map(json.loads, Path("text.jsonl").read_text(encoding="utf-8").splitlines())
    english = {line["text"] for line in lines if line["language"] == "eng_Latn"}
    trained = tokenizer.decode(store.train["eng_Latn"].tokens.tolist())
    assert english - {text for text in english if text in trained} == set(store.validation_texts("eng_Latn"))
    assert len(read_record(Path("report/fertility.json"), "fertility", FORMAT_VERSION)["rows"]) == 4


@pytest.mark.parametrize("name", ["finished", "lora"])
def test_a_run_scores_as_it_did(name):
    (row,) = jaxlm.bits_per_byte(jaxlm.load(name), {"probe": [PROBE]})
    assert row.bits_per_byte == pytest.approx(EXPECTED[name]["bits_per_byte"], rel=1e-5)


def test_the_classifier_predicts_as_it_did():
    (found,) = jaxlm.Classifier.load("classifier").probabilities([PROBE])
    assert found.tolist() == pytest.approx(EXPECTED["classifier"]["probabilities"], abs=1e-5)


@pytest.mark.slow
def test_the_unfinished_run_resumes_to_the_loss_that_its_release_reaches():
    record = Path("unfinished/run.json").read_bytes()
    result = jaxlm.run_config("run.toml", "unfinished")
    assert result["val_loss"] == pytest.approx(EXPECTED["unfinished"]["resumed_val_loss"], rel=1e-6)
    assert Path("unfinished/run.json").read_bytes() == record


def test_an_edited_corpus_is_still_another_run(cli):
    Path("text.jsonl").write_text(Path("text.jsonl").read_text().replace("the", "a"))
    assert "differs in the corpus" in cli("run", "run.toml", "--out", "unfinished")[0]


def test_a_store_that_cannot_be_made_again_offers_a_branch_and_costs_no_result(cli):
    for run in (Path("finished"), Path("unfinished")):
        shutil.rmtree(run / "prepared")
        record = json.loads((run / "run.json").read_text())
        (run / "run.json").write_text(json.dumps(record | {"store": "0" * 16}))
    assert "cannot be made again" in (error := cli("run", "run.toml", "--out", "unfinished")[0])
    assert f"base={Path('unfinished').absolute()}" in error
    stored = json.loads(Path("finished/result.json").read_text())
    assert jaxlm.run_config("run.toml", "finished")["scores"] == stored["scores"]


def test_sweeps_and_runs_compare():
    losses = [
        json.loads(path.read_text())["val_loss"] for path in sorted(Path("sweep").glob("*/result.json"))
    ]
    comparison = jaxlm.compare_runs(["sweep", "lora"])
    assert comparison.groups[0].measures["val_loss"].values == losses
    assert [base.name for base in comparison.bases] == ["base finished"]


@pytest.mark.slow
def test_the_study_and_the_lora_run_are_found_finished():
    logs = {path: path.read_bytes() for path in Path().rglob("metrics.jsonl")}
    scores = json.loads(Path("study/study.json").read_text())["scores"]
    assert "findings" in jaxlm.run_study("study.toml", "study")
    again = json.loads(Path("study/study.json").read_text())["scores"]
    assert [row["bits_per_byte"] for row in again] == pytest.approx([row["bits_per_byte"] for row in scores])
    assert jaxlm.run_config("lora.toml", "lora")["step"] == 4
    assert logs == {path: path.read_bytes() for path in logs}


@pytest.mark.slow
def test_a_run_whose_base_is_gone_goes_on_without_it(cli):
    shutil.rmtree("finished")
    error, output = cli("run", "lora.toml", "--out", "lora", "--json")
    assert (error, json.loads(output)["before"], Path("lora/before.json").exists()) == (None, None, True)


def test_a_corpus_that_is_now_read_otherwise_is_still_the_runs_own():
    Path("texts").mkdir()
    Path("text.jsonl").rename("texts/text.jsonl")
    Path("texts/_once_skipped.txt").write_text("A file that the first release left out.")
    folder = RunFolder("unfinished")
    text = Text(folder.read_record().pin(jaxlm.read_config("run.toml", ["corpus.files=texts"])), "none")
    assert text.contents["corpus"] != folder.read_record().contents["corpus"]
    assert (
        resumed_plan(text, folder, text.contents, None, None).store.fingerprint == folder.read_record().store
    )


def test_a_run_of_the_second_format_is_whole_and_scores_as_it_did():
    folder = RunFolder(shutil.copytree(FIXTURES / "version-2/run", "second"))
    assert folder.checkpoints().latest_whole() == 8
    texts = reachable_store(folder).validation_texts("eng_Latn")
    (row,) = jaxlm.bits_per_byte(jaxlm.load("second"), {"held-out": texts})
    assert row.bits_per_byte == pytest.approx(folder.read_result()["scores"][0]["bits_per_byte"], rel=1e-5)
