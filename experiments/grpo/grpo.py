"""Group relative policy optimisation (GRPO; Shao et al. 2024), with a reward function of your own.

Each step samples a group of replies to each of a few prompts, and makes those that beat their group more
likely. There is one update for each batch of samples, so the probability ratio is 1 and needs no clipping.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxlm
from jaxlm.config import import_object
from jaxlm.model import token_losses
from jaxlm.objectives.sampling import prompts_at, roll_out


class Rollouts(NamedTuple):
    samples: jaxlm.Batch
    """A sequence for each reply, in which only the reply's tokens have weight."""
    rewards: np.ndarray
    advantages: np.ndarray


class Grpo(jaxlm.Objective):
    on_policy = True
    reads_kernels = False

    reward: str
    """`module:function`, from the text of a prompt and its `Completion` to a number."""
    group_size: int = 8
    """Replies to each prompt."""
    max_new_tokens: int = 64
    kl_weight: float = 0.02
    """Of the KL penalty to the model before training."""

    def check(self, run):
        import_object(self.reward)
        if self.group_size < 2 or run.config.train.batch_size % self.group_size:
            raise jaxlm.UserError("objective.group_size must be 2 or more, and divide train.batch_size.")

    def setup(self, run):
        """The reference's weights, which the loss gets as `frozen`."""
        return run.initial().params

    def batch(self, run, step, shard, policy):
        distinct = prompts_at(run, step)[: run.config.train.batch_size // self.group_size]
        prompts = [prompt for prompt in distinct for _ in range(self.group_size)]
        samples, completions = roll_out(run, policy, prompts, step, self.max_new_tokens)

        reward, texts = import_object(self.reward), map(run.tokenizer.decode, prompts)
        rewards = np.array([reward(*each) for each in zip(texts, completions, strict=True)], np.float32)
        groups = rewards.reshape(-1, self.group_size)
        advantages = (groups - groups.mean(axis=1, keepdims=True)) / (
            groups.std(axis=1, keepdims=True) + 1e-4
        )
        return Rollouts(samples, rewards, advantages.ravel())

    def loss(self, config, params, frozen, batch, key):
        """The mean over replies of the mean over their tokens."""
        samples, rewards, advantages = batch
        log_probs = -token_losses(config, params, samples, key)
        log_ratios = -token_losses(config, frozen, samples) - log_probs
        kl = jnp.exp(log_ratios) - log_ratios - 1  # an unbiased estimate that is never negative

        lengths = jnp.maximum(samples.weights.sum(axis=1, keepdims=True), 1)
        per_token = (self.kl_weight * kl - advantages[:, None] * log_probs) / lengths
        metrics = {"reward": rewards.sum(), "kl": (kl / lengths).sum(), "reply_tokens": lengths.sum()}
        return per_token.sum(), jnp.float32(len(rewards)), metrics
