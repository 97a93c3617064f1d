import jax
import pytest


@pytest.fixture
def become_a_gpu(monkeypatch):
    """After `become_a_gpu()`, jaxlm takes a GPU's forms, which a CPU runs too."""

    def switch():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        jax.clear_caches()

    yield switch
    jax.clear_caches()
