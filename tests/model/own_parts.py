"""Parts as a user would write them."""

from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxlm.model import MLP, Attention, Block, Experts, ModelConfig, Norm, Positions, Rotary, dense

TRACED = []


class Counted(Block):
    @nn.compact
    def __call__(self, x, positions, mask, cache):
        TRACED.append(1)
        return super().__call__(x, positions, mask, cache)


class AddsIndex(Block):
    def __call__(self, x, positions, mask, cache):
        return x + self.layer_index, cache


class Penalised(MLP):
    weight: float = 0.5
    kind: Literal["token", "row"] = "token"
    sizes: tuple[int, ...] = ()

    axes: ClassVar = {"mix": ("mlp", "width")}

    @nn.compact
    def __call__(self, x, real):
        y = super().__call__(x, real) @ self.param("mix", nn.initializers.normal(0.3), (x.shape[-1],) * 2)
        squares = jnp.square(y).mean(axis=-1)
        self.add_loss("mix", self.weight * (squares if self.kind == "token" else squares[:, 0]))
        self.add_metric("layer", self.layer_index)
        return y


class Tanh(Norm):
    slope: float = 0.5

    def __call__(self, x):
        return jnp.tanh(self.slope * x)


class Alibi(Positions):
    @nn.compact
    def bias(self, distances):
        slopes = self.param("slopes", nn.initializers.ones, (self.config.heads,))
        return -slopes[:, None, None] * distances[:, None]


class SameRotary(Rotary):
    pass


class SameExperts(Experts):
    pass


class Recurrent(Attention):
    """A moving average, which padding leaves alone and each document begins anew."""

    @nn.compact
    def __call__(self, x, positions, mask, cache):
        def step(state, token):
            value, position, segment = token
            new = jnp.where(position[:, None] == 0, 0, 0.7 * state) + value
            return jnp.where(segment[:, None] != 0, new, state), new

        values = dense(self.config, self.config.width, "value")(x)
        tokens = values.swapaxes(0, 1), positions.T, mask.segment_ids.T
        state, outputs = jax.lax.scan(step, self.empty_cache(len(x), 0) if cache is None else cache, tokens)
        return outputs.swapaxes(0, 1), None if cache is None else state

    def empty_cache(self, batch_size, capacity):
        return jnp.zeros((batch_size, self.config.width))


class Broken(MLP):
    def __call__(self, x, real):
        return {}["missing"]


class Bare(nn.Module):
    """No subclass of ours."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x, positions, mask, cache):
        return Attention(self.config, name="attention")(x, positions, mask, cache)
