"""Fixtures for what a fresh machine may lack. With CI=true, a skipped test fails the run."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # tiny models take longer to compile than to run
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache/compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data():
    """`shared_data("ntrex128")` is that folder of real data."""

    def find(name):
        path = Path(os.environ.get("JAXLM_DATA", "/nonexistent")).absolute() / name
        if not path.exists():
            pytest.skip(f"needs {name} under $JAXLM_DATA")
        return path

    return find


@pytest.fixture(scope="session")
def tiktoken_cache(shared_data, tmp_path_factory):
    """Points tiktoken at a copy of the rank files, so that it downloads nothing."""
    copy = shutil.copytree(shared_data("tiktoken"), tmp_path_factory.mktemp("tiktoken"), dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(copy))
        yield copy


@pytest.fixture(scope="session")
def hub():
    """`hub("openai-community/gpt2")` is that id. Tests use the hub only when JAXLM_TEST_HUB is set."""

    def allow(repository):
        if not os.environ.get("JAXLM_TEST_HUB"):
            pytest.skip(f"downloads {repository}; set JAXLM_TEST_HUB=1 to allow it")
        return repository

    return allow


@pytest.fixture(scope="session")
def transformers():
    pytest.importorskip("torch", reason="needs the peers extra")
    return pytest.importorskip("transformers", reason="needs the peers extra")


@pytest.fixture(scope="module")
def page():
    """Real Chromium, offline. A script's error or a request fails the tests."""
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        page, troubles = driver.chromium.launch(executable_path=chromium).new_page(offline=True), []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("requestfailed", lambda request: troubles.append(request))
        page.set_default_timeout(60_000)
        yield page
        assert not troubles


@pytest.fixture
def cli(monkeypatch, capsys):
    """`cli("tokenize", ...)` runs a command in this process and returns (error line or None, stdout)."""
    from jaxlm.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxlm", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or None, capsys.readouterr().out

    return run


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
