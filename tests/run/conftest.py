import contextlib
import importlib
import shutil
import sys
from pathlib import Path

import pytest

import jaxlm

TINY = """
[corpus]
files = "text.jsonl"
[prepare]
filter = false
validation_fraction = 0.25
[tokenizer]
name = "bytes"
[model]
context = 32
layers = 1
width = 16
heads = 2
dropout = 0.1
[optimizer]
learning_rate = 0.01
warmup_steps = 2
[train]
steps = 10
batch_size = 2
log_every = 2
validate_every = 6
checkpoint_every = 6
"""
TEXTS = {
    "eng_Latn": [
        "The cat jumps on the sofa.",
        "A dog sleeps by the door.",
        "Birds sing at dawn.",
        "Rain falls all day.",
    ],
    "zho_Hant": ["小貓跳上沙發。", "小狗在門口睡覺。", "鳥兒清晨唱歌。", "雨下了一整天。"],
}


def write_project(folder):
    lines = [f'{{"text": "{text}", "language": "{name}"}}\n' for name in TEXTS for text in TEXTS[name]]
    (folder / "text.jsonl").write_text("".join(lines), encoding="utf-8")
    (folder / "tiny.toml").write_text(TINY)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder with `tiny.toml` and its text."""
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    write_project(folder)
    with contextlib.chdir(folder):
        jaxlm.run_config("tiny.toml", "run")
    return folder / "run"


@pytest.fixture
def finished(project, first_run):
    """A copy of the finished run of `tiny.toml`, as `run`. It has checkpoints 6 and 10."""
    return Path(shutil.copytree(first_run, project / "run"))


@pytest.fixture
def own_code(project, monkeypatch):
    """`own_code(name, source)` writes a module of the user's, which a new process would then import."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def forget():
        for name in names:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def write(name, source):
        (project / f"{name}.py").write_text(source)
        names.add(name)
        forget()

    yield write
    forget()
