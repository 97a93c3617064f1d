"""What a run says about its speed, before it starts and while it goes."""

import json
import time

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxlm
from jaxlm.model import flops_per_token
from jaxlm.run.folder import RunFolder
from jaxlm.train import Trainer
from jaxlm.train.throughput import peak_tflops


@pytest.fixture(scope="module")
def watched(tiny, tmp_path_factory):
    """A profiled run with a known peak, whose validation takes an hour by its clock."""
    folder, mean_loss, clock, hours = (
        tmp_path_factory.mktemp("watched"),
        Trainer.mean_loss,
        time.perf_counter,
        [],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "mean_loss", lambda *given: hours.append(1) or mean_loss(*given))
        patch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))
        overrides = ["train.profile=true", "train.peak_tflops=2", "train.log_every=5", "evaluate.prompts=[]"]
        return jaxlm.run_config(tiny, folder, overrides), RunFolder(folder)


@pytest.mark.slow
def test_lines_hold_the_mean_of_their_steps_and_count_only_the_time_of_steps(watched, reference, curve):
    result, folder = watched
    lines = [line for line in folder.read_metrics() if "loss" in line]
    singly = [line for line in RunFolder(reference["run_dir"]).read_metrics() if "loss" in line][:5]
    assert [line["step"] for line in lines] == [5, 8, 10, 15, 16]
    assert lines[0]["loss"] == pytest.approx(
        np.average([line["loss"] for line in singly], weights=[line["targets"] for line in singly])
    )
    assert [line["compile_seconds"] > 0 for line in lines] == [True, False, False, False, False]
    assert result["training_seconds"] < 3600
    assert result["tokens_per_second"] == pytest.approx(16 * 4 * 32 / result["training_seconds"])
    flops = flops_per_token(folder.read_record().config.model, 32)
    assert result["mfu"] == pytest.approx(result["tokens_per_second"] * flops / 2e12)
    assert result["peak_memory_bytes"] > 10**8
    assert (result["computed_on"]["kernel"], reference["mfu"]) == ("plain", None)


@pytest.mark.slow
def test_tensorboard_reads_the_same_figures_and_a_profile_is_captured(watched):
    _, folder = watched
    events = EventAccumulator(str(folder.path / "tensorboard")).Reload()
    for name in ("loss", "val_loss", "tokens_per_second", "mfu", "peak_memory_bytes"):
        logged = {line["step"]: line[name] for line in folder.read_metrics() if name in line}
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(logged)
    assert list(folder.path.glob("profile/plugins/profile/*/*.xplane.pb"))


def test_flops_are_those_of_the_products_that_xla_counts():
    config = jaxlm.ModelConfig(vocab_size=2048, context=256, layers=1, width=512, heads=8, kv_heads=2)
    params = jax.eval_shape(lambda: jaxlm.init_params(config, jax.random.key(0)))
    batch = jaxlm.pack([[1] * 257], 256)
    lowered = jax.jit(jax.grad(lambda params: jaxlm.cross_entropy(config, params, batch)[0])).lower(params)
    assert 256 * flops_per_token(config, 256) == pytest.approx(lowered.cost_analysis()["flops"], rel=0.03)


def test_a_peak_is_looked_up_by_the_devices_kind():
    kinds = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "TPU v5 lite", "TPU v5", "NVIDIA RTX A1000", "cpu"]
    assert [peak_tflops(kind) for kind in kinds] == [989, 756, 197, 459, None, None]


def test_a_dry_run_sizes_gpt2_for_another_mesh_and_writes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("word " * 80_000)
    arguments = ("run", "gpt2-124m", "corpus.files=text.txt", "prepare.validation_fraction=0", "--dry-run")
    found = json.loads(cli(*arguments, "model.vocab_size=50257", "mesh.data=1", "mesh.fsdp=8", "--json")[1])
    assert found["parameters"] == 124_439_808
    assert found["bytes_per_device"]["weights"] == pytest.approx(124_439_808 * 4 / 8, rel=0.01)
    assert (found["data_tokens"], found["epochs"]) == (100_000, found["tokens"] / 100_000)
    assert found["estimated"] == ["activations", "epochs"]
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


def test_a_mesh_with_more_devices_than_a_micro_batch_has_rows_takes_one_row_on_each(tiny, cli):
    output = cli("run", tiny, "train.micro_batch_size=2", "mesh.data=4", "--dry-run", "--json")[1]
    assert json.loads(output)["rows_per_device"] == 1


def test_a_dry_run_counts_a_stores_tokens_and_says_what_it_cannot_know(tiny, reference, cli):
    (store,) = RunFolder(reference["run_dir"]).path.glob("prepared/store-*")
    output = cli("run", tiny, "corpus=", f"store={store}", "--dry-run")[1]
    assert f"{reference['parameters']:,} parameters" in output
    assert f"epochs of {reference['sources'][0]['tokens']:,} tokens, counted" in output
    assert "Epochs are unknown" in cli("run", tiny, "corpus.files=tinyshakespeare", "--dry-run")[1]
    assert "cannot be split over 3 devices" in cli("run", tiny, "mesh.data=3", "--dry-run")[0]
