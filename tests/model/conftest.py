from pathlib import Path

import jax
import numpy as np
import pytest

from jaxlm.model import parameter_shapes

ROOT = Path(__file__).parents[2]


@pytest.fixture
def own_parts(monkeypatch):
    """The module of test parts. The worked examples can be imported too."""
    for folder in "tests/model", "experiments/mixture_of_experts", "experiments/latent_attention":
        monkeypatch.syspath_prepend(ROOT / folder)
    return __import__("own_parts")


@pytest.fixture(scope="session")
def random_params():
    def draw(config):
        random = np.random.default_rng(0)
        return jax.tree.map(
            lambda leaf: jax.device_put(random.normal(0, 0.4, leaf.shape).astype("f")),
            parameter_shapes(config),
        )

    return draw
