import bz2
import gzip
import json
import lzma
import os

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from jaxlm.corpus import CorpusConfig, corpus_fingerprint, load_corpus, read_documents
from jaxlm.errors import UserError

TEXTS = ["小貓跳上沙發", "one\u2028record", "two\nlines"]
JSON_LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def read(files, **settings):
    return list(read_documents(CorpusConfig(files=files, **settings)))


def texts(files, **settings):
    return [document.text for document in read(files, **settings)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", JSON_LINES),
        ("windows.JSONL", b"\xef\xbb\xbf" + JSON_LINES.replace(b"\n", b"\r\n")),
        ("gaps.ndjson", JSON_LINES.replace(b"\n", b"\n \n").rstrip()),
        ("a.jsonl.gz", gzip.compress(JSON_LINES)),
        ("a.jsonl.zst", zstandard.compress(JSON_LINES[:20]) + zstandard.compress(JSON_LINES[20:])),
        ("a.jsonl.xz", lzma.compress(JSON_LINES)),
        ("a.jsonl.bz2", bz2.compress(JSON_LINES)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_how_a_file_was_saved_does_not_change_its_documents(write, name, content):
    assert texts(write(name, content)) == TEXTS


@pytest.mark.parametrize(("ending", "compress"), [("gz", gzip.compress), ("zst", zstandard.compress)])
def test_a_cut_off_download_is_refused(write, ending, compress):
    with pytest.raises(UserError, match=rf"Cannot read .*a\.jsonl\.{ending}"):
        read(write(f"a.jsonl.{ending}", compress(JSON_LINES)[:-9]))


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("document", [(1, "a\nb\u2028c\n\nd\n")]),
        ("lines", [(1, "a"), (2, "b\u2028c"), (4, "d")]),
        ("paragraphs", [(1, "a\nb\u2028c"), (4, "d")]),
    ],
)
def test_a_text_file_is_cut_into_its_units(write, unit, expected):
    documents = read(write("a.txt", "\ufeffa\r\nb\u2028c\r\n\r\nd\r\n"), unit=unit)
    assert [(each.line, each.text) for each in documents] == expected


def test_big5_needs_its_encoding_named(write):
    path = write("a.txt", "cat\n小貓".encode("cp950"))
    with pytest.raises(UserError, match=r"a\.txt, line 2: not utf-8.*cp950"):
        read(path)
    assert texts(path, encoding="cp950") == ["cat\n小貓"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_is_never_taken_for_utf8(write, encoding):
    path = write("a.txt", "the cat\r\nsat".encode(encoding))
    with pytest.raises(UserError, match="utf-16"):
        read(path)
    assert texts(path, encoding=encoding) == ["the cat\nsat"]


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "gb18030"])
@pytest.mark.parametrize("setting", ["utf-8", "cp1254", "utf-16"])
def test_a_byte_order_mark_wins(write, saved_as, setting):
    assert texts(write("a.txt", "\ufeffÇığ düştü".encode(saved_as)), encoding=setting) == ["Çığ düştü"]


def test_a_lone_surrogate_becomes_a_replacement_character(write):
    assert texts(write("a.jsonl", [{"text": "a\ud83db"}])) == ["a\ufffdb"]


