"""What a run says about its speed, before it starts and while it goes."""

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
