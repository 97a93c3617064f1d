import pytest

from jaxlm.corpus.parallel import ParallelCorpus, UnalignedCorpus, load_corpus
from jaxlm.errors import UserError

MIXED = {"eng_Latn": ["A cat", "A dog"], "tha_Thai": ["แมว"]}
RECORDS = "\n".join(f'{{"text": "{text}", "lang": "{code}"}}' for code in MIXED for text in MIXED[code])


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("en.txt", "\ufeffA cat\r\n\r\nA dog\r\n", {"eng_Latn": ["A cat", "A dog"]}),
        ("cat.txt", "A cat\n", {"und": ["A cat"]}),
        ("one.csv", "en\nA cat\n", {"eng_Latn": ["A cat"]}),
        ("long.csv", "Language;Text\nen;A cat\nth;แมว\nen;A dog\n", MIXED),
        ("tagged.csv", "text,lang,from\nA cat,en,fr\nแมว,th,de\nA dog,en,es\n", MIXED),
        (
            "sums.jsonl",
            '{"question": "How many?", "answer": "Two"}',
            {"answer": ["Two"], "question": ["How many?"]},
        ),
        ("mixed.jsonl", RECORDS, MIXED),
        ("news.jsonl", '{"summary": "In short", "text": "A cat\\nA dog"}', {"und": ["A cat\nA dog"]}),
    ],
)
def test_a_file_without_translations_is_not_parallel(tmp_path, name, text, lines):
    (tmp_path / name).write_bytes(text.encode())
    corpus = load_corpus(tmp_path / name)
    assert isinstance(corpus, UnalignedCorpus)
    assert corpus.lines == lines


def test_a_folder_of_records_is_not_parallel(tmp_path):
    (tmp_path / "part.jsonl").write_bytes(RECORDS.encode())
    assert load_corpus(tmp_path).lines == MIXED
    assert list(load_corpus(tmp_path, ["th"]).lines) == ["tha_Thai"]


def test_files_that_do_not_line_up_are_read_only_when_told_so(tmp_path):
    for code, lines in MIXED.items():
        (tmp_path / f"{code}.txt").write_bytes("\n".join(lines).encode())
    with pytest.raises(UserError, match="--no-parallel"):
        load_corpus(tmp_path)
    assert load_corpus(tmp_path, parallel=False).lines == MIXED


def test_columns_in_several_languages_are_parallel_unless_told_otherwise(tmp_path):
    (path := tmp_path / "table.csv").write_bytes("en,th\nA cat,แมว\nA dog,\n".encode())
    assert load_corpus(path, parallel=False).lines == MIXED
    assert isinstance(load_corpus(path, ["en"]), ParallelCorpus)


@pytest.mark.parametrize(("name", "cause"), [("empty.txt", "is empty"), ("book.xlsx", "Save it as")])
def test_unusable_files_are_refused(tmp_path, name, cause):
    (tmp_path / name).write_text("\n")
    with pytest.raises(UserError, match=cause):
        load_corpus(tmp_path / name)


def test_a_folder_that_holds_only_a_table_is_that_table(tmp_path):
    (tmp_path / "table.csv").write_text("en,es\nA cat,Un gato\n")
    assert load_corpus(tmp_path).lines == {"eng_Latn": ["A cat"], "spa_Latn": ["Un gato"]}


def test_an_unknown_encoding_for_a_folder_of_records_is_a_users_error(tmp_path):
    (tmp_path / "part.jsonl").write_bytes(RECORDS.encode())
    with pytest.raises(UserError, match="not a text encoding"):
        load_corpus(tmp_path, encoding="utf-9")
