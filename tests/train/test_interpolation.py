import jax.numpy as jnp
import numpy as np
import optax

from jaxlm.train import OptimizerConfig, make_optimizer

FIRST = np.array([1.0, -2.0, 3.0], np.float32)


def path(steps, **settings):
    optimizer = make_optimizer(OptimizerConfig(learning_rate=0.1, warmup_steps=0, **settings), steps)
    weights, state, found = jnp.array(FIRST), optimizer.init(FIRST), []
    for _ in range(steps):
        updates, state = optimizer.update(2 * weights, state, weights)
        found.append(weights := optax.apply_updates(weights, updates))
    return np.array(found)


def test_only_the_last_step_goes_back_towards_the_first_weights():
    plain, interpolated = path(5), path(5, interpolation=0.7)
    np.testing.assert_array_equal(interpolated[:-1], plain[:-1])
    np.testing.assert_allclose(interpolated[-1], 0.3 * FIRST + 0.7 * plain[-1], rtol=1e-6)
