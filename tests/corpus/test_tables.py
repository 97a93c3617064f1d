import csv
import datetime
import io
import json

import pyarrow.parquet
import pytest

from jaxlm.corpus import load_parallel, read_rows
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


@pytest.mark.parametrize(
    ("table", "header"),
    [
        ("en,Pangcah\nwater,nanom\nhe,no\nyes,hai", ["en", "Pangcah"]),
        ("Pangcah,Sakizaya\nnanom,nanum\nhe,cingra\nloma,luma", ["Pangcah", "Sakizaya"]),
        ("word,meaning\nwater,水\nhe,no\ntext,文字", ["word", "meaning"]),
        ("prompt,response,note\nHello,Hi,ok\nNo,Yes,bad\nBye,Bye,ok", ["prompt", "response", "note"]),
        ("English\nen,th\na,b\nc,d\ne,f", ["en", "th"]),
        ("Exported,2026-01-05\nid,text\n1,a\n2,b\n3,c", ["id", "text"]),
        ("Language,Thai\n\nid,text\n1,a\n2,b\n3,c", ["id", "text"]),
    ],
)
def test_a_data_row_never_beats_the_header(save, table, header):
    assert [list(row.cells) for row in read_rows(save({"a.csv": table}))] == [header] * 3


DAY = datetime.datetime(2026, 3, 1, 15, 5)
SHOWN = [  # as Excel shows them in English
    (0.25, "0%", "25%"),
    (0.07, "0.0%", "7.0%"),
    (0.1 + 0.2, "General", "0.3"),
    (3.0, "General", "3"),
    (2.5, "0", "3"),
    (7, "000", "007"),
    (1234.565, "#,##0.00", "1,234.57"),
    (-1200, '"NT$"#,##0', "-NT$1,200"),
    (-3.5, "#,##0.00_);[Red](#,##0.00)", "(3.50)"),
    (9.5, "[$€-407] #,##0.00", "€ 9.50"),
    (2500000, '0.0,,"M"', "2.5M"),
    (12345, "0.00E+00", "1.23E+04"),
    (1.5, "# ?/?", "1 1/2"),
    (912345678, "0000-000-000", "0912-345-678"),
    (True, "General", "TRUE"),
    (DAY, "d-mmm", "1-Mar"),
    (DAY, 'yyyy"年"m"月"d"日"', "2026年3月1日"),
    (DAY, "[$-404]e/m/d", "115/3/1"),
    (DAY, "mm/dd/yy hh:mm", "03/01/26 15:05"),
    (DAY.time(), "h:mm AM/PM", "3:05 PM"),
    (datetime.timedelta(hours=30), "[h]:mm", "30:00"),
    ("#DIV/0!", "General", ""),
    ("#1 hit", "General", "#1 hit"),
]


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["id", "text"])
    for number, (value, number_format, _) in enumerate(SHOWN, 2):
        book.active.append([number, value])
        book.active.cell(number, 2).number_format = number_format
    book.save(tmp_path / "a.xlsx")
    assert [row.cells["text"] for row in read_rows(tmp_path / "a.xlsx")] == [shown for *_, shown in SHOWN]


def test_an_error_value_is_no_translation(save):
    with pytest.raises(UserError, match="empty in row 3"):
        load_parallel(save({"a.csv": "en,de\nA cat,Eine Katze\nA dog,#N/A\nA cow,Eine Kuh"}))
