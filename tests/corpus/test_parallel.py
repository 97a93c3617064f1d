import gzip
import shutil

import pytest
import zstandard

from jaxlm.corpus import load_parallel, streams
from jaxlm.errors import UserError

LINES = {"eng_Latn": ["A cat.", "Two\u2028dogs\x85."], "zho_Hant": ["一隻貓。", "兩隻狗。"]}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.fixture
def folder(tmp_path):
    english, chinese = ("\n".join(lines) + "\n" for lines in LINES.values())
    return write(tmp_path / "corpus", {"en.txt": english, "zh-TW.txt": chinese})


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff{}\n{}\n",
        "{}\r\n{}\r\n",
        "{}\r{}\r",
        "{}\n{}",
        "{}\n{}\n\n \n",
    ],
)
def test_bom_and_line_ends_change_neither_text_nor_alignment(folder, saved):
    clean = load_parallel(folder)
    corpus = load_parallel(write(folder, {"en.txt": saved.format(*LINES["eng_Latn"])}))
    assert corpus.lines == LINES
    assert corpus.fingerprint == clean.fingerprint


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_reads_as_its_folder_whatever_else_it_holds(folder, kind):
    write(folder, {"README.txt": "Hello\n", "._en.txt": b"\0\5", "__MACOSX/th.txt": b"\0"})
    archive = shutil.make_archive(str(folder), kind, folder.parent, folder.name)
    assert load_parallel(archive).lines == load_parallel(folder).lines == LINES


def test_files_of_unequal_length_are_refused_by_name(folder):
    with pytest.raises(UserError, match=r"th\.txt has 1"):
        load_parallel(write(folder, {"th.txt": "แมว\n"}))


def test_a_missing_translation_is_refused_since_it_would_look_cheap(folder):
    with pytest.raises(UserError, match=r"th\.txt is empty at line 1"):
        load_parallel(write(folder, {"th.txt": "\nแมว\n"}))
    assert load_parallel(folder, ["en", "zh-TW"]).lines == LINES


def test_varieties_keep_their_own_rows_and_a_repeat_is_refused(folder):
    write(folder, {"zh-HK.txt": "貓\n狗\n", "en-GB.txt": "a\nb\n"})
    assert list(load_parallel(folder).lines) == ["eng_Latn", "eng_Latn_GB", "zho_Hant", "zho_Hant_HK"]
    with pytest.raises(UserError, match="both zho_Hant"):
        load_parallel(write(folder, {"zho_Hant.txt": "貓\n狗\n"}))


def test_parts_join_unless_one_is_chosen(tmp_path):
    write(tmp_path, {"dev/en.txt": "a\n", "dev/th.txt": "ก\n", "test/en.txt": "b\n", "test/th.txt": "ข\n"})
    assert load_parallel(tmp_path).lines == {"eng_Latn": ["a", "b"], "tha_Thai": ["ก", "ข"]}
    assert load_parallel(f"{tmp_path}:test").lines == {"eng_Latn": ["b"], "tha_Thai": ["ข"]}
    with pytest.raises(UserError, match="no part called train"):
        load_parallel(f"{tmp_path}:train")


def test_document_ids_group_lines(folder):
    write(folder, {"document_ids.txt": "story\nstory\n"})
    assert load_parallel(folder).documents("zh-TW") == ["一隻貓。\n兩隻狗。"]


def test_big5_needs_its_encoding_named(folder):
    write(folder, {"en.txt": "a\nb\n", "zh-TW.txt": "一隻貓。\n兩隻狗。\n".encode("cp950")})
    with pytest.raises(UserError, match="cp950"):
        load_parallel(folder)
    assert load_parallel(folder, encoding="cp950").lines["zho_Hant"] == LINES["zho_Hant"]


def test_broken_and_oversized_input_is_refused(folder, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="Cannot read"):
        load_parallel(write(tmp_path, {"cut.zip": b"PK\3\4"}) / "cut.zip")
    monkeypatch.setattr(streams, "MAX_BYTES", 1000)
    with pytest.raises(UserError, match="more than 1,000 characters"):
        load_parallel(write(folder, {"th.txt.gz": gzip.compress(b"a" * 10_000)}))


def test_an_absent_language_lists_those_present(folder):
    with pytest.raises(UserError, match=r"no tha_Thai.*zho_Hant"):
        load_parallel(folder, ["th"])


@pytest.mark.slow
def test_ntrex_keeps_every_file_as_a_row(shared_data):
    corpus = load_parallel(shared_data("ntrex128"))
    assert (len(corpus.lines), len(corpus.document_ids), len(set(corpus.document_ids))) == (131, 1997, 123)
    assert len({tuple(corpus.lines[code]) for code in ("eng_Latn", "eng_Latn_US", "eng_Latn_GB")}) == 3


def test_a_language_that_comes_as_a_table_is_not_passed_over_in_silence(folder):
    corpus = load_parallel(write(folder, {"fr.jsonl": '{"text": "Un chat."}', "DOCUMENT_IDS.tsv": "a\nb"}))
    assert corpus.lines == LINES and "fr.jsonl: it lines up with no" in corpus.notes[0]


def test_a_compressed_table_that_is_cut_short_is_refused(tmp_path):
    whole = zstandard.compress(("en,th\n" + "".join(f"Cat {n},แมว {n}\n" for n in range(20_000))).encode())
    write(tmp_path, {"whole.csv.zst": whole, "cut.csv.zst": whole[:-9]})
    assert len(load_parallel(tmp_path / "whole.csv.zst").document_ids) == 20_000
    with pytest.raises(UserError, match="Cannot read"):
        load_parallel(tmp_path / "cut.csv.zst")