def test_fineweb_parquet_and_datatrove_output_go_straight_in(write, tmp_path):
    rows = [{"text": "habari", "language": "swh", "language_script": "Latn", "url": "a"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "000.parquet")
    write("001.jsonl", [{"text": "สวัสดี", "id": "1", "metadata": {"language": "th"}}])
    found = [(each.text, each.language) for each in read(tmp_path)]
    assert found == [("habari", "swh_Latn"), ("สวัสดี", "tha_Thai")]


def test_folders_and_globs_give_each_data_file_once_in_order(write, tmp_path):
    for name in ("b.txt", "a.txt", "source/c.txt", "README.txt", ".hidden/d.txt", "_SUCCESS"):
        write(name, name)
    assert texts([tmp_path, tmp_path / "a.txt"]) == ["a.txt", "b.txt", "source/c.txt"]
    assert texts(tmp_path / "[ab].txt") == ["a.txt", "b.txt"]


def test_a_url_is_read_like_a_path(write):
    with fsspec.open("memory://documents/a.jsonl.gz", "wb") as file:
        file.write(gzip.compress(JSON_LINES))
    assert texts("memory://documents/*.gz") == TEXTS


@pytest.mark.parametrize(
    ("name", "language"),
    [("zh-TW.txt", "zho_Hant"), ("wiki_khm_Khmr.txt", "khm_Khmr"), ("news_zh-TW.txt", "zho_Hant")]
    + [(name, "eng_Latn") for name in ("train.en", "en.tst", "english.txt", "news_en.txt", "en/news.txt")]
    + [("tha_Thai.dev", "tha_Thai"), ("train.de-en.de", "deu_Latn"), ("eng_Latn_train.txt", "eng_Latn")]
    + [(f"{name}.txt", "und") for name in ("train", "dev", "all", "cat", "sign_in", "my_notes", "how_to")],
)
def test_a_file_name_gives_a_language_only_when_it_clearly_is_one(write, name, language):
    path = write(name, "Some text")
    assert [read(path)[0].language] == list(load_corpus(path).lines) == [language]


def test_fields_of_any_name_and_depth_make_a_prompt_and_response(write):
    path = write("a.jsonl", [{"q": "1+1?", "answers": [{"text": "2"}]}])
    pair, prose = read([path, write("b.txt", "prose")], prompt_field="q", response_field="answers.0.text")
    assert (pair.prompt, pair.response, prose.is_dialogue) == ("1+1?", "2", False)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"text": "cut', "not JSON"),
        ('["text"]', "not a JSON object"),
        ('{"content": "a"}', r"no field 'text' among \['content'\]"),
        ('{"text": null}', "not text"),
        ('{"prompt": "a"}', "no field 'response'"),
        ('{"messages": ["a"]}', "must be a list of objects"),
        ('{"messages": [{"role": "assistant", "content": "", "tool_calls": [1]}]}', "tool_calls"),
    ],
)
def test_a_malformed_record_is_named_by_file_and_line(write, record, cause):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{cause}"):
        read(write("a.jsonl", '{"text": "fine"}\n\n' + record))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.txt", " \n", "is empty"), ("a.xls", "a", "a table"), ("a.parquet", "a", "as Parquet")],
)
def test_an_unusable_file_is_refused_with_its_cause(write, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read(write(name, content))


@pytest.mark.parametrize("content", ["a" * 101, "a\n" * 60, [{"text": "a" * 101}]])
def test_a_document_past_the_limit_is_refused(write, content):
    path = write("a.jsonl" if isinstance(content, list) else "a.txt", content)
    with pytest.raises(UserError, match="line 1: a document of more than 100 characters"):
        read(path, max_document_characters=100)


def test_a_fingerprint_follows_content_and_not_path_size_or_date(write):
    def fingerprint(path, **settings):
        return corpus_fingerprint(CorpusConfig(files=path, **settings))

    content = bytearray(b"a" * 3_000_000)
    path = write("a.txt", content)
    before, dates = fingerprint(path), path.stat()
    assert fingerprint(write("moved/b.txt", content)) == before != fingerprint(path, unit="lines")
    content[1_234_567] += 1
    os.utime(write("a.txt", content), ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert fingerprint(path) != before


@pytest.mark.parametrize(
    ("name", "label", "language"),
    [
        ("zh-TW", "zh", "zho_Hant"),
        ("en-GB", "en", "eng_Latn_GB"),
        ("zh-TW", "zh-CN", "zho_Hans"),
        ("zh-TW", "en", "eng_Latn"),
        ("crawl", "zh", "zho_Hans"),
    ],
)
def test_a_bare_label_does_not_erase_the_variety_in_a_files_name(write, name, label, language):
    (document,) = read(write(f"{name}.jsonl", [{"text": "a", "metadata": {"language": label}}]))
    assert document.language == language


@pytest.mark.parametrize(
    ("group_by", "groups"),
    [
        ("file", ["books/train/a", "news/a", "web/train/a", "b"]),
        ("folder", ["books/train", "news", "web/train", "web/train"]),
    ],
)
def test_files_or_folders_of_one_name_are_not_merged(write, tmp_path, group_by, groups):
    for name in ("books/train/a.txt", "news/a.txt", "web/train/a.txt", "web/train/b.txt"):
        write(name, name)
    assert [each.group for each in read(tmp_path, group_by=group_by)] == groups


def test_an_empty_file_in_a_folder_is_named(write, tmp_path, capsys):
    write("a.txt", "cat")
    write("b.jsonl.gz", b"")
    assert texts(tmp_path) == ["cat"] and "b.jsonl.gz" in capsys.readouterr().err


def test_a_prompt_may_join_several_fields(write, tmp_path):
    rows = [{"task": "Add.", "input": given, "output": "2"} for given in ("1, 1", "")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    write("a.jsonl", rows)
    documents = read(tmp_path, prompt_field="task+input", response_field="output")
    assert [each.prompt for each in documents] == ["Add.\n\n1, 1", "Add."] * 2
