"""The chunked delta rule beside the rule itself, a token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.errors import UserError
from jaxlm.kernels.delta_rule import delta_chunks
from jaxlm.model import ModelConfig

DOCUMENTS = np.stack([np.repeat([0, 1, 2, 3], [5, 59, 1, 85]), np.zeros(150, int)])


def token_by_token(queries, keys, values, log_decay, strength, state):
    def step(state, token):
        query, key, value, log_decay, strength, starts = token
        state *= (jnp.exp(log_decay) * ~starts)[..., None, None]
        error = value - jnp.einsum("bhk,bhkv->bhv", key, state)
        state += jnp.einsum("bh,bhk,bhv->bhkv", strength, key, error)
        return state, jnp.einsum("bhk,bhkv->bhv", query, state)

    starts = np.diff(DOCUMENTS, prepend=0)[:, None] > 0
    tokens = [jnp.moveaxis(each, 2, 0) for each in (queries, keys, values, log_decay, strength, starts)]
    state, outputs = jax.lax.scan(step, state, tokens)
    return jnp.moveaxis(outputs, 0, 2), state


def test_chunks_give_the_values_and_gradients_of_the_rule_in_each_document():
    random = np.random.default_rng(0)
    queries, keys, values = random.normal(size=(3, 2, 2, 150, 4))
    keys[1] += 5  # alike, so that each write corrects the last
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    gates = -random.exponential(0.02, (2, 2, 150)), random.uniform(size=(2, 2, 150))
    inputs = [
        each.astype(np.float32) for each in (queries, keys, values, *gates, random.normal(size=(2, 2, 4, 4)))
    ]

    def with_gradients(rule):
        outputs, backward = jax.vjp(rule, *inputs)
        return outputs, backward(jax.tree.map(jnp.cos, outputs))

    found, expected = (
        jax.tree.leaves(jax.jit(with_gradients, static_argnums=0)(rule))
        for rule in (lambda *inputs: delta_chunks(*inputs, DOCUMENTS), token_by_token)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert np.abs(ours - theirs).max() < 1e-4 * np.abs(theirs).max()


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"delta_layers": [0]}, "needs delta_net"),
        ({"delta_net": {"key_heads": 3, "value_heads": 4}}, "multiple"),
    ],
)
def test_sizes_that_cannot_work_are_refused(fields, named):
    with pytest.raises(UserError, match=named):
        ModelConfig.parse(fields)
