import io
import json
import math
import subprocess
import sys
from importlib.metadata import version

import pytest
from rich.text import Text

import jaxlm
from jaxlm.cli.output import print_json
from jaxlm.progress import Terminal


def test_help_loads_no_heavy_library_and_cuts_no_summary_short():
    command = [sys.executable, "-X", "importtime", "-m", "jaxlm", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"jax", "numpy", "pydantic", "pyarrow", "matplotlib", "tokenizers"}
    assert "train-tokenizer" in done.stdout
    assert "..." not in done.stdout.partition("Commands:")[2]


def test_the_version_is_the_installed_one(cli):
    assert cli("--version") == (None, f"jaxlm {version('jaxlm')}, with jax {version('jax')}\n")


def test_json_stays_valid_when_a_figure_is_not_finite(capsys):
    print_json({"text": "貓 NaN", "figures": [math.nan, -math.inf, 0.1]})
    assert json.loads(capsys.readouterr().out) == {"text": "貓 NaN", "figures": [None, None, 0.1]}


def test_every_public_name_exists():
    assert [getattr(jaxlm, name).__name__ for name in jaxlm.__all__] == jaxlm.__all__


def test_a_files_control_codes_reach_the_terminal_as_text(cli, tmp_path):
    name = "\x1b[31mRED\x1b]0;title\x07\x9b"
    for header, arguments in [
        (f"en,{name},{name}", []),
        (f"en,fr,{name}", []),
        (f"en,fr,{name}", ["--json"]),
    ]:
        (tmp_path / "a.csv").write_text(f"{header}\na b,c d,e f\n", encoding="utf-8")
        error, out = cli("fertility", tmp_path / "a.csv", "-t", "bytes", *arguments)
        assert "[31mRED" in (error or out) and not set(error or out) & set("\x1b\x07\x9b")


def test_styled_text_is_made_safe_too():
    terminal = Terminal(file=io.StringIO())
    terminal.print(Text("\x1b[2J"))
    assert terminal.file.getvalue() == "\\x1b[2J\n"


@pytest.mark.parametrize("encoding", ["ascii", "cp950"])
def test_a_terminal_that_is_not_utf8_shows_what_it_can(cli, tmp_path, monkeypatch, encoding):
    (tmp_path / "a.csv").write_text("en,ไทยเหนือ\nA cat,แมว\n", encoding="utf-8")

    def shown(*arguments):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
        assert cli("fertility", tmp_path / "a.csv", "-t", "bytes", *arguments)[0] is None
        return sys.stdout.buffer.getvalue().decode(encoding)

    assert "\\u0e44" in shown()
    assert json.loads(shown("--json"))["rows"][1]["language"] == "ไทยเหนือ"
