"""Cross-entropy from hidden states, with the logits of one chunk of tokens in memory at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int

from jaxlm.kernels.pointwise import soft_cap
from jaxlm.kernels.products import full_precision, project, project_to_vocabulary, sum_over_rows

Scalar = Float[Array, ""]
Hidden = Float[Array, "batch time width"]
Head = Float[Array, "vocab width"]
Labels = Int[Array, "batch time *draws"]
"""One for each token, or several whose losses are averaged."""
PerToken = Float[Array, "batch time"]

LOGITS_AT_ONCE = 2**27
"""On each device: half a gibibyte."""


def plain_losses(cap: float | None, head: Head, hidden: Hidden, labels: Labels) -> PerToken:
    logits = soft_cap(project_to_vocabulary(hidden, head), cap)
    return jax.nn.logsumexp(logits, axis=-1) - _label_logits(logits, labels)


def chunked_losses(
    logits_at_once: int, cap: float | None, head: Head, hidden: Hidden, labels: Labels
) -> PerToken:
    score = jax.checkpoint(lambda chunk: plain_losses(cap, head, *chunk))
    return _joined(jax.lax.map(score, _chunks(logits_at_once, head, hidden, labels)), labels)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def summed_loss(
    logits_at_once: int, cap: float | None, head: Head, hidden: Hidden, labels: Labels, weights: PerToken
) -> Scalar:
    return jnp.sum(weights * chunked_losses(logits_at_once, cap, head, hidden, labels))


@functools.partial(summed_loss.defjvp, symbolic_zeros=True)
def _summed_loss_jvp(
    logits_at_once: int, cap: float | None, primals: Any, tangents: Any
) -> tuple[Scalar, Scalar]:
    """Takes each chunk's gradients while its logits are at hand, so they are neither kept nor made twice."""
    head, hidden, labels, weights = primals
    head_tangent, hidden_tangent, _, weights_tangent = tangents
    cast_head, head_is_frozen = head.astype(hidden.dtype), isinstance(head_tangent, SymbolicZero)

    def add(head_grad: Head | None, chunk: tuple[Array, ...]) -> tuple[Head | None, tuple[Array, Array]]:
        hidden, labels, weights = chunk
        # The logits go to memory in the hidden states' dtype. All that is computed from them is float32.
        logits = soft_cap(project_to_vocabulary(hidden, cast_head, hidden.dtype).astype(jnp.float32), cap)
        log_sum = jax.nn.logsumexp(logits, axis=1, keepdims=True)
        losses = log_sum[:, 0] - _label_logits(logits, labels)
        residuals = _less_labels(jnp.exp(logits - log_sum), labels)
        if cap is not None:
            residuals *= 1 - (logits / cap) ** 2
        logits_grad = (weights[:, None] * residuals).astype(hidden.dtype)
        if head_grad is not None:
            head_grad += sum_over_rows(logits_grad, hidden)
        return head_grad, (losses, project(logits_grad, cast_head))

    chunks = _chunks(logits_at_once, head, hidden, labels, weights)
    with full_precision(hidden.dtype):
        zeros = None if head_is_frozen else jnp.zeros_like(head, jnp.float32)
        head_grad, per_chunk = jax.lax.scan(add, zeros, chunks)
    losses, hidden_grad = (_joined(each, labels).astype(jnp.float32) for each in per_chunk)
    pairs = (head_grad, head_tangent), (hidden_grad, hidden_tangent), (losses, weights_tangent)
    terms = [
        jnp.sum(gradient * tangent) for gradient, tangent in pairs if not isinstance(tangent, SymbolicZero)
    ]
    return jnp.sum(weights * losses), sum(terms, jnp.zeros((), jnp.float32))


def _label_logits(logits: Float[Array, "*tokens vocab"], labels: Array) -> Float[Array, " *tokens"]:
    return jnp.take_along_axis(logits, labels.reshape(*logits.shape[:-1], -1), axis=-1).mean(axis=-1)


def _less_labels(probabilities: Float[Array, "tokens vocab"], labels: Array) -> Float[Array, "tokens vocab"]:
    if labels.ndim == 1:  # this fuses with the softmax, and a scatter does not
        return probabilities - jax.nn.one_hot(labels, probabilities.shape[1])
    return jax.vmap(lambda row, drawn: row.at[drawn].add(-1 / len(drawn)))(probabilities, labels)


def _chunks(logits_at_once: int, head: Head, *arrays: Array) -> tuple[Array, ...]:
    """[batch, time, ...] to [chunks, tokens, ...]. Cut along time, a chunk stays spread over devices."""
    batch, time = arrays[0].shape[:2]
    devices = max(1, jax.sharding.get_abstract_mesh().size)
    chunks = min(time, -(-batch * time * len(head) // (logits_at_once * devices)))

    def cut(array: Array) -> Array:
        rest = array.shape[2:]
        padded = jnp.pad(array, [(0, 0), (0, -time % chunks)] + [(0, 0)] * len(rest))
        return padded.reshape(batch, chunks, -1, *rest).swapaxes(0, 1).reshape(chunks, -1, *rest)

    return tuple(map(cut, arrays))


def _joined(chunks: Float[Array, "chunks tokens *rest"], like: Labels) -> Float[Array, "batch time *rest"]:
    (batch, time), rest = like.shape[:2], chunks.shape[2:]
    return chunks.reshape(len(chunks), batch, -1, *rest).swapaxes(0, 1).reshape(batch, -1, *rest)[:, :time]
