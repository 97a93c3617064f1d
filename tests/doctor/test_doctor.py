"""The doctor passes a sound installation, and names each fault that is planted in it."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jaxlm import doctor
from jaxlm.doctor import checks, report, speed
from jaxlm.generate import compiled, sampling, speculation
from jaxlm.kernels import attention, experts, fused_attention, loss, masks, pointwise, products
from jaxlm.model import slots
from jaxlm.train import step


def wrapped(module, name, change):
    """What to patch so that `change(real, *arguments)` stands in for a function."""
    real = getattr(module, name)
    return module, name, lambda *arguments, **options: change(real, *arguments, **options)


def in_bfloat16(real, rows, kernel):
    return real(jax.lax.reduce_precision(rows, 8, 7), kernel)


def accepts_a_wrong_draft(real, config, params, sampler, state, drafts):
    after, sampled = real(config, params, sampler, state, drafts)
    ids = sampled.ids.at[0].set(jnp.where(sampled.ids[0] >= 0, drafts[:, 0], -1))
    return after, sampled._replace(ids=ids)


def mixes_documents(queries, keys, values, mask):
    return attention.plain_attention(
        queries, keys, values, dataclasses.replace(mask, segment_ids=0 * mask.segment_ids)
    )


FAULTS = {
    "float32 products": wrapped(products, "_project_rows", in_bfloat16),
    "attention: plain": wrapped(masks, "causal_mask", lambda real, queries, *rest: real(queries + 1, *rest)),
    "attention: splash": (fused_attention, "FUSED", {"splash": mixes_documents}),
    "loss: float32": wrapped(loss, "_joined", lambda real, chunks, like: real(chunks[::-1], like)),
    "experts": wrapped(experts, "_sort_into_tiles", lambda real, chosen, count: real(chosen[::-1], count)),
    "layer norm and gelu": wrapped(pointwise, "_normal_cdf", lambda real, x: real(1.01 * x)),
    "sharded step: one device": wrapped(
        step,
        "gradients",
        lambda real, loss, params, batch, *rest: real(loss, params, first_row(batch), *rest),
    ),
    "sampling": wrapped(sampling, "cut_off", lambda real, *arguments: 1.2 * real(*arguments)),
    "cached decoding": wrapped(slots, "write_slots", lambda real, stored, new, at: real(stored, new, at + 1)),
    "speculative decoding": wrapped(speculation, "verify", accepts_a_wrong_draft),
}


def first_row(batch):
    return jax.tree.map(lambda rows: rows[:1].repeat(len(rows), axis=0), batch)


@pytest.fixture
def small(monkeypatch):
    """Sizes that no other test has, so that nothing traced with a fault is used again, or the reverse."""
    for name in ("MODEL", "EXACT"):
        monkeypatch.setattr(checks, name, getattr(checks, name).model_copy(update={"width": 40}))
    monkeypatch.setattr(compiled, "_compiled", compiled._compile)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named(cli, tmp_path, monkeypatch, small, name):
    monkeypatch.setattr(*FAULTS[name])
    jax.clear_caches()
    error, printed = cli("doctor", "--json", "--only", name, "--out", tmp_path / "report.json")
    jax.clear_caches()
    (found,) = json.loads(printed)["checks"]
    assert (found["name"], found["passed"], found["note"]) == (name, False, None)
    assert f"These checks failed: {name}." in error
    assert doctor.read_report(tmp_path / "report.json")["passed"] is False


@pytest.mark.slow
def test_every_check_passes_on_eight_devices(tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "jaxlm", "doctor", "--json", "--no-speed", "--out", tmp_path / "report.json"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    found = json.loads(process.stdout)
    assert (found["device"], found["devices"], found["unavailable"]) == ("cpu", 8, {})
    assert all(check["passed"] for check in found["checks"])
    assert "sharded step: fsdp and tensor" in [check["name"] for check in found["checks"]]


@pytest.mark.slow
def test_speeds_are_shares_of_what_the_device_can_do(cli, tmp_path, monkeypatch):
    tiny = {
        "vocab_size": 272,
        "context": 64,
        "layers": 1,
        "width": 16,
        "heads": 2,
        "kv_heads": 2,
        "mlp_width": 8,
    }
    monkeypatch.setitem(speed.TRAINED, "cpu", ("tiny GPT", 2, tiny))
    monkeypatch.setitem(speed.DECODED, "cpu", ("tiny Llama", tiny))
    monkeypatch.setattr(report, "comparisons", list)
    error, printed = cli("doctor", "--out", tmp_path / "report.json")
    assert error is None and "MFU" in printed and "GB/s" in printed
    found = doctor.read_report(tmp_path / "report.json")["speed"]
    assert 0 < found["training"]["mfu"] < 1 and 0 < found["decoding"]["share_of_bandwidth"] < 1


def test_a_crash_is_a_failed_check_but_a_kernel_for_other_hardware_is_not(monkeypatch):
    def crash():
        raise RuntimeError("no driver\nand pages more")

    planted = [checks.Comparison("a", crash, 1), checks.Comparison("b", crash, 1, optional=True)]
    planted += [
        checks.Comparison("c", lambda: float("nan"), 1, optional=True),
        checks.Comparison("d", float, 1),
    ]
    monkeypatch.setattr(report, "comparisons", lambda: planted)
    found = doctor.examine(speed=False)
    assert (found.failed, found.unavailable) == (["a", "c"], {"b": "RuntimeError: no driver"})


def test_only_an_earlier_report_is_replaced(cli, tmp_path):
    (mine := tmp_path / "mine.json").write_text("{}")
    assert "is not a doctor's report" in cli("doctor", "--out", mine)[0]
    assert mine.read_text() == "{}"
    for _ in range(2):
        assert cli("doctor", "--only", "Float32 products", "--out", tmp_path / "report.json")[0] is None
    assert "No check is called lose" in cli("doctor", "--only", "lose", "--out", tmp_path / "report.json")[0]


def test_a_report_of_the_first_format_opens():
    found = doctor.read_report(Path(__file__).with_name("report-1.json"))
    assert (found["device"], found["devices"], found["checks"][0]["passed"]) == ("cpu", 8, True)


@pytest.mark.slow
def test_experts_are_within_the_tolerance_of_bfloat16(monkeypatch):
    monkeypatch.setattr(checks, "MODEL", checks.MODEL.model_copy(update={"dtype": "bfloat16"}))
    assert 1e-4 < checks.experts_error() < checks.tolerance(checks.BFLOAT16) / 2
