"""The warning about an unused GPU, against a script that stands in for nvidia-smi."""

from types import SimpleNamespace

import pytest

from jaxlm.train import gpus

H100, V100 = "NVIDIA H100 80GB HBM3, 580.65.06, 9.0", "Tesla V100-SXM2-16GB, 580.65.06, 7.0"
OLD_DRIVER = H100.replace("580", "550")


@pytest.fixture
def warning(monkeypatch, tmp_path):
    def on(reply, backend="cpu", platforms=None, **plugins):
        if reply:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{reply}'\necho '{reply}'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        config = SimpleNamespace(values={"jax_platforms": platforms})
        monkeypatch.setattr(gpus, "jax", SimpleNamespace(default_backend=lambda: backend, config=config))
        versions = {"jax": "0.11.2", "jaxlib": "0.11.2"} | {f"jax-{k}-plugin": v for k, v in plugins.items()}
        monkeypatch.setattr(gpus, "_version", versions.get)
        return gpus.unused_gpu_warning()

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return on


def test_nothing_is_said_without_a_gpu_or_when_it_is_used(warning):
    assert warning(None) is None
    assert warning(H100, backend="gpu") is None


@pytest.mark.parametrize(
    ("reply", "setup", "words"),
    [
        (H100, {}, "NVIDIA H100 80GB HBM3: JAX has no CUDA plug-in. Run `pip install -U 'jax[cuda13]'`"),
        (OLD_DRIVER, {}, "'jax[cuda12]'"),
        (V100, {}, "'jax[cuda12]'"),
        (OLD_DRIVER, {"cuda13": "0.11.2"}, "has 550 and 9.0. Run `pip uninstall jax-cuda13-plugin"),
        (H100.replace("580", "515"), {}, "driver is version 515, and JAX needs 525"),
        ("Tesla K80, 470.82, 3.7", {}, "capability is 3.7"),
        (H100, {"cuda12": "0.10.2"}, "'jax[cuda12]==0.11.2'"),
        (H100, {"cuda13": "0.11.2", "platforms": "cpu"}, "JAX_PLATFORMS is cpu"),
        (H100, {"cuda13": "0.11.2"}, "could not start CUDA"),
        ("Failed to initialize NVML: Driver/library version mismatch", {}, "says 'Failed to initialize"),
    ],
)
def test_the_cause_is_named_in_one_line(warning, reply, setup, words):
    line = warning(reply, **setup)
    assert words in line and "\n" not in line


def test_a_hidden_gpu(warning, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES hides it" in warning(H100, cuda13="0.11.2")
