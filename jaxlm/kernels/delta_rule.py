"""The gated delta rule (Yang et al. 2024), a token at a time or in chunks.

Each head's state S maps keys to values. At each token, S ← αS, then S ← S + βk(v − Sᵀk)ᵀ, and Sᵀq is read.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

CHUNK = 64

Keys = Float[Array, "batch heads time key_size"]
Values = Float[Array, "batch heads time value_size"]
Gates = Float[Array, "batch heads time"]
State = Float[Array, "batch heads key_size value_size"]
Square = Float[Array, "... chunk chunk"]

_exact = functools.partial(jnp.matmul, precision="highest")


def delta_step(
    queries: Keys, keys: Keys, values: Values, log_decay: Gates, strength: Gates, state: State
) -> tuple[Values, State]:
    """The rule for one token. `log_decay` is ln α, and `strength` is β."""
    state *= jnp.exp(log_decay)[..., None]
    error = values - (keys.mT * state).sum(axis=2, keepdims=True)
    state += keys.mT * (strength[..., None] * error)
    return (queries.mT * state).sum(axis=2, keepdims=True), state


def delta_chunks(
    queries: Keys,
    keys: Keys,
    values: Values,
    log_decay: Gates,
    strength: Gates,
    state: State,
    documents: Int[Array, "batch time"],
) -> tuple[Values, State]:
    """The rule for many tokens: matrix products within each chunk, and a scan from chunk to chunk.

    `documents` never falls. Document 0 goes on from `state`, and each later one starts from nothing.
    """
    time = queries.shape[2]
    size = min(CHUNK, 1 << (time - 1).bit_length())

    def chunked(x: Array, mode: str = "constant") -> Array:
        """With the chunks first. Zeros at the end neither decay the state nor write to it."""
        x = jnp.pad(x, [(0, -time % size if axis == 2 else 0) for axis in range(x.ndim)], mode)
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, size, *x.shape[3:]), 2, 0)

    documents = chunked(documents[:, None], "edge")
    before = jnp.concatenate([jnp.zeros_like(documents[:1]), documents[:-1]])[..., -1:]
    inputs = *map(chunked, (queries, keys, values, log_decay, strength)), documents, before
    state, outputs = jax.lax.scan(_chunk, state, inputs)
    return jnp.moveaxis(outputs, 0, 2).reshape(*values.shape[:2], -1, values.shape[3])[:, :, :time], state


def _chunk(state: State, inputs: tuple[Array, ...]) -> tuple[State, Values]:
    queries, keys, values, log_decay, strength, documents, before = inputs
    up_to = np.tri(documents.shape[-1], dtype=np.float32)
    earlier = np.tril(up_to, -1)
    # What is left at token i of token j's write. A difference of running sums would lose the small decays.
    between = jnp.exp(_exact(up_to, log_decay[..., None] * earlier))
    between *= up_to * (documents[..., None] == documents[..., None, :])
    of_state = (jnp.exp(_exact(log_decay, up_to.T)) * (documents == before))[..., None]

    # Each write corrects what the earlier ones left, which is a triangular system.
    overlaps = strength[..., None] * (keys @ keys.mT) * between * earlier
    writes = _inverse_plus_one(overlaps) @ (strength[..., None] * (values - of_state * (keys @ state)))
    outputs = of_state * (queries @ state) + (queries @ keys.mT * between) @ writes
    return state * of_state[..., -1:, :] + (keys * between[..., -1, :, None]).mT @ writes, outputs


@jax.custom_jvp
def _inverse_plus_one(lower: Square) -> Square:
    """(I + L)⁻¹ for a strictly lower L, by doubling the diagonal blocks whose inverse is known."""
    index = np.arange(lower.shape[-1])
    apart = index[:, None] ^ index
    inverse = np.eye(len(index), dtype=np.float32) - lower * (apart == 1)
    for level in range(1, len(index).bit_length() - 1):
        inverse -= _exact(_exact(inverse, lower * (apart >> level == 1)), inverse)
    return inverse


@_inverse_plus_one.defjvp
def _inverse_tangent(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    inverse = _inverse_plus_one(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
