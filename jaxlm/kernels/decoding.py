"""The forms of decoding that suit each back end. None of them changes a token."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

State = TypeVar("State")

PROBABILITY_BITS = 30
"""A float32 from 0 to 1 leaves its two highest bits unset."""


class DecodeForms(NamedTuple):
    branches: bool
    """Whether a step may skip work. On a GPU the host would wait for the predicate."""
    lays_out_weights: bool
    """Whether the layers' kernels are copied, joined and transposed."""
    steps_at_once: int
    """Decode steps between two returns to the host."""
    prefill_chunks: tuple[int, ...]
    """Few sizes, since each is compiled once for every capacity."""
    reserved_slots: int
    """The most that a new cache sets aside for the reply. It doubles when they run out."""
    bits_at_once: int
    """Bits of top-k's and top-p's threshold that one pass over the vocabulary finds."""
    ngram_drafts: int
    shortest_match: int
    """The tokens that must repeat before n-gram drafts are worth a wider pass."""


# A CPU pays for arithmetic. An accelerator pays for reading the weights, for each launch and for the host.
CPU = DecodeForms(
    branches=True,
    lays_out_weights=False,
    steps_at_once=8,
    prefill_chunks=(16, 64, 256),
    reserved_slots=128,
    bits_at_once=1,
    ngram_drafts=7,
    shortest_match=3,
)
ACCELERATOR = DecodeForms(
    branches=False,
    lays_out_weights=True,
    steps_at_once=32,
    prefill_chunks=(64, 512, 2048),
    reserved_slots=1024,
    bits_at_once=6,
    ngram_drafts=7,
    shortest_match=1,
)


def decode_forms() -> DecodeForms:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def only_if(needed: Bool[Array, ""], update: Callable[[State], State], state: State) -> State:
    """A conditional update, as a loop of one turn or none. For a `lax.cond`, XLA would copy the cache."""
    turn = jax.lax.while_loop(lambda each: each[0], lambda each: (~each[0], update(each[1])), (needed, state))
    return turn[1]


def cut_off(
    probabilities: Float[Array, "batch vocab"], mass: Float[ArrayLike, "..."], target: Float[ArrayLike, ""]
) -> Float[Array, "batch 1"]:
    """The highest probability such that the tokens at or above it hold `target` of `mass`.

    Positive floats are ordered as their bits are, so a radix search finds it exactly, with no sort.
    """
    width = decode_forms().bits_at_once
    digits = jnp.arange(1, 2**width)
    mass = jnp.broadcast_to(mass, probabilities.shape)

    def next_digit(index: Int[Array, ""], bits: Int[Array, "batch 1"]) -> Int[Array, "batch 1"]:
        candidates = bits | (digits << (PROBABILITY_BITS - width * (index + 1)))
        above = probabilities[:, None] >= candidates.view(jnp.float32)[:, :, None]
        enough = jnp.where(above, mass[:, None], 0).sum(axis=-1) >= target
        return jnp.where(enough, candidates, bits).max(axis=1, keepdims=True)

    zeros = jnp.zeros((len(probabilities), 1), jnp.int32)
    bits = jax.lax.fori_loop(0, PROBABILITY_BITS // width, next_digit, zeros, unroll=width > 1)
    return bits.view(jnp.float32)
