import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import requests
import tokenizers
from huggingface_hub import constants
from tiktoken.load import load_tiktoken_bpe

from jaxlm.errors import UserError
from jaxlm.tokenizers import load_tokenizer, rank_files, save_for_transformers, start_id
from jaxlm.tokenizers.ranks import to_tiktoken

CL100K_FILE = "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"


@pytest.fixture
def no_network(monkeypatch, tmp_path):
    def refuse(*arguments, **options):
        raise requests.ConnectionError("no network")

    monkeypatch.setattr(requests, "get", refuse)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path / "empty"))


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    def point(port):
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    return point


def refusal(spec):
    with pytest.raises(UserError) as raised:
        load_tokenizer(spec)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_a_local_rank_file_loads_offline_as_the_encoding_it_is(made, shared_data, request, texts):
    named = made("cl100k_base")
    request.getfixturevalue("no_network")
    local = load_tokenizer(shared_data("tiktoken") / CL100K_FILE)
    assert (local.encode_batch(texts), local.fingerprint) == (named.encode_batch(texts), named.fingerprint)


def test_an_encoding_that_cannot_be_downloaded_names_the_remedy(no_network):
    assert "TIKTOKEN_CACHE_DIR" in refusal("p50k_base")


@pytest.fixture
def encoding_at(monkeypatch, tmp_path):
    def point(port):
        url = f"http://127.0.0.1:{port}/ranks"
        monkeypatch.setitem(rank_files._URLS, "p50k_base", [url])

        def parts():
            ranks = load_tiktoken_bpe(url)
            return {"pat_str": ".", "mergeable_ranks": ranks, "special_tokens": {}}

        monkeypatch.setitem(rank_files.ENCODING_CONSTRUCTORS, "p50k_base", parts)
        monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return point


def test_an_encoding_is_downloaded_once(encoding_at):
    class Serving(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"YQ== 0\nYg== 1\n")

    with HTTPServer(("127.0.0.1", 0), Serving) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        encoding_at(server.server_port)
        assert [load_tokenizer("p50k_base").encode("ba") for _ in range(2)] == [[1, 0], [1, 0]]


def test_a_host_that_never_answers_gives_the_remedy_and_does_not_hang(encoding_at, monkeypatch):
    monkeypatch.setattr(rank_files, "SECONDS_OF_SILENCE", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        encoding_at(silent.getsockname()[1])
        assert "Timeout" in (line := refusal("p50k_base")) and "TIKTOKEN_CACHE_DIR" in line


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [(404, "RepoNotFound", "no public hub id"), (403, "GatedRepo", "is gated"), (403, "", "HTTP 403")],
)
def test_the_hubs_refusals_are_one_clear_line(hub_at, status, code, expected):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub_at(server.server_port)
        try:
            assert expected in refusal("some/model")
        finally:
            server.shutdown()


def test_a_hub_out_of_reach_is_one_clear_line(hub_at, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub_at(deaf.getsockname()[1])
        assert "out of reach" in refusal("some/model")
        assert "cl100k_base" in refusal("cl100k")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "out of reach" in refusal("some/model")


def test_saved_truncation_and_padding_change_no_count(tmp_path):
    pipeline = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "?": 1}, unk_token="?"))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    pipeline.enable_truncation(8)
    pipeline.enable_padding(length=8)
    pipeline.save(str(tmp_path / "tokenizer.json"))
    rows = load_tokenizer(tmp_path / "tokenizer.json").encode_batch(["a " * 3, "a " * 50])
    assert [len(row) for row in rows] == [3, 50]


@pytest.mark.parametrize("name", ["bpe", "wordpiece", "metaspace"])
def test_a_file_saved_without_its_decoder_still_spells_its_tokens(made, name, tmp_path):
    if name == "metaspace":
        pipeline = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁la": 0, "▁mañanas": 1}, "▁la"))
        pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    else:
        pipeline = made(name).pipeline
    (tmp_path / "mine.json").write_text(json.dumps(json.loads(pipeline.to_str()) | {"decoder": None}))
    tokenizer = load_tokenizer(tmp_path / "mine.json")
    assert tokenizer.decode(tokenizer.encode("la mañanas")) == "la mañanas"


