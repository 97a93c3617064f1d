"""A result is printed only while what it rests on is whole."""

import json
import random
import shutil
from pathlib import Path

import jax
import pytest

import jaxlm
from jaxlm.errors import UserError
from jaxlm.run.folder import RunFolder
from jaxlm.storage import migrations, read_record, write_record
from tests.caps import capped

FIXTURES = Path(__file__).parents[1] / "fixtures" / "b4469f6"
REFUSED = "refused"
ODD_VALUES = [None, "x", "", -1, 0, 1.5, 2**24, 10**30, True, [], {}, [None], {"x": 1}]


def flip_a_bit(folder):
    path = max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_an_older_record_goes_through_each_migration_and_a_newer_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(migrations.MIGRATIONS, ("toy", 1), lambda record: {"size": record["n"]})
    monkeypatch.setitem(migrations.MIGRATIONS, ("toy", 2), lambda record: {"size": record["size"] * 2})
    write_record(tmp_path / "toy.json", "toy", 1, {"n": 4})
    assert read_record(tmp_path / "toy.json", "toy", 3) == {"size": 8}
    write_record(tmp_path / "toy.json", "toy", 4, {})
    with pytest.raises(UserError, match="Upgrade jaxlm"):
        read_record(tmp_path / "toy.json", "toy", 3)


def test_a_new_key_at_its_default_changes_no_fingerprint():
    class Later(jaxlm.CorpusConfig):
        added: int = 3

    assert Later(files="a").non_defaults() == jaxlm.CorpusConfig(files="a").non_defaults()
    assert Later(files="a", added=4).non_defaults() != Later(files="a").non_defaults()


@pytest.mark.slow
@pytest.mark.parametrize("harm", [shutil.rmtree, lambda step: flip_a_bit(step / "params")])
def test_a_lost_or_damaged_last_checkpoint_is_named_and_trained_again(finished, capsys, harm):
    stored = RunFolder(finished).read_result()
    harm(finished / "checkpoints/10")
    with pytest.raises(UserError, match=r"checkpoint of its result is gone|fails its checksum"):
        jaxlm.load("run")
    assert jaxlm.run_config("tiny.toml", "run")["scores"] == stored["scores"]
    assert "Resuming" in (said := capsys.readouterr().err)
    assert "void" in said
    assert RunFolder(finished).checkpoints().latest_whole() == 10


def test_with_no_whole_checkpoint_nothing_is_printed_or_deleted(finished, cli):
    for step in ("6", "10"):
        flip_a_bit(finished / "checkpoints" / step / "training")
    assert "no earlier one is whole" in cli("run", "tiny.toml", "--out", "run")[0]
    assert RunFolder(finished).checkpoints().steps == [6, 10]
    shutil.rmtree(finished / "checkpoints")
    assert "checkpoints are gone" in cli("run", "tiny.toml", "--out", "run")[0]
    assert "lost its last checkpoint" in jaxlm.compare_runs(["run"]).notes[0]


@pytest.mark.parametrize("kept", [slice(0), slice(-1), slice(2, None)])
def test_metrics_that_were_cut_void_the_result(finished, cli, kept):
    path = finished / "metrics.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[kept]))
    for command in ("run", "tiny.toml", "--out", "run"), ("compare", "run"):
        error, output = cli(*command)
        assert ("has lost lines" in error, output) == (True, "")


def test_an_edited_result_is_measured_again(finished):
    path = finished / "result.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"val_loss": 0.1}))
    assert jaxlm.run_config("tiny.toml", "run")["val_loss"] == stored["val_loss"]


def test_commands_replace_only_their_own_files_and_know_the_home_folder(finished, project, cli, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    for name in ("curves.csv", "page.html"):
        (project / name).write_text("mine")
    assert "would replace" in cli("compare", "run", "--out", ".")[0]
    assert "would replace" in cli("inspect", "batch", "run", "--html", "page.html")[0]
    assert {(project / name).read_text() for name in ("curves.csv", "page.html")} == {"mine"}
    for _ in range(2):
        assert cli("inspect", "batch", "~/run", "--html", "~/batch.html")[0] is None
    assert cli("compare", "~/run", "--out", "~/page")[0] is None
    assert (project / "page/comparison.html").exists()
    assert not (project / "~").exists()


def mutated(text, rng):
    """Cut short, or with one value anywhere in its JSON dropped or replaced."""
    if rng.random() < 0.1:
        return text[: rng.randrange(len(text))]
    root = node = json.loads(text)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.7):
            break
        node = node[key]
    if rng.random() < 0.3:
        del node[key]
    else:
        node[key] = rng.choice(ODD_VALUES)
    return json.dumps(root)


def compare(name):
    return jaxlm.compare_runs([name]).rows()


def weights(name):
    return [float(leaf.sum()) for leaf in jax.tree.leaves(jaxlm.load(name).params)]


def store_tokens():
    store = jaxlm.prepare.open_store("store", jaxlm.load_tokenizer("tokenizers/bpe"))
    return [documents.tokens.tolist() for documents in store.train.values()]


def classes():
    return list(jaxlm.Classifier.load("classifier").classes)


def rank_ids():
    return jaxlm.load_tokenizer("tokenizers/ranks").encode("The cat jumps.")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("lora/run.json", lambda: compare("lora")),
        pytest.param("lora/run.json", lambda: weights("lora"), marks=pytest.mark.slow),
        pytest.param("finished/run.json", lambda: weights("finished"), marks=pytest.mark.slow),
        pytest.param("lora/checkpoints/4/checkpoint.json", lambda: weights("lora"), marks=pytest.mark.slow),
        ("lora/result.json", lambda: compare("lora")),
        ("lora/metrics.jsonl", lambda: compare("lora")),
        ("lora/checkpoints/4/checkpoint.json", lambda: RunFolder("lora").checkpoints().latest_whole()),
        ("sweep/sweep.json", lambda: compare("sweep")),
        ("store/store.json", store_tokens),
        ("classifier/classifier.json", classes),
        ("tokenizers/ranks/jaxlm_tokenizer.json", rank_ids),
        ("tokenizers/ranks/encoding.json", rank_ids),
    ],
)
def test_a_record_is_read_however_it_is_spelt_and_a_fuzzed_one_is_read_or_refused_in_one_line(
    tmp_path, monkeypatch, name, read
):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "stored"))
    path, rng = Path(name), random.Random(name)
    pieces = path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]

    def outcome(records):
        path.write_text("\n".join(records) + "\n")
        try:
            with capped():
                return read()
        except UserError as error:
            assert "\n" not in str(error)
            return REFUSED

    stored = read()
    assert stored
    assert (
        outcome([json.dumps(json.loads(piece), separators=(" ,", " : ")) + "\r" for piece in pieces])
        == stored
    )
    for ruined in "[]", pieces[0][:-5]:
        assert outcome([ruined, *pieces[1:]]) != stored
    outcomes = []
    for _ in range(60):
        chosen = rng.randrange(len(pieces))
        changed = [mutated(piece, rng) if index == chosen else piece for index, piece in enumerate(pieces)]
        outcomes.append(outcome(changed))
    assert REFUSED in outcomes
    if read is store_tokens:  # its fingerprint covers them
        assert all(each in (REFUSED, stored) for each in outcomes)
    assert outcome(pieces) == stored
