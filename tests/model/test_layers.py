import functools

import jax
import numpy as np
import pytest
from flax import linen as nn

from jaxlm.kernels.pointwise import gelu, plain_gelu
from jaxlm.model import ModelConfig
from jaxlm.model.layers import Norm

X, SCALE, BIAS = (np.random.default_rng(0).normal(1, 3, shape).astype("f") for shape in [(2, 3, 8), 8, 8])


def normalise(module):
    return lambda x, scale, bias: module.apply({"params": {"scale": scale, "bias": bias}}, x)


@pytest.mark.parametrize(
    ("ours", "theirs", "arguments"),
    [
        (gelu, plain_gelu, [X]),
        (
            normalise(Norm(ModelConfig(norm="layer", bias="all"))),
            normalise(nn.LayerNorm(1e-5)),
            [X, SCALE, BIAS],
        ),
    ],
    ids=["gelu", "layer norm"],
)
def test_derivatives_in_closed_form_equal_those_of_the_libraries(ours, theirs, arguments):
    def with_gradients(function):
        output, backward = jax.vjp(function, *arguments)
        return output, backward(X[::-1])

    found, expected = jax.jit(lambda: (with_gradients(ours), with_gradients(theirs)))()
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), found, expected)
