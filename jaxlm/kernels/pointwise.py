"""Soft caps, LayerNorm and GELU. Their hand-written JVPs take fewer passes over memory than autodiff's."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def soft_cap(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    return x if cap is None else cap * jnp.tanh(x / cap)


def _moments(x: Float[Array, "... width"], epsilon: float) -> tuple[Array, Float[Array, "... 1"]]:
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred, jax.lax.rsqrt((centred**2).mean(axis=-1, keepdims=True) + epsilon)


def plain_standardise(x: Float[Array, "... width"], epsilon: float) -> Float[Array, "... width"]:
    centred, inverse_deviation = _moments(x, epsilon)
    return centred * inverse_deviation


standardise = jax.custom_jvp(plain_standardise, nondiff_argnums=(1,))


@standardise.defjvp
def _standardise_jvp(epsilon: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    centred, inverse_deviation = _moments(primals[0], epsilon)
    y, tangent = centred * inverse_deviation, tangents[0] * inverse_deviation
    return y, tangent - tangent.mean(axis=-1, keepdims=True) - y * (tangent * y).mean(axis=-1, keepdims=True)


def plain_gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jax.nn.gelu(x, approximate=False)


@jax.custom_jvp
def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Exact GELU, by erf. `jax.nn.gelu` goes by erfc, which costs several times as much on CPU."""
    return (x * _normal_cdf(x)).astype(x.dtype)


@gelu.defjvp
def _gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """One factor for the backward pass to keep, where autodiff would keep three."""
    (x,), (tangent,) = primals, tangents
    density = jnp.exp(-0.5 * x.astype(jnp.float32) ** 2) * (2 * math.pi) ** -0.5
    return gelu(x), tangent * (_normal_cdf(x) + x * density).astype(x.dtype)


def _normal_cdf(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return 0.5 + 0.5 * jax.lax.erf(x.astype(jnp.float32) * 0.5**0.5)
