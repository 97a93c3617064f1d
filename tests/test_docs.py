"""The docs stay true: every command parses, every link leads somewhere, and the examples run."""

import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import jaxlm
from jaxlm.cli import app
from jaxlm.run import config_files

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
PAGES = [*MANUAL, *TUTORIALS, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("experiments/**/README.md"))]
# What needs a model from the hub, the reader's own files, other devices or minutes is parsed and not run.
NOT_RUN = re.compile(
    r"HuggingFaceTB|openai-community|FacebookAI|flores200|\$[A-Z]|JAX_NUM|crawl/|train\.jsonl|mine\.toml"
    r"|--config popular|run (study|shakespeare|wikipedia)|-1b|-124m|runs/adapt\b"
    r"|jaxlm doctor|locales/|notes/|news/|phrases\.xlsx"
)
NEEDS_DATA = re.compile(r"ntrex128|\d+k_base")
SMALLER = {
    "HuggingFaceTB/SmolLM2-135M": "base",
    "--vocab-size auto": "--vocab-size 1100",
    "tokens=100000": "tokens=8000",
    "bytes 40000": "bytes 4000",
    "steps = 200": "steps = 4",
}
SMALL = """
[model]
layers = 1
width = 16
heads = 1
dropout = 0
[train]
steps = 300
batch_size = 4
validate_every = 300
[evaluate]
prompts = []
"""


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        if match := re.match(r"(?:\$ )?(?:\w+=\S+ )*jaxlm (.*)", line):
            yield line, shlex.split(match[1].partition(" > ")[0], comments=True)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_commands_parse_and_links_and_scripts_exist(page):
    text = page.read_text(encoding="utf-8")
    for _, block in blocks(page):
        for _, arguments in commands(block):
            command = typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[arguments.pop(0)]
            command.make_context("jaxlm", arguments)
    for script in re.findall(r"(?:python|pytest(?: -s)?) ((?:scripts|experiments|tests)/[\w/.-]+)", text):
        assert (ROOT / script).exists()
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```", "", text, flags=re.S)
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_page_of_configs_is_current():
    script = runpy.run_path(str(ROOT / "scripts/document_configs.py"))
    assert script["page"]() == (ROOT / "docs/configs.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    """A finished run, and shipped configs in which `quickstart` has a smaller model."""
    shipped = shutil.copytree(config_files.SHIPPED, tmp_path_factory.mktemp("docs") / "configs")
    (shipped / "quickstart.toml").rename(shipped / "full-size.toml")
    (shipped / "quickstart.toml").write_text('extends = "full-size"' + SMALL)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config_files, "SHIPPED", shipped)
        yield jaxlm.run_config("quickstart", shipped.parent / "run")["run_dir"]


def examples(page):
    """Python blocks whole, commands one by one, and files that open with their name."""
    for language, block in blocks(page):
        if language in ("python", "toml") and not NOT_RUN.search(block):
            yield language, block
        elif language in ("sh", "bash", "console"):
            yield from (("command", each) for line, each in commands(block) if not NOT_RUN.search(line))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in MANUAL if any(examples(page))], ids=name)
def test_examples_run_in_the_order_shown(page, quickstart, cli, request, tmp_path, monkeypatch):
    if NEEDS_DATA.search(str(list(examples(page)))):
        request.getfixturevalue("tiktoken_cache")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    shutil.copytree(quickstart, "runs/quickstart")
    variables = {"__name__": "__main__"}
    for kind, example in examples(page):
        if kind == "command":
            assert cli(*example)[0] is None, example
        elif kind == "python":
            exec(example, variables)
        elif file := re.match(r"# (\S+\.toml)", example):
            Path(file[1]).write_text(example, encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS, ids=name)
def test_tutorials_run_word_for_word_at_a_small_size(page, quickstart, cli, request, tmp_path, monkeypatch):
    if NEEDS_DATA.search(text := page.read_text(encoding="utf-8")):
        request.getfixturevalue("tiktoken_cache")
    if "llama-completion" in text and not shutil.which("llama-completion"):
        pytest.skip("needs llama.cpp's programs on the PATH")
    monkeypatch.chdir(tmp_path)
    jaxlm.export(jaxlm.load(quickstart), "base")
    Path("my-text").mkdir()
    for number, story in enumerate(jaxlm.load_parallel("sample", ["zh-TW"]).documents("zho_Hant")):
        Path(f"my-text/story-{number}.zh-TW.txt").write_text(story, encoding="utf-8")

    for _, block in blocks(page):
        for full, small in SMALLER.items():
            block = block.replace(full, small)
        if file := re.match(r"# (\S+\.(toml|py))\n", block):
            Path(file[1]).write_text(block, encoding="utf-8")
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            if program == "jaxlm":
                assert cli(*arguments)[0] is None, arguments
            else:
                subprocess.run([program, *arguments], check=True, capture_output=True, timeout=120)
