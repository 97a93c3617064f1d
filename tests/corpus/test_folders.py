"""Folders as people have them: mixed encodings, misleading names, and jaxlm's own output."""

import json

import pytest

from jaxlm.corpus import (
    CorpusConfig,
    UnalignedCorpus,
    corpus_fingerprint,
    list_files,
    load_corpus,
    load_parallel,
    read_documents,
    read_records,
)
from jaxlm.errors import UserError

SAMPLE = load_parallel("sample")
ENGLISH, TRADITIONAL, SIMPLIFIED = (SAMPLE.documents(name)[0] for name in ("en", "zh-TW", "zh-CN"))


def read(files, **settings):
    return list(read_documents(CorpusConfig.parse({"files": files, **settings})))


def test_an_entry_has_its_own_settings(save):
    folder = save({"a.txt": ENGLISH, "b.txt": TRADITIONAL.encode("cp950"), "c.jsonl": '{"body": "A cat"}'})
    big5 = f"{{path='{folder}/b.txt',encoding='cp950',language='Taiwan Chinese'}}"
    config = CorpusConfig(files=[folder, big5, {"path": folder / "c.jsonl", "text_field": "body"}])
    assert [(each.text, each.language) for each in read_documents(config)] == [
        (ENGLISH, "und"),
        (TRADITIONAL, "zho_Hant"),
        ("A cat", "und"),
    ]
    assert CorpusConfig.parse(json.loads(config.model_dump_json())) == config
    assert corpus_fingerprint(config) != corpus_fingerprint(CorpusConfig(files=config.files))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"path": "a", "group_by": "file"}, "its own group_by"),
        ({"unit": "lines"}, "needs a path"),
        ({"path": "a", "encoding": "big6"}, "big6"),
    ],
)
def test_a_wrong_entry_is_refused(entry, cause):
    with pytest.raises(UserError, match=cause):
        CorpusConfig.parse({"files": [entry]})


@pytest.mark.parametrize("reader", [read, load_corpus])
def test_every_unreadable_file_is_listed_at_once(save, reader):
    bad = {"a.txt": TRADITIONAL.encode("cp950"), "c.docx": b"no zip", "d.csv": "text\né".encode("cp1252")}
    with pytest.raises(UserError) as error:
        reader(save(bad | {"b.txt": ENGLISH}))
    title, *lines = str(error.value).split("\n")
    assert title == "3 files cannot be read:"
    assert all(name in line for name, line in zip(bad, lines, strict=True))


def test_endings_keep_a_corpus_as_it_was(save):
    folder = save({"a.txt": ENGLISH, "b.txt": TRADITIONAL})
    before = corpus_fingerprint(CorpusConfig(files=folder))
    save({"notes.md": "# Notes", "en.html": "<p>A page</p>"})
    assert corpus_fingerprint(CorpusConfig(files=folder, endings=["txt", "jsonl"])) == before
    assert corpus_fingerprint(CorpusConfig(files=folder)) != before


def test_a_run_inside_the_corpus_is_not_read(save):
    run = {"runs/a/run.json": "{}", "runs/a/report/index.html": "<p>Loss</p>", "runs/a/metrics.jsonl": "{}"}
    folder = save({"a.txt": ENGLISH} | run)
    listing = list_files(CorpusConfig(files=folder))
    assert ([file.in_folder for file in listing.files], listing.skipped) == (
        ["a.txt"],
        {f"{folder}/runs/a": "made by jaxlm"},
    )


@pytest.mark.parametrize("name", ["e/notes.txt", "u/notes.txt", "part_e.txt", "é/a.txt"])
def test_a_letter_is_no_language(save, name):
    assert [each.language for each in read(save({name: "A cat"}))] == ["und"]


@pytest.mark.parametrize("reader", [read, load_corpus])
@pytest.mark.parametrize(
    "files",
    [
        {"en.txt": ENGLISH, "tw.txt": TRADITIONAL},
        {"tw.jsonl": json.dumps({"text": TRADITIONAL})},
        {
            "a.csv": "en,kr\nChildren play under the trees.,아이들이 나무 아래에서 놉니다.\n"
            "We meet.,우리는 내일 만납니다."
        },
        {"zh-TW.txt": SIMPLIFIED},
    ],
)
def test_a_label_that_the_script_contradicts_is_refused(save, reader, files):
    with pytest.raises(UserError, match=r"is labelled (tw|kr\w*|kau_Latn|zh-TW), .* but its script is"):
        reader(save(files))


def test_bare_chinese_gives_each_record_its_own_script(save):
    path = save(
        {"a.jsonl": "\n".join(json.dumps({"text": text}) for text in [TRADITIONAL] * 3 + [SIMPLIFIED])}
    )
    assert [each.language for each in read(path, language="zh")] == ["zho_Hant"] * 3 + ["zho_Hans"]


def test_unlabelled_files_are_identified_and_not_taken_for_translations(save):
    posts = SAMPLE.documents("en") + SAMPLE.documents("th")
    corpus = load_corpus(save({f"post{number}.txt": text for number, text in enumerate(posts)}))
    assert isinstance(corpus, UnalignedCorpus)
    assert {name: sorted(lines) for name, lines in corpus.lines.items()} == {
        name: sorted(SAMPLE.lines[name]) for name in ("eng_Latn", "tha_Thai")
    }


@pytest.mark.parametrize("separator", ["\n\n", "\n", " ", ""])
def test_a_long_file_is_cleaned_in_pieces(save, monkeypatch, separator):
    for module in "formats.text", "records":
        monkeypatch.setattr(f"jaxlm.corpus.{module}.PIECE_CHARACTERS", 1000)
    text = separator.join(f"word{number}" for number in range(2000))
    config = CorpusConfig(files=save({"a.txt": text}), max_document_characters=2000)
    pieces = list(read_records(list_files(config).files[0], config, for_cleaning=True))
    assert "".join(each.value for each in pieces) == text
    assert max(len(each.value) for each in pieces) <= 2000
    assert all(each.value.endswith(separator) for each in pieces[:-1])
    assert [each.line for each in pieces] == [
        text[: text.index(each.value)].count("\n") + 1 for each in pieces
    ]


@pytest.mark.parametrize(
    ("name", "stored"),
    [("nan-TW", "4942cb006bf43a25"), ("hak-TW", "b64f2b02bf61e73d"), ("nan-Hant-TW", "2eaec24239d60429")],
)
def test_a_corrected_script_keeps_the_fingerprint_that_runs_stored(save, name, stored):
    assert corpus_fingerprint(CorpusConfig(files=save({f"{name}.txt": "台語"}))) == stored
