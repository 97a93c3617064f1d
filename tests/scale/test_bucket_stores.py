"""Token stores that are read where they lie, in a bucket."""

import json
import random
import shutil

import jax
import numpy as np
import pytest

from jaxlm import load_tokenizer
from jaxlm.corpus import CorpusConfig
from jaxlm.data import DataConfig
from jaxlm.data.layouts import STEPS_AHEAD
from jaxlm.data.mixture import Mixture
from jaxlm.prepare import PrepareConfig, open_store, prepare, without_test_text
from jaxlm.run.staging import make_shared_store, open_shared_store
from jaxlm.storage import Damaged, ranges

BYTES = load_tokenizer("bytes")
SETTINGS = PrepareConfig(filter=False, deduplicate=False, validation_fraction=0.02)


def words(draw, count):
    return " ".join("".join(draw.choices("abcdefghij", k=5)) for _ in range(count))


TEXTS = [words(random.Random(n), 50 + n) for n in range(200)]


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr("jaxlm.storage.places.HELD_BYTES", 0)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    records = [{"text": text, "language": "eng_Latn"} for text in TEXTS]
    records += [{"prompt": text[:9], "response": text[20:31], "language": "tur_Latn"} for text in TEXTS]
    path = tmp_path_factory.mktemp("corpus") / "text.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return CorpusConfig(files=path)


@pytest.fixture(scope="module")
def local(corpus, tmp_path_factory):
    return prepare(corpus, SETTINGS, BYTES, tmp_path_factory.mktemp("store"))


@pytest.fixture
def uploaded(local, gs_bucket, fake_gcs):
    """As a user would copy it there."""
    fake_gcs.files.put(f"{local.folder}/", f"{gs_bucket}/store", recursive=True)
    return f"{gs_bucket}/store"


@pytest.mark.parametrize("layout", ["auto", "buckets"])
def test_batches_are_those_of_the_store_on_a_disk(local, any_bucket, layout, monkeypatch):
    url, files = any_bucket
    monkeypatch.setattr(ranges, "CACHE_BYTES", 20_000)
    files.put(f"{local.folder}/", f"{url}/store", recursive=True)
    remote = open_store(f"{url}/store", BYTES)
    config = DataConfig(layout=layout, temperature=100)
    ours, theirs = (Mixture(store.train, config, 64, 4) for store in (remote, local))
    for step in range(3):
        jax.tree.map(np.testing.assert_array_equal, ours[step], theirs[step])
    assert remote.validation_texts("eng_Latn") == local.validation_texts("eng_Latn")
    around = np.arange(-3, 3)
    ends = [store.train["eng_Latn"].tokens.take(around, mode="wrap").tolist() for store in (remote, local)]
    assert ends[0] == ends[1]


def test_a_host_reads_the_bytes_of_its_rows_and_no_others(local, uploaded, fake_gcs, tmp_path):
    store = open_store(uploaded, BYTES, verify=False)
    held_out = sum(each.tokens.nbytes for each in local.validation.values())
    assert fake_gcs.moved("test", "read", "tokens.bin") == held_out
    text, steps, hosts = {"eng_Latn": store.train["eng_Latn"]}, 12, 4
    mixture = Mixture(text, DataConfig(), 64, 8)
    for step in range(steps):
        mixture.part(step, 1, hosts)
    text["eng_Latn"].tokens.cache._readers.shutdown()
    rows = [spans for step in range(steps + STEPS_AHEAD) for _, spans in mixture.rows(step)[2:4]]
    assert fake_gcs.moved("test", "read", "tokens.bin") == held_out + 2 * int(np.diff(rows).sum())
    assert sorted(path.name for path in store.folder.iterdir()) == ["store.json", "validation.jsonl"]


def test_the_cache_keeps_the_latest_ranges_up_to_its_size(monkeypatch):
    monkeypatch.setattr(ranges, "CACHE_BYTES", 2 * (10 + ranges.BYTES_PER_ENTRY))
    asked, content = [], bytes(range(30))
    cache = ranges.RangeCache(
        lambda wanted: asked.extend(wanted) or [content[slice(*each)] for each in wanted]
    )
    array = ranges.RangedArray(cache, np.dtype("u1"), range(30))
    for start in (0, 10, 0, 20, 0, 10):
        assert array[start : start + 10].tobytes() == content[start : start + 10]
    assert [start for start, _ in asked] == [0, 10, 20, 10]


@pytest.mark.parametrize("is_read_only", [False, True])
def test_tokens_are_verified_once_and_again_when_they_change(
    local, uploaded, fake_gcs, is_read_only, tmp_path, monkeypatch
):
    sound = (local.folder / "tokens.bin").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(fake_gcs, "refuses", lambda key: is_read_only)
        in_use = open_store(uploaded, BYTES)
    assert fake_gcs.moved("test", "read", "tokens.bin") == len(sound)
    if not is_read_only:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    open_store(uploaded, BYTES)
    assert fake_gcs.moved("test", "read", "tokens.bin") < 1.1 * len(sound)

    fake_gcs.files.pipe(f"{uploaded}/tokens.bin", sound[:99] + bytes([sound[99] ^ 1]) + sound[100:])
    with pytest.raises(Damaged, match="changed while it was in use"):
        in_use.train["eng_Latn"].tokens[40:60]
    with pytest.raises(Damaged, match="their checksum differs"):
        open_store(uploaded, BYTES)
    fake_gcs.files.pipe(f"{uploaded}/tokens.bin", sound[:-2])
    with pytest.raises(Damaged, match=f"{uploaded}/tokens.bin is missing or cut short"):
        open_store(uploaded, BYTES, verify=False)


def test_a_later_host_verifies_its_copy_on_a_disk_but_not_the_bucket(
    local, uploaded, fake_gcs, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxlm.run.staging.is_first_host", lambda: False)
    tokens = shutil.copytree(local.folder, tmp_path / "copy") / "tokens.bin"
    tokens.write_bytes(bytes(tokens.stat().st_size))
    with pytest.raises(Damaged, match="their checksum differs"):
        open_shared_store(str(tokens.parent), BYTES)
    open_shared_store(uploaded, BYTES)
    assert fake_gcs.moved("test", "read", "tokens.bin") < tokens.stat().st_size / 10


def test_a_copy_without_test_text_goes_to_the_bucket_and_leaves_the_disk(
    local, uploaded, gs_bucket, fake_gcs, tmp_path
):
    given, copy = open_store(uploaded, BYTES), f"{gs_bucket}/copy"
    assert not make_shared_store(
        copy, lambda folder: without_test_text(given, BYTES, ["unseen " * 20], folder)
    )
    assert make_shared_store(copy, lambda folder: without_test_text(given, BYTES, TEXTS[:5], folder))
    assert not list(tmp_path.rglob("tokens.bin"))
    expected = without_test_text(local, BYTES, TEXTS[:5], tmp_path / "on a disk")
    assert open_store(copy, BYTES).fingerprint == expected.fingerprint != local.fingerprint
    assert (
        fake_gcs.moved("test", "read", "copy/tokens.bin")
        < (expected.folder / "tokens.bin").stat().st_size / 10
    )
