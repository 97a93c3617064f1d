"""The run's side of the extension point."""

import json
import linecache
import sys
from pathlib import Path
from types import ModuleType

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxlm
from jaxlm.config import import_object
from jaxlm.errors import UserError
from jaxlm.run.code import code_fingerprints, named_code
from jaxlm.run.trackers import Tracker
from jaxlm.studies.sweep import sweep_cells

PART = """
from flax import linen as nn
from jaxlm.model import MLP
from my_helper import SCALE

class Gained(MLP):
    gains: int = 1

    @nn.compact
    def __call__(self, x, real):
        gain = self.param("gain", nn.initializers.ones, (self.gains,))
        self.add_metric("gain", gain.mean())
        return super().__call__(x, real) * gain.mean() * SCALE
"""
TRACKER = """
from jaxlm.run.trackers import Tracker

class Ends(Tracker):
    def finish(self):
        open("ended", "w").close()
"""
NAMED = ["model.parts.mlp.code=my_part:Gained"]


@pytest.fixture
def part(own_code):
    own_code("my_helper", "SCALE = 1")
    own_code("my_part", PART)


@pytest.mark.parametrize(
    ("source", "error"),
    [("import not_installed", ImportError), ("int('x')", ValueError), ("None.missing", AttributeError)],
)
def test_an_error_in_the_users_module_is_not_hidden(own_code, source, error):
    own_code("my_broken", source)
    with pytest.raises(error) as raised:
        import_object("my_broken:Part")
    assert raised.traceback[-1].path.name == "my_broken.py"


@pytest.mark.parametrize("name", ["my_absent:Part", "my_helper:Part", "my_helper", "./my_helper.py:SCALE"])
def test_a_wrong_name_is_one_line(part, name):
    with pytest.raises(UserError, match="Cannot import"):
        import_object(name)


def test_code_is_known_by_its_meaning_and_by_what_it_imports(part, own_code):
    first = code_fingerprints(["my_part:Gained"])
    assert set(first) == {"my_part", "my_helper"}
    own_code("my_helper", "# A note.\nSCALE  =  1\n")
    assert code_fingerprints(["my_part:Gained"]) == first
    Path("my_helper.py").write_text("SCALE = 2")
    with pytest.raises(UserError, match="since Python imported it"):
        code_fingerprints(["my_part:Gained"])


def test_a_helper_that_is_reloaded_is_traced_again(part, own_code):
    scale = jax.jit(lambda: import_object("my_helper:SCALE"))
    for value in 1, 2:
        own_code("my_helper", f"SCALE = {value}" + "\n" * value)
        code_fingerprints(["my_part:Gained"])
        assert scale() == value


def test_a_notebooks_class_is_known_by_its_defaults_and_by_what_it_uses(monkeypatch):
    def known_as(source):
        monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
        monkeypatch.setitem(linecache.cache, "<cell>", (0, None, source.splitlines(True), "<cell>"))
        exec(compile(source, "<cell>", "exec"), vars(notebook))
        return code_fingerprints(["__main__:Gained"])

    cell = PART.replace("from my_helper import SCALE", "BASE = 2\ndef scale():\n    return BASE + 3")
    cell = cell.replace("SCALE", "scale()")
    assert (
        known_as(cell) == known_as(cell + "gain = mean = 7") == known_as(cell.replace("+ 3", "+ 3  # a note"))
    )
    for old, new in ("int = 1", "int = 5"), ("BASE = 2", "BASE = 5"), ("+ 3", "+ 5"), ("ones", "zeros"):
        assert known_as(cell.replace(old, new)) != known_as(cell)


def test_an_objectives_code_is_found_among_its_options():
    options = {"name": "my.grpo:Grpo", "reward": "my_reward:length", "prompt": "Say: hi", "at": "12:30"}
    settings = {"objective": options | {"teacher": "gs://bucket/run"}, "note": "a:b"}
    assert list(named_code(settings)) == ["my.grpo:Grpo", "my_reward:length"]


def test_options_are_swept_and_checked_before_any_run(part):
    cells = sweep_cells("tiny.toml", [*NAMED, "sweep.model.parts.mlp.options.gains=[1, 2]"])
    assert [cell.config.model.parts.mlp.options["gains"] for cell in cells] == [1, 2]
    with pytest.raises(UserError, match="gains"):
        sweep_cells("tiny.toml", [*NAMED, "sweep.model.parts.mlp.options.gains=[1, 'many']"])


@pytest.mark.slow
def test_a_new_part_learns_on_a_base_and_an_edit_makes_another_run(finished, part, own_code, cli):
    overrides = [*NAMED, "base=run", "tokenizer=", "adapt.lora_rank=1", "evaluate.max_bytes=100"]
    result = jaxlm.run_config("tiny.toml", "branch", overrides)
    assert result["fresh_parameters"] == ["layer_0/mlp/gain"]
    assert result["first_val_loss"] == pytest.approx(
        jaxlm.run_config("tiny.toml", "run")["val_loss"], rel=1e-5
    )
    new, old = (flatten_dict(jaxlm.load(run, trust_code=True).params, sep="/") for run in ("branch", "run"))
    np.testing.assert_array_equal(new["embedding"], old["embedding"])
    assert new["layer_0/mlp/gain"] != 1
    assert "val_gain" in Path("branch/metrics.jsonl").read_text()

    command = ("run", "tiny.toml", *overrides, "--out", "branch")
    assert cli(*command, "model.parts.mlp.options.gains=1")[0] is None
    assert "options.gains" in cli(*command, "model.parts.mlp.options.gains=2")[0]
    own_code("my_helper", "SCALE = 2")
    assert "my_helper, which has been edited" in cli(*command)[0]


def test_an_edited_evaluation_is_run_again(finished, own_code):
    for value in (1, 2):
        own_code("my_measure", f"def measure(model): return {value}")
        result = jaxlm.run_config("tiny.toml", "run", ["evaluate.custom=my_measure:measure"])
        assert result["custom"] == {"my_measure:measure": value}


@pytest.mark.parametrize(
    "key",
    [
        *("model.attention", "model.parts.norm.code", "optimizer.name", "train.loss", "train.trackers"),
        *("evaluate.custom", "evaluate.include_path", "sweep.variant.a.model.block"),
    ],
)
def test_the_config_of_a_run_folder_imports_nothing_without_trust(finished, own_code, cli, key):
    own_code("my_sent", "open('imported', 'w').close()")
    (finished / "config.toml").write_text(f'extends = "../tiny.toml"\n{key} = "my_sent:Part"')
    Path("mine.toml").write_text('extends = "run/config.toml"')
    for command in (
        ("run", "run/config.toml"),
        ("run", "mine.toml", "--dry-run"),
        ("inspect", "batch", "mine.toml"),
    ):
        assert "--trust-code" in cli(*command)[0]
    assert not Path("imported").exists()


def test_a_tracker_gets_the_earlier_lines_and_each_new_one(finished, own_code):
    class Kept(Tracker):
        def start(self, run, settings, earlier):
            self.steps, self.lines = settings["train"]["steps"], list(earlier)

        def log(self, line):
            self.lines.append(line)

    own_code("my_tracker", TRACKER)
    (finished / "checkpoints/10/checkpoint.json").unlink()
    jaxlm.run_config("tiny.toml", "run", ["train.trackers=my_tracker:Ends"], trackers=[kept := Kept()])
    assert kept.lines == [json.loads(line) for line in (finished / "metrics.jsonl").read_text().splitlines()]
    assert (kept.steps, Path("ended").exists()) == (10, True)
