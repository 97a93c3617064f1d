"""`jaxlm clean`, and languages in preparation."""

import json
from dataclasses import replace

import pyarrow.parquet
import pytest

from jaxlm.corpus import CorpusConfig, load_parallel, read_documents
from jaxlm.errors import UserError
from jaxlm.prepare import PrepareConfig, clean_corpus, write_cleaned
from jaxlm.prepare.parse import Parser
from jaxlm.prepare.scan import Scanner


@pytest.fixture(scope="module")
def stories():
    sample = load_parallel("sample")
    codes = "zho_Hant", "zho_Hans", "eng_Latn", "spa_Latn"
    return {code: [text.replace("\n", " ") for text in sample.documents(code)] for code in codes}


def records_in(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_unlabelled_text_is_identified_by_paragraph_and_kept_by_language(cli, corpus_of, stories, tmp_path):
    mixed = f"{stories['eng_Latn'][1]}\n{stories['zho_Hant'][1]}"
    (file,) = corpus_of([*(own[0] for own in stories.values()), mixed]).files
    _, output = cli("clean", file, "--out", tmp_path / "out.jsonl", "--keep", "zh-TW,es", "--json")
    kept = [("zho_Hant", 0), ("spa_Latn", 0), ("zho_Hant", 1)]
    assert [
        (each["text"], each["language"], each["source"]) for each in records_in(tmp_path / "out.jsonl")
    ] == [(stories[code][number], code, file) for code, number in kept]
    report = json.loads(output)
    assert (report["dropped"], report["warnings"]) == ({"other_language": 3}, [])


def test_keeping_an_absent_language_names_those_found(corpus_of, stories, tmp_path):
    with pytest.raises(UserError, match="The text is in eng_Latn"):
        clean_corpus(corpus_of(stories["eng_Latn"]), PrepareConfig(keep="th"), tmp_path)


def test_text_that_goes_only_for_being_unidentified_is_warned_of(corpus_of, stories, tmp_path):
    corpus = corpus_of([stories["eng_Latn"][0], *(f"Item {letter}" for letter in "abcdef")])
    (warning,) = clean_corpus(corpus, PrepareConfig(keep="en", validation_fraction=0), tmp_path).report[
        "warnings"
    ]
    assert warning.startswith("6 documents went because their language is unsure")
    assert clean_corpus(corpus, PrepareConfig(keep="en,und"), tmp_path).report["dropped"] == {}


def test_a_label_is_never_overruled_but_another_script_is_dropped_or_refused(corpus_of, stories, tmp_path):
    def report(texts, language):
        return clean_corpus(corpus_of(texts, language=language), PrepareConfig(), tmp_path / "c").report

    assert list(report(stories["spa_Latn"], "gl")["languages"]) == ["glg_Latn"]
    strays = [stories["zho_Hans"][0], stories["eng_Latn"][0]]
    assert report(stories["zho_Hant"] + strays, "zh-TW")["dropped"] == {"wrong_script": 2}
    with pytest.raises(UserError, match="Correct the label"):
        report([{"text": text} for text in stories["zho_Hant"][:1] + stories["eng_Latn"]], "zh-TW")


def test_a_stray_guess_joins_the_main_group_and_keeps_its_language(corpus_of, stories, tmp_path):
    cleaned = clean_corpus(corpus_of([*stories["eng_Latn"], "Okay."]), PrepareConfig(), tmp_path)
    assert list(cleaned.report["languages"]) == ["eng_Latn", "und"]
    assert list(cleaned.training_texts()) == ["eng_Latn"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.jsonl.zst", "out.parquet"])
def test_what_is_written_reads_back_the_same(tmp_path, name):
    write_cleaned(CorpusConfig(files="sample"), PrepareConfig(), tmp_path / name, 1)
    before, after = (list(read_documents(CorpusConfig(files=files))) for files in ("sample", tmp_path / name))
    assert [(each.text, each.language) for each in after] == [(each.text, each.language) for each in before]
    assert len({each.article for each in after}) == len({each.article for each in before})
    if name.endswith("parquet"):
        assert set(pyarrow.parquet.read_table(tmp_path / name)["source"].to_pylist()) == {"sample"}


def test_dialogues_are_written_as_dialogues(corpus_of, tmp_path):
    turns = [{"role": role, "content": f"{role} speaks"} for role in ("system", "user", "assistant")]
    other = [*turns[:2], {"role": "assistant", "content": "No."}]
    for records in (
        [{"messages": turns}, {"prompt": "Why?", "response": "So."}],
        [{"prompt": "Why?", "chosen": "So.", "rejected": "No."}, {"chosen": turns, "rejected": other}],
    ):
        corpus, out = corpus_of(records, language="en"), tmp_path / "out.jsonl"
        write_cleaned(corpus, PrepareConfig(), out)
        read_back = [
            replace(each, source=corpus.files[0]) for each in read_documents(CorpusConfig(files=out))
        ]
        assert read_back == list(read_documents(corpus))
    with pytest.raises(UserError, match="only as JSON Lines"):
        write_cleaned(corpus, PrepareConfig(), tmp_path / "out.parquet")


def test_prepare_does_none_of_cleans_work_again(cli, corpus_of, prose, tmp_path, monkeypatch):
    text = [*corpus_of(prose).files, "--cleaned", tmp_path / "cleaned"]
    assert cli("clean", *text, "--out", tmp_path / "out.jsonl")[0] is None
    for step in Parser, Scanner:
        monkeypatch.setattr(step, "__call__", None)
    assert cli("prepare", *text, "-t", "bytes", "--out", tmp_path / "store")[0] is None


def test_the_page_shows_each_step_as_text_and_nothing_that_is_masked(cli, corpus_of, tmp_path):
    texts = ["<b>Write</b> to mei@example.org <blink>now", "0912345678 " + "1 " * 20, "cat", "cat"]
    _, output = cli(
        "clean", *corpus_of(texts).files, "--out", tmp_path / "out.jsonl", "--mask", "email,phone", "--json"
    )
    page = (tmp_path / "out.jsonl.html").read_text(encoding="utf-8")
    assert records_in(tmp_path / "out.jsonl")[0]["text"] == "Write to [EMAIL] <blink>now"
    for shown in "Edited: markup", "Edited: mask", "Dropped: few_letters", "&lt;b&gt;Write", "&lt;blink&gt;":
        assert shown in page
    assert not any(secret in page + output for secret in ("mei@", "0912345678"))


def test_only_its_own_output_is_replaced(cli, corpus_of, tmp_path):
    (file,), out = corpus_of(["cat"]).files, tmp_path / "out.jsonl"
    assert "would replace" in cli("clean", "sample", "--out", file)[0]
    assert "End its name with" in cli("clean", file, "--out", tmp_path / "out.csv")[0]
    assert [cli("clean", file, "--out", out)[0] for _ in range(2)] == [None, None]
    assert "one of the files to clean" in cli("clean", out, "--out", out)[0]
    assert [each["text"] for each in records_in(out)] == ["cat"]
