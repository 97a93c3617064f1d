import json
import logging
import os
import runpy
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import pytest

import jaxlm

CONFIG = """
[corpus]
files = "{text}"
[prepare]
filter = false
deduplicate = false
validation_fraction = 0.2
[tokenizer]
name = "bytes"
[model]
vocab_size = 264
context = 32
layers = 1
width = 16
heads = 2
dropout = 0.1
[optimizer]
learning_rate = 0.01
warmup_steps = 2
[train]
steps = 16
batch_size = 4
log_every = 1
validate_every = 8
checkpoint_every = 8
[evaluate]
prompts = ["The cat", "A"]
[generate]
max_new_tokens = 4
temperature = 0
"""


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The path of a config whose 16 steps cross an epoch's end."""
    folder = tmp_path_factory.mktemp("tiny")
    texts = [f"The {animal} sleeps {hours} hours." for animal in ("cat", "dog", "貓") for hours in range(20)]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (folder / "tiny.toml").write_text(CONFIG.format(text=folder / "text.jsonl"))
    return folder / "tiny.toml"


@pytest.fixture(scope="session", autouse=True)
def compilations(tmp_path_factory):
    """A folder in which the processes that the tests start share what they compile."""
    return os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(scope="session")
def reference(tiny):
    """The result of the config, undisturbed, on one device."""
    return jaxlm.run_config(tiny, tiny.parent / "reference", ["train.keep_every=4"])


@pytest.fixture(scope="session")
def start(compilations):
    """`start(script, *arguments, devices=n)` is a process with that many simulated devices."""
    started = []

    def launch(script, *arguments, devices=1, cwd=None, **variables):
        variables |= {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_COMPILATION_CACHE_DIR": compilations}
        command = [sys.executable, Path(__file__).parent / script, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=os.environ | variables, cwd=cwd, **pipes))
        return started[-1]

    yield launch
    for process in started:
        process.kill()


@pytest.fixture(scope="session")
def free_port():
    def find():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return server.getsockname()[1]

    return find


@pytest.fixture(scope="session")
def object_storage():
    """A stand-in for S3 on loopback. No client has another address, or may look for other credentials."""
    pytest.importorskip("s3fs", reason="needs the test extra")
    server = pytest.importorskip("moto.server", reason="needs the test extra").ThreadedMotoServer(
        "127.0.0.1", 0, verbose=False
    )
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server.start()
    address = "http://{}:{}".format(*server.get_host_and_port())
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": address,
            "FSSPEC_S3_ENDPOINT_URL": address,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": address})
        yield fsspec.filesystem("s3", use_listings_cache=False)
    server.stop()


@pytest.fixture
def bucket(object_storage, tmp_path, monkeypatch):
    """The URL of an empty bucket."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    object_storage.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def fake_gcs():
    """A stand-in for Google Cloud Storage on loopback, which knows this process as `test`."""
    server = runpy.run_path(str(Path(__file__).parent / "fake_gcs.py"))["FakeGCS"]()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.variables("test").items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
        gcsfs = pytest.importorskip("gcsfs", reason="needs the test extra")
        assert gcsfs.GCSFileSystem is gcsfs.core.GCSFileSystem, "gcsfs was imported before it was confined"
        server.files = fsspec.filesystem("gs", use_listings_cache=False)
        yield server
    server.shutdown()


@pytest.fixture
def gs_bucket(fake_gcs, tmp_path, monkeypatch):
    """The URL of an empty bucket there."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fake_gcs.objects.clear()
    fake_gcs.transfers.clear()
    return f"gs://{uuid.uuid4().hex}"


@pytest.fixture(params=["bucket", "gs_bucket"], ids=["s3", "gs"])
def any_bucket(request):
    """An empty bucket of each kind in turn, and its file system."""
    url = request.getfixturevalue(request.param)
    return url, fsspec.url_to_fs(url, use_listings_cache=False)[0]


@pytest.fixture(scope="session")
def curve():
    """`curve(run)` is its training loss at each step."""
    from jaxlm.run.folder import RunFolder

    return lambda run: [line["loss"] for line in RunFolder(run).read_metrics() if "loss" in line]