def test_files_saved_with_a_bom_and_crlf_load_the_same(made, tmp_path):
    made("bpe").save(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_tokenizer(tmp_path).fingerprint == made("bpe").fingerprint


def test_a_run_folder_gives_its_tokenizer(made, tmp_path):
    made("char").save(tmp_path / "tokenizer")
    assert load_tokenizer(tmp_path).fingerprint == made("char").fingerprint


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("tokenizer.json", b"", "Cannot read"),
        ("tokenizer.json", b'{"a": 1}', "Cannot read"),
        ("notes.txt", b"some plain words\n", "not a tokenizer"),
        ("weights.model", b"\x80\xff\x00", "not a tokenizer"),
        ("short.tiktoken", b"YQ== 0\n", "cut short"),
        ("cut.model", b"\n\x0e\n\x05<un", "SentencePiece model"),
    ],
)
def test_a_file_that_is_no_tokenizer_is_refused_by_name(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert expected in (line := refusal(tmp_path / name)) and name in line


def test_a_missing_path_and_an_empty_folder_are_refused(tmp_path):
    assert "no tokenizer at" in refusal(str(tmp_path / "absent"))
    assert "holds no tokenizer.json" in refusal(tmp_path)


def test_a_newer_format_is_refused(made, tmp_path):
    made("bytes").save(tmp_path)
    record = tmp_path / "jaxlm_tokenizer.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 99}))
    assert "Upgrade" in refusal(tmp_path)


def test_an_unknown_rank_file_is_refused_until_its_pattern_is_named(made, texts, tmp_path):
    to_tiktoken(made("bpe")).write_files(tmp_path)
    (tmp_path / "encoding.json").unlink()
    path = tmp_path / "encoding.tiktoken"
    assert "name its pattern" in refusal(path) and "name its pattern" in refusal(tmp_path)
    assert "no pattern gpt5" in refusal(f"{path}:gpt5")
    assert load_tokenizer(f"{path}:qwen35").encode_batch(texts) == made("bpe").encode_batch(texts)
    assert load_tokenizer(f"{path}:cl100k_base").encode_batch(texts) != made("bpe").encode_batch(texts)


def test_the_ranks_are_cached_where_tiktoken_looks_for_them(monkeypatch):
    def note(url, *_):
        asked.append(url)
        raise OSError

    monkeypatch.setattr("tiktoken.load.read_file_cached", note)
    for name, construct in rank_files.ENCODING_CONSTRUCTORS.items():
        asked = []
        with pytest.raises(OSError):
            construct()
        assert asked == rank_files._URLS[name][:1]


def published(folder, bos, eos, template=None):
    """A Hugging Face folder that has a token for documents as well as marks for turns."""
    controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<turn>", "<go>"]
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    pipeline.add_special_tokens(controls)
    pipeline.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": bos, "eos_token": eos, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def opening(tokenizer):
    return tokenizer.token_bytes(start_id(tokenizer)).decode()


@pytest.mark.parametrize(
    ("bos", "eos", "template", "expected"),
    [
        ("<|im_start|>", "<|im_end|>", None, "<|endoftext|>"),
        (None, "<|im_end|>", None, "<|endoftext|>"),
        ("<turn>", "<|im_end|>", "{% for m in messages %}<turn>{{ m.content }}{% endfor %}", "<|endoftext|>"),
        ("<go>", "<|im_end|>", "{{ bos_token }}", "<go>"),
    ],
)
def test_raw_text_opens_with_a_documents_token_and_not_a_turns(tmp_path, bos, eos, template, expected):
    tokenizer = load_tokenizer(published(tmp_path, bos, eos, template))
    save_for_transformers(tokenizer, tmp_path / "saved")
    assert opening(tokenizer) == opening(load_tokenizer(tmp_path / "saved")) == expected


def test_a_document_start_can_be_chosen_among_the_tokens(tmp_path):
    settings = published(tmp_path, None, None) / "tokenizer_config.json"
    settings.write_text('{"document_start": "<go>"}')
    assert opening(load_tokenizer(tmp_path)) == "<go>"
    settings.write_text('{"document_start": "<gone>"}')
    assert "is no token" in refusal(tmp_path)


def test_smollm2_instruct_opens_raw_text_as_its_base_does(made):
    assert opening(made("smollm2")) == "<|endoftext|>"


def test_a_tokenizer_saved_with_no_document_start_keeps_the_token_that_it_trained_with(tmp_path):
    record = {"format": "jaxlm.tokenizer", "version": 1, "back_end": "tokenizers"}
    (published(tmp_path, "<|im_start|>", "<|im_end|>") / "jaxlm_tokenizer.json").write_text(
        json.dumps(record)
    )
    save_for_transformers(load_tokenizer(tmp_path), tmp_path / "exported")
    assert (
        opening(load_tokenizer(tmp_path)) == opening(load_tokenizer(tmp_path / "exported")) == "<|im_start|>"
    )
