import csv
import io
import json

import pyarrow.parquet
import pytest

from jaxlm.corpus import load_parallel
from jaxlm.errors import UserError

ROWS = [["en", "zh-TW"], ['She said "no", twice.', "她說「不」。"], ["One; two\u2028three", "一、二、三"]]
LINES = {"eng_Latn": [row[0] for row in ROWS[1:]], "zho_Hant": [row[1] for row in ROWS[1:]]}
RECORDS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]


def delimited(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows(rows)
    return buffer.getvalue()


SAVED = {
    "plain.csv": delimited(ROWS),
    "bom.CSV": "\ufeff" + delimited(ROWS),
    "semicolons.csv": delimited(ROWS, delimiter=";"),
    "tabs.csv": delimited(ROWS, delimiter="\t"),
    "hint.csv": "sep=;\n" + delimited(ROWS, delimiter=";"),
    "title.csv": delimited([["My phrases", ""], [], *ROWS]),
    "title-of-one-language.csv": delimited([["English", ""], *ROWS]),
    "empty-rows.csv": delimited([ROWS[0], ["", ""], ROWS[1], [], ROWS[2], ["", ""]]),
    "named.csv": delimited([[" English", "Chinese (Traditional) "], *ROWS[1:]]),
    "typed.csv": delimited([[kind, *row] for kind, row in zip(["type", "text", "text"], ROWS, strict=True)]),
    "prefixed.csv": delimited([["text_en", "sentence_zho_Hant"], *ROWS[1:]]),
    "numbered.csv": delimited([[number, *row, ""] for number, row in zip(["id", 1, 2], ROWS, strict=True)]),
    "spreadsheet.tsv": delimited(ROWS, delimiter="\t"),
    "unquoted.tsv": "\n".join(map("\t".join, ROWS)),
    "flat.jsonl": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "nested.jsonl": "\n".join(json.dumps({"id": 7, "translation": record}) for record in RECORDS),
}


def load(folder, name, text, **options):
    (folder / name).write_bytes(text.encode())
    return load_parallel(folder / name, **options)


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_people_save_them_give_the_same_lines(tmp_path, name):
    assert load(tmp_path, name, SAVED[name]).lines == LINES


def test_parquet_reads_like_the_rest(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "table.parquet")
    assert load_parallel(tmp_path / "table.parquet").lines == LINES


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "en,th\nA cat,แมว\nA dog,\n", "tha_Thai .* is empty in row 3"),
        ("a.csv", "en,th\nYes, a cat,แมว\n", "row 2: more cells"),
        ("a.csv", 'en,th\n"A cat,แมว\nA dog,หมา\n', "stray quote"),
        ("a.csv", "en,English\nA cat,A dog\n", "both eng_Latn"),
        ("a.csv", "A cat sat,แมวนั่งอยู่\nA dog ran,หมาวิ่ง\n", "no header"),
        ("a.csv", "en,th\n", "no rows"),
        ("a.jsonl", '{"en": "A cat"}\n[1]\n', "line 2"),
        ("a.parquet", "en,th\n", "as Parquet"),
    ],
)
def test_a_table_that_cannot_be_trusted_names_the_cause(tmp_path, name, text, cause):
    with pytest.raises(UserError, match=cause):
        load(tmp_path, name, text)


def test_id_is_indonesian_only_when_it_holds_text(tmp_path):
    assert list(load(tmp_path, "a.csv", "id,en\nSeekor kucing,A cat\n").lines) == ["ind_Latn", "eng_Latn"]
    assert list(load(tmp_path, "b.csv", "id,en\nq17,A cat\n").lines) == ["eng_Latn"]


def test_a_merged_document_cell_covers_the_rows_below(tmp_path):
    corpus = load(tmp_path, "a.csv", "document,en,th\nx,A cat,แมว\n,A dog,หมา\ny,A bird,นก\n")
    assert corpus.document_ids == ["x", "x", "y"]


def test_a_column_of_the_users_own_variety_is_kept(tmp_path):
    corpus = load(tmp_path, "a.csv", "en,my dialect,notes\nA cat,A moggy,check this\n")
    assert list(corpus.lines) == ["eng_Latn", "my dialect"]
    assert "notes" in corpus.notes[0] and "my dialect" in corpus.notes[1]


def test_a_column_of_categories_is_no_translation_unless_asked_for(tmp_path):
    text = "mood,speaker,en\nglad,Ann,A cat\nglad,Bob,A dog\nglad,Cy,A bird\n"
    assert list(load(tmp_path, "a.csv", text).lines) == ["eng_Latn"]
    assert list(load(tmp_path, "a.csv", text, languages=["mood"]).lines) == ["mood"]


def test_a_space_after_the_separator_is_text_unless_the_header_has_it_too(tmp_path):
    assert load(tmp_path, "a.csv", 'th, en\nแมว, "A cat, yes"\n').lines["eng_Latn"] == ["A cat, yes"]
    corpus = load(tmp_path, "b.csv", "th,en\nแมว, A cat\n")
    assert corpus.lines["eng_Latn"] == [" A cat"]
    assert "Spaces" in corpus.notes[0]
