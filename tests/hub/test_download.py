"""The real hub client, against a stand-in for the hub on the loopback interface."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from jaxlm.hub import export, load_pretrained, read_model_config

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        if "/lab/unknown" in path:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            self.answer(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            listing = [{"rfilename": name} for name in files]
            self.answer(200, json.dumps({"id": "lab/model", "sha": COMMIT, "siblings": listing}).encode())
        elif "/lab/gated" in path:
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            name = path.rpartition("/")[2]
            self.server.asked.add(name)
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(files[name]).hexdigest()}
            self.answer(200, files[name], headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    real = huggingface_hub.snapshot_download

    def point(port):
        def download(*arguments, **options):
            return real(*arguments, **options, endpoint=f"http://127.0.0.1:{port}")

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)

    return point


@pytest.fixture
def server(tiny, point_at, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.model, server.asked = tiny(), set()
        export(server.model, tmp_path / "published", shard_bytes=40_000)
        server.files = {path.name: path.read_bytes() for path in (tmp_path / "published").iterdir()}
        server.files |= {"pytorch_model.bin": b"pickle", "consolidated.safetensors": b"a second copy"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(server.server_port)
        yield server
        server.shutdown()


@pytest.fixture
def dead_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # ours, and not listening
        yield held.getsockname()[1]


def test_only_needed_files_are_fetched_and_then_no_network_is(server, point_at, dead_port, same_weights):
    assert read_model_config("lab/model").width == 32
    assert server.asked == {"config.json"}
    assert same_weights(load_pretrained("lab/model", dtype="float32").params, server.model.params)
    assert not server.asked & {"pytorch_model.bin", "consolidated.safetensors"}
    point_at(dead_port)
    assert same_weights(load_pretrained("lab/model", dtype="float32").params, server.model.params)


def test_a_cached_model_loads_offline_without_its_card(server, point_at, dead_port, tmp_path):
    load_pretrained("lab/model")
    next(tmp_path.glob("cache/*/snapshots/*/README.md")).unlink()
    point_at(dead_port)
    assert load_pretrained("lab/model").card["base"] == "lab/model"


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(server, cli, tmp_path):
    server.files["config.json"] = b'{"model_type": "bert"}'
    assert '"bert" is not supported' in cli("export", "lab/model", tmp_path / "out")[0]
    assert not any(name.endswith(".safetensors") for name in server.asked)


@pytest.mark.parametrize(("name", "cause"), [("lab/unknown", "no public hub id"), ("lab/gated", "is gated")])
def test_a_model_out_of_bounds_gives_one_line(name, cause, server, cli, tmp_path):
    error, output = cli("export", name, tmp_path / "out")
    assert name in error and cause in error and "\n" not in error and not output


def test_no_network_gives_one_line(point_at, dead_port, cli, tmp_path):
    point_at(dead_port)
    assert "out of reach" in cli("export", "lab/model", tmp_path / "out")[0]


def test_a_download_that_was_never_finished_says_that_the_hub_is_out_of_reach(
    server, point_at, dead_port, cli, tmp_path
):
    read_model_config("lab/model")
    point_at(dead_port)
    assert "out of reach" in cli("export", "lab/model", tmp_path / "out")[0]
