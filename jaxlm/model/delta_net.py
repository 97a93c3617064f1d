"""Gated DeltaNet, Qwen3.5's linear attention: a short convolution, then a state of fixed size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from jaxlm.kernels.delta_rule import State, delta_chunks, delta_step
from jaxlm.kernels.masks import Mask
from jaxlm.model.layers import Hidden, Ids, unit_rms
from jaxlm.model.linear import dense, dense_group
from jaxlm.model.part_configs import DeltaNetConfig
from jaxlm.model.parts import Part
from jaxlm.model.randomness import normal_param

Channels = Float[Array, "batch _ channels"]


class DeltaCache(NamedTuple):
    recent: Channels
    """The convolution's last inputs."""
    state: State


class DeltaNet(Part):
    @property
    def sizes(self) -> DeltaNetConfig:
        assert self.config.delta_net
        return self.config.delta_net

    @nn.compact
    def __call__(
        self, x: Hidden, positions: Ids, mask: Mask, cache: DeltaCache | None
    ) -> tuple[Hidden, DeltaCache | None]:
        # Each document's tokens side by side and padding last, wherever it stood.
        last = jnp.iinfo(mask.segment_ids.dtype).max
        order = jnp.argsort(jnp.where(mask.segment_ids == 0, last, mask.segment_ids), axis=1)
        segments = jnp.take_along_axis(mask.segment_ids, order, axis=1)
        y, after = self.mix(_reordered(x, order), segments, cache or self.empty_cache(len(x), 0))
        return _reordered(y, jnp.argsort(order, axis=1)), after if cache else None

    @nn.nowrap
    def mix(self, x: Hidden, segments: Ids, cache: DeltaCache) -> tuple[Hidden, DeltaCache]:
        config, sizes, real = self.config, self.sizes, segments != 0
        documents = jnp.cumsum(real & (jnp.diff(segments, prepend=segments[:, :1]) != 0), axis=1)
        features = {"delta_input": sizes.channels, "delta_gate": sizes.value_width}
        features |= {"delta_strength": sizes.value_heads, "delta_decay": sizes.value_heads}
        inputs, gate, strength, decay = dense_group(config, x, features)

        inputs = jnp.concatenate([cache.recent, inputs], axis=1)
        recent = _reordered(inputs, real.sum(axis=1, keepdims=True) + jnp.arange(sizes.kernel_size - 1))
        taps = normal_param(
            self, "convolution", sizes.kernel_size**-0.5, sizes.channels, 1, sizes.kernel_size
        )
        heads = self.split(jax.nn.silu(_convolve(inputs, taps[:, 0], documents)))

        rate = jnp.exp(self.param("log_rate", _log_rates, sizes.value_heads).astype(jnp.float32))
        decay = decay.astype(jnp.float32) + self.param(
            "decay_offset", nn.initializers.ones, sizes.value_heads
        )
        gates = -rate * jax.nn.softplus(decay), jax.nn.sigmoid(strength.astype(jnp.float32))
        log_decay, strength = (jnp.where(real[..., None], each, 0).mT for each in gates)
        if x.shape[1] == 1:
            read, state = delta_step(*heads, log_decay, strength, cache.state)
        else:
            read, state = delta_chunks(*heads, log_decay, strength, cache.state, documents)

        read = unit_rms(read, config.norm_epsilon)
        read *= self.param("output_scale", nn.initializers.ones, sizes.value_size)
        gated = read.swapaxes(1, 2).reshape(gate.shape) * jax.nn.silu(gate.astype(jnp.float32))
        return dense(config, config.width, "delta_output", residual=True)(gated), DeltaCache(recent, state)

    @nn.nowrap
    def split(self, mixed: Channels) -> tuple[Array, Array, Array]:
        """Queries, keys and values, by head. Neighbouring value heads share a query and a key."""
        sizes = self.sizes
        queries, keys, values = jnp.split(mixed, [sizes.key_width, 2 * sizes.key_width], axis=-1)

        def by_head(x: Array, size: int) -> Array:
            return x.reshape(*x.shape[:2], -1, size).swapaxes(1, 2)

        def unit(x: Array) -> Array:
            x = by_head(x, sizes.key_size)
            x *= jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-6)
            return jnp.repeat(x, sizes.value_heads // sizes.key_heads, axis=1)

        return unit(queries) * sizes.key_size**-0.5, unit(keys), by_head(values, sizes.value_size)

    @nn.nowrap
    def empty_cache(self, batch_size: int, capacity: int) -> DeltaCache:
        sizes = self.sizes
        return DeltaCache(
            jnp.zeros((batch_size, sizes.kernel_size - 1, sizes.channels), self.config.compute_dtype),
            jnp.zeros((batch_size, sizes.value_heads, sizes.key_size, sizes.value_size), jnp.float32),
        )


def _log_rates(key: Array, heads: int) -> Float[Array, " heads"]:
    """The heads start with memories from hundreds of tokens down to less than one."""
    return jnp.log(jnp.geomspace(1e-3, 1, heads, dtype=jnp.float32))


def _reordered(x: Channels, order: Int[Array, "batch _"]) -> Channels:
    return jnp.take_along_axis(x, order[..., None], axis=1, mode="clip")


def _convolve(inputs: Channels, taps: Float[Array, "channels kernel"], documents: Ids) -> Channels:
    """A causal convolution of each channel within each document. `inputs` opens with the recent ones."""
    time, kernel = documents.shape[1], taps.shape[1]
    owners, taps = jnp.pad(documents, ((0, 0), (kernel - 1, 0))), taps.astype(jnp.float32)
    terms = [
        jnp.where((owners[:, n : n + time] == documents)[..., None], inputs[:, n : n + time], 0) * taps[:, n]
        for n in range(kernel)
    ]
    return sum(terms[1:], terms[0])
