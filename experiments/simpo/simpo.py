"""Simple preference optimisation (SimPO; Meng et al. 2024): a preference loss with no reference model."""

import jax
import jax.numpy as jnp

import jaxlm
from jaxlm.objectives.pairs import score_pairs


class Simpo(jaxlm.Objective):
    """−log σ(reward of the chosen − reward of the rejected − γ). A reward is β × the mean log-probability."""

    reads_kernels = False

    beta: float = 2.0
    gamma: float = 1.0
    """The margin that the chosen reply should win by."""

    def check(self, run):
        if not run.has_pairs:
            raise jaxlm.UserError("SimPO needs records with a chosen and a rejected reply.")

    def loss(self, config, params, frozen, batch, key):
        scores = score_pairs(config, params, batch, key)
        rewards = self.beta * scores.log_probs / scores.lengths
        margins = rewards[..., 0] - rewards[..., 1]

        def total(values):
            return jnp.sum(values, where=scores.is_pair, dtype=jnp.float32)

        metrics = {"reward_accuracy": total(margins > 0), "reward_margin": total(margins)}
        return total(-jax.nn.log_sigmoid(margins - self.gamma)), total(scores.is_pair), metrics
