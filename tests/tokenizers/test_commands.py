import json

import pytest

from jaxlm.tokenizers import encode_padded, load_tokenizer, token_labels


@pytest.fixture
def text_file(sample, tmp_path):
    path = tmp_path / "zho_Hant.txt"
    path.write_text("\n".join(sample["zho_Hant"]), encoding="utf-8")
    return path


def test_tokenize_frames_and_pads_on_the_right(cli):
    error, out = cli("tokenize", "-t", "bytes", "a猫", "b", "--json")
    result = json.loads(out)
    assert error is None
    assert result["ids"] == [[256, 97, 231, 140, 171], [256, 98, 257, 257, 257]]
    assert result["attention_mask"] == [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]
    assert result["tokens"][0] == ["<|startoftext|>", "a", "猫¹", "猫²", "猫³"]


def test_tokenize_pads_pairs_to_a_length_on_the_left(cli):
    options = ["--pair", "b", "--pad-to", 4, "--pad-side", "left", "--no-frame", "--json"]
    result = json.loads(cli("tokenize", "-t", "bytes", "a", *options)[1])
    assert (result["ids"], result["attention_mask"]) == ([[257, 257, 97, 98]], [[0, 0, 1, 1]])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [None, 16])
def test_padded_pairs_equal_transformers(made, reference, side, length):
    texts, pairs = ["A cat", "Unbelievably long text"], ["sat", "and another one"]
    padding = {"padding": "max_length" if length else "longest", "max_length": length, "padding_side": side}
    expected = reference("bert")(texts, pairs, **padding)
    rows = encode_padded(made("bert"), texts, pairs, length=length, side=side)
    assert rows == (expected["input_ids"], expected["attention_mask"])


def test_labels_say_which_bytes_of_a_character_a_token_holds(made):
    assert token_labels(made("cl100k_base"), made("cl100k_base").encode("小貓")) == ["小", "貓¹²", "貓³"]
    assert token_labels(made("bytes"), [0xE7, 97, 0xC3, 0xA9]) == ["\\xe7", "a", "é¹", "é²"]


def test_tokenize_shows_each_tokenizer_and_keeps_text_inert(cli, made, tmp_path):
    made("wordpiece").save(tmp_path)
    error, out = cli("tokenize", "-t", "bytes", "-t", tmp_path, "[b] \x1b\udcff", "")
    assert error is None and "\x1b" not in out
    assert all(shown in out for shown in ("[b] \\x1b", "[ b ] ␣ \\x1b", "[CLS] [SEP] [PAD]×", "mask"))
    result = json.loads(cli("tokenize", "-t", "bytes", "-t", tmp_path, "a", "--json")[1])
    assert [each["tokenizer"] for each in result["tokenizers"]] == ["bytes", str(tmp_path)]


@pytest.mark.parametrize(
    ("options", "expected"), [(["--pad-to", 2], "at least 4"), (["--pair", "a", "--pair", "b"], "one pair")]
)
def test_tokenize_refuses_rather_than_cuts(cli, options, expected):
    assert expected in cli("tokenize", "-t", "bytes", "abc", *options)[0]


def test_a_trained_folder_loads_as_either_file_and_can_be_extended(cli, text_file, texts, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    _, out = cli("train-tokenizer", text_file, "--kind", "bpe", "--vocab-size", 400, "--out", first, "--json")
    assert json.loads(out)["vocab_size"] == 400
    ids = load_tokenizer(first).encode_batch(texts)
    for name in ("tokenizer.json", "encoding.tiktoken"):
        assert load_tokenizer(first / name).encode_batch(texts) == ids
    _, out = cli(
        "train-tokenizer", text_file, "--extend", first, "--vocab-size", 450, "--out", second, "--json"
    )
    assert json.loads(out)["vocab_size"] == 450


@pytest.mark.parametrize("choice", [["--weight", "zh-TW=0"], ["--languages", "English"]])
def test_options_pick_among_the_languages_of_one_file(cli, tmp_path, choice):
    records = [
        {"text": "ab", "lang": "en"},
        {"text": "猫", "lang": "zh-TW"},
        {"text": "c\u2028", "lang": "en"},
    ]
    (tmp_path / "mixed.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = ["--kind", "char", *choice, "--out", tmp_path / "out"]
    assert cli("train-tokenizer", tmp_path / "mixed.jsonl", "--validation-fraction", 0, *options)[0] is None
    tokenizer = load_tokenizer(tmp_path / "out")
    assert tokenizer.decode(tokenizer.encode("abc\u2028猫")) == "abc\u2028<|unknown|>"


@pytest.mark.parametrize("kind", ["bpe", "unigram", "wordpiece", "word"])
def test_too_little_text_gives_a_smaller_tokenizer_and_says_its_size(cli, tmp_path, kind):
    (tmp_path / "tiny.txt").write_text("a cat")
    options = ["--kind", kind, "--vocab-size", 5000, "--out", tmp_path / "out", "--json"]
    result = json.loads(cli("train-tokenizer", tmp_path / "tiny.txt", *options)[1])
    assert result["vocab_size"] == load_tokenizer(tmp_path / "out").vocab_size < 300


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--vocab-size", 300], "either --kind"),
        (["--kind", "bpe"], "vocab_size"),
        (["--kind", "bep", "--vocab-size", 300], "'bpe'"),
        (["--kind", "char", "--weight", "zh-TW"], "weights.zh-TW"),
        (["--kind", "char", "--languages", "zh-TW,th"], "no text in tha_Thai"),
        (["--kind", "char", "--encoding", "ascii"], "zho_Hant.txt"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing_behind(cli, text_file, tmp_path, options, expected):
    error, _ = cli("train-tokenizer", text_file, "--out", tmp_path / "out", *options)
    assert expected in error and "\n" not in error
    assert list(tmp_path.iterdir()) == [text_file]


def test_an_earlier_result_is_never_overwritten(cli, made, text_file, tmp_path):
    made("bpe").save(tmp_path / "out")
    assert (
        "not an empty folder"
        in cli("train-tokenizer", text_file, "--kind", "char", "--out", tmp_path / "out")[0]
    )
    assert load_tokenizer(tmp_path / "out").fingerprint == made("bpe").fingerprint


def test_the_working_folder_can_take_the_result_but_a_file_cannot(cli, text_file, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert cli("train-tokenizer", text_file, "--kind", "char", "--out", ".")[0] is None
    assert len(load_tokenizer(".").encode("abc")) == 3
    assert "Cannot write" in cli("train-tokenizer", text_file, "--kind", "char", "--out", text_file / "a")[0]
