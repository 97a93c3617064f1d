"""Checkpoints on stand-ins for Google Cloud Storage, which Orbax reaches itself, and for S3."""

import json
import shutil
from pathlib import Path

import jax
import pytest

import jaxlm
from jaxlm.storage import Damaged
from jaxlm.storage.checksums import checksums_of
from jaxlm.storage.places import Listed
from jaxlm.train.checkpoints import Checkpoints
from jaxlm.train.step import TrainState

FIXTURES = Path(__file__).parents[1] / "fixtures"


def state_at(step):
    fields = dict.fromkeys(TrainState._fields, ()) | {"params": {"weights": jax.numpy.arange(4.0) + step}}
    return TrainState(**fields)._replace(step=jax.numpy.array(step))


def save(place, *steps, **options):
    with Checkpoints(place, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, state_at(step))


def weights(place, step):
    return Checkpoints(place).restore(step, state_at(0)).params["weights"].tolist()


def largest_array_file(files, folder):
    sizes = {key: about["size"] for key, about in files.find(folder, detail=True).items()}
    return max((key for key in sizes if "/d/" in key or key.endswith("/0")), key=sizes.get)


def test_the_crc_is_the_one_that_buckets_list():
    assert checksums_of([b"1234", b"56789"])[1] == "crc32c:4waSgw=="  # CRC-32C's check value, E3069283


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["fails its checksum", "is missing"])
def test_a_damaged_step_is_named_passed_over_and_saved_anew(any_bucket, fault, capsys):
    url, files = any_bucket
    save(url, 1, 2)
    assert weights(url, 2) == [2, 3, 4, 5]
    key = largest_array_file(files, f"{url}/checkpoints/2/params")
    files.rm(key) if fault == "is missing" else files.pipe(key, files.cat(key)[::-1])
    with pytest.raises(Damaged, match=fault):
        weights(url, 2)
    checkpoints = Checkpoints(url)
    assert checkpoints.latest_whole() == 1
    with checkpoints:
        checkpoints.save(2, state_at(7))
    assert weights(url, 2) == [7, 8, 9, 10]


def test_a_failed_write_counts_for_nothing_and_costs_no_earlier_step(gs_bucket, fake_gcs, monkeypatch):
    save(gs_bucket, 1)
    with monkeypatch.context() as patch, pytest.raises(jaxlm.UserError, match="Cannot write checkpoint"):
        patch.setattr(fake_gcs, "refuses", lambda key: "/2/training/ocdbt" in key)
        save(gs_bucket, 2, keep_last=1)
    assert fake_gcs.files.find(f"{gs_bucket}/checkpoints/2")
    assert (Checkpoints(gs_bucket).latest_whole(), weights(gs_bucket, 1)) == (1, [1, 2, 3, 4])
    save(gs_bucket, 2, keep_last=1)
    assert weights(gs_bucket, 2) == [2, 3, 4, 5]
    assert not fake_gcs.files.find(f"{gs_bucket}/checkpoints/1")


def test_checking_a_step_reads_only_its_record(gs_bucket, fake_gcs):
    save(gs_bucket.replace("gs://", "gcs://"), 1)
    fake_gcs.transfers.clear()
    assert Checkpoints(gs_bucket).latest_whole() == 1
    assert {Path(each.key).name for each in fake_gcs.transfers} == {"checkpoint.json"}


@pytest.mark.slow
def test_a_step_moves_between_a_disk_and_a_bucket_and_is_still_checked(any_bucket, tmp_path):
    url, files = any_bucket
    save(f"{url}/down", 1)
    files.get(f"{url}/down", str(tmp_path / "down"), recursive=True)
    save(tmp_path / "up", 1)
    files.put(str(tmp_path / "up"), f"{url}/up", recursive=True)
    assert weights(tmp_path / "down", 1) == weights(f"{url}/up", 1) == [1, 2, 3, 4]
    files.pipe(f"{url}/up/checkpoints/1/params/_METADATA", b"{}")
    (tmp_path / "down/checkpoints/1/params/_METADATA").write_text("{}")
    for place in (tmp_path / "down", f"{url}/up"):
        with pytest.raises(Damaged, match="_METADATA fails its checksum"):
            weights(place, 1)


@pytest.mark.parametrize("name", ["sweep//cell", "try#2", "wider?"])
def test_steps_stay_apart_at_an_address_that_orbax_would_respell(gs_bucket, fake_gcs, name):
    """A sweep whose --out ends in a slash has cells of the first kind."""
    save(url := f"{gs_bucket}/{name}", 1, 2, 3)
    assert [weights(url, step)[0] for step in Checkpoints(url).steps] == [2, 3]
    steps = tuple(f"{url.removeprefix('gs://')}/checkpoints/{step}/" for step in (2, 3))
    assert all(key.startswith(steps) for key in fake_gcs.objects)


def test_a_step_that_was_listed_with_only_etags_is_whole_when_they_change(gs_bucket, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxlm.storage.places.as_listed", lambda details: Listed(details["size"], "etag:1"))
        save(gs_bucket, 1)
    assert Checkpoints(gs_bucket).latest_whole() == 1


def test_a_refused_read_does_not_advise_removing_the_step(gs_bucket, monkeypatch):
    def refuse(*_):
        raise ValueError("PERMISSION_DENIED")

    save(gs_bucket, 1)
    monkeypatch.setattr("jaxlm.train.checkpoint_arrays._restore", refuse)
    with pytest.raises(jaxlm.UserError, match=r"PERMISSION_DENIED\). Check your access"):
        weights(gs_bucket, 1)


def test_the_kept_example_of_version_4_opens():
    assert weights(FIXTURES / "version-4", 1) == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_run_that_the_first_release_kept_in_a_bucket_resumes(any_bucket, tmp_path, monkeypatch):
    """Its checkpoint has a file for each chunk. It lacks Orbax's mark of a finished save, as some do."""
    (url, files), released = any_bucket, FIXTURES / "b4469f6"
    run = shutil.copytree(
        released / "unfinished", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints")
    )
    shutil.unpack_archive(FIXTURES / "b4469f6-bucket/checkpoints.tar.xz", run, filter="data")
    files.put(str(run), f"{url}/run", recursive=True)
    monkeypatch.chdir(released)
    expected = json.loads(Path("expected.json").read_text())["unfinished"]["resumed_val_loss"]
    resumed = jaxlm.run_config("run.toml", f"{url}/run")
    assert resumed["val_loss"] == pytest.approx(expected, rel=1e-6)
    assert files.cat(f"{url}/run/metrics.jsonl").startswith((run / "metrics.jsonl").read_bytes())
