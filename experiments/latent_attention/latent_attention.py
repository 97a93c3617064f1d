"""Multi-head latent attention, after DeepSeek-V2: the cache holds one short vector a token, for all heads."""

from typing import Annotated, ClassVar

import jax.numpy as jnp
from flax import linen as nn
from pydantic import Field, PositiveInt

from jaxlm.model import Attention, Norm, Slots, apply_rope, attention_weights, dense, weighted_values


class LatentAttention(Attention):
    rank: PositiveInt = 32
    """Of the latent, from which every head's keys and values follow."""
    rope_size: Annotated[int, Field(gt=0, multiple_of=2)] = 8
    """Further channels that carry positions, since a rotation cannot pass through the latent."""

    axes: ClassVar = {"key_up": ("heads", None, None), "value_up": ("heads", None, None)}

    @nn.compact
    def __call__(self, x, positions, mask, cache):
        config, (batch, time, _) = self.config, x.shape
        heads, size, rank = config.heads, config.head_dim, self.rank

        def up(name):
            return self.param(name, nn.initializers.normal(rank**-0.5), (heads, rank, size)).astype(x.dtype)

        # One head of [latent, position] serves as the key of all heads, and its latent as their value.
        latent = Norm(config, name="latent_norm")(dense(config, rank, "latent")(x))
        position = apply_rope(config, dense(config, self.rope_size, "position")(x)[:, None], positions)
        keys = jnp.concatenate([latent[:, None], position], axis=-1)
        if cache is not None:
            cache = cache.write(keys, mask.slots)
            keys = cache.array

        # q·(W c) = (Wᵀq)·c: the queries go down to the latent, so that keys never come up from it.
        queries = dense(config, heads * (size + self.rope_size), "query")(x)
        content, position = jnp.split(queries.reshape(batch, time, heads, -1).swapaxes(1, 2), [size], axis=-1)
        content = jnp.einsum("bhtd,hrd->bhtr", content, up("key_up"))
        queries = jnp.concatenate([content, apply_rope(config, position, positions)], axis=-1)
        queries *= ((rank + self.rope_size) / (size + self.rope_size)) ** 0.5  # the scale of the full heads

        weights = attention_weights(queries, keys, mask)
        self.sow("intermediates", "weights", weights)  # for `jaxlm inspect`
        mixed = jnp.einsum("bhtr,hrd->bthd", weighted_values(weights, keys[..., :rank]), up("value_up"))
        return dense(config, config.width, "output", residual=True)(mixed.reshape(batch, time, -1)), cache

    def empty_cache(self, batch_size, capacity):
        shape = (batch_size, 1, capacity, self.rank + self.rope_size)
        return Slots(jnp.zeros(shape, self.config.compute_dtype))
