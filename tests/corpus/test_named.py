import hashlib
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from jaxlm.corpus import NAMED_CORPORA, fetch_corpus, load_parallel
from jaxlm.corpus.named import content_sha256
from jaxlm.errors import UserError


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """`publish(name, file)` points a corpus at a server on loopback, and returns the paths requested."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("JAXLM_DATA", raising=False)

    def point(name, file, sha256=None, content=None):
        url = f"http://127.0.0.1:{server.server_port}/{file}"
        monkeypatch.setitem(
            NAMED_CORPORA, name, replace(NAMED_CORPORA[name], url=url, sha256=sha256, content_sha256=content)
        )
        return requests

    yield point
    server.shutdown()
    server.server_close()


def test_an_archive_is_downloaded_once_and_read_under_its_top_folder(publish, tmp_path):
    (folder := tmp_path / "NTREX-abc" / "NTREX-128").mkdir(parents=True)
    (folder / "newstest2019-src.eng.txt").write_bytes(b"A cat\r\nA dog\r\n")
    (folder / "newstest2019-ref.zho-TW.txt").write_bytes("貓\r\n狗\r\n".encode())
    (folder.parent / "DOCUMENT_IDS.tsv").write_text("a\na\n")
    shutil.make_archive(str(tmp_path / "tree"), "gztar", tmp_path, "NTREX-abc")
    requests = publish("ntrex128", "tree.tar.gz", content=content_sha256(tmp_path / "tree.tar.gz"))
    for _ in range(2):
        corpus = load_parallel("ntrex128")
        assert corpus.lines == {"eng_Latn": ["A cat", "A dog"], "zho_Hant": ["貓", "狗"]}
        assert corpus.document_ids == ["a", "a"]
    assert requests == ["/tree.tar.gz"]

    (folder / "newstest2019-src.eng.txt").write_bytes(b"A cat\r\nA hog\r\n")
    shutil.make_archive(str(tmp_path / "cache" / "ntrex128" / "ntrex128"), "gztar", tmp_path, "NTREX-abc")
    with pytest.raises(UserError, match="wrong checksum"):
        load_parallel("ntrex128")
    assert load_parallel("ntrex128").lines["eng_Latn"] == ["A cat", "A dog"]


def test_a_wrong_download_is_not_kept(publish, tmp_path):
    publish("tinyshakespeare", "play.txt", hashlib.sha256(b"To be").hexdigest())
    with pytest.raises(UserError, match=r"Cannot download.*JAXLM_DATA"):
        fetch_corpus("tinyshakespeare")
    (tmp_path / "play.txt").write_text("Not to be")
    with pytest.raises(UserError, match="checksum"):
        fetch_corpus("tinyshakespeare")
    (tmp_path / "play.txt").write_text("To be")
    assert fetch_corpus("tinyshakespeare").read_text() == "To be"


def test_a_local_copy_saves_the_download(publish, tmp_path, monkeypatch):
    requests = publish("tinyshakespeare", "absent")
    (tmp_path / "tinyshakespeare").mkdir()
    (tmp_path / "tinyshakespeare" / "input.txt").write_text("To be")
    monkeypatch.setenv("JAXLM_DATA", str(tmp_path))
    assert fetch_corpus("tinyshakespeare").read_text() == "To be"
    assert not requests


def test_the_pinned_checksum_is_that_of_the_real_file(shared_data):
    data = (shared_data("tinyshakespeare") / "input.txt").read_bytes()
    assert hashlib.sha256(data).hexdigest() == NAMED_CORPORA["tinyshakespeare"].sha256
    archive = shared_data("ntrex128") / "ntrex128.tar.gz"
    assert content_sha256(archive) == NAMED_CORPORA["ntrex128"].content_sha256
