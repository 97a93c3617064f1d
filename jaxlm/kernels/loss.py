"""Cross-entropy from hidden states, with the logits of one chunk of tokens in memory at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int

from jaxlm.kernels.memory import device_bytes
from jaxlm.kernels.pointwise import soft_cap
from jaxlm.kernels.products import full_precision, project_to_vocabulary, sum_over_rows

Scalar = Float[Array, ""]
Hidden = Float[Array, "batch time width"]
Head = Float[Array, "vocab width"]
Labels = Int[Array, "batch time *draws"]
"""One for each token, or several whose losses are averaged."""
PerToken = Float[Array, "batch time"]

LOGITS_AT_ONCE = 2**27
"""The logits in a chunk, on each device."""


def logits_that_fit() -> int:
    """The logits in a chunk here. Each chunk rewrites the head's gradient, so fewer are faster."""
    if jax.default_backend() == "cpu":
        return LOGITS_AT_ONCE
    return max(LOGITS_AT_ONCE, 1 << (device_bytes() // 96).bit_length())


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
        losses, hidden_grad, head_grad = _losses_and_gradients(cap, cast_head, head_grad, *chunk)
        return head_grad, (losses, hidden_grad)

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


def _losses_and_gradients(
    cap: float | None,
    head: Head,
    head_grad: Head | None,
    hidden: Float[Array, "tokens width"],
    labels: Int[Array, "tokens *draws"],
    weights: Float[Array, " tokens"],
) -> tuple[Float[Array, " tokens"], Float[Array, "tokens width"], Head | None]:
    """One pass exponentiates and sums the logits. The softmax is never formed: small factors are scaled.

    A token's first label is kept apart from its rivals, in float32, so that 1 − p is exact for a very sure
    token. The shift is the largest logit, which takes a read: with the label's own as the shift, a very
    wrong token would overflow.
    """
    labels, narrow, wide = labels.reshape(len(labels), -1), hidden.dtype, hidden.astype(jnp.float32)
    is_first = labels == labels[:, :1]

    # The logits go to memory in the hidden states' dtype. All that is computed from them is float32.
    stored = jax.lax.optimization_barrier(project_to_vocabulary(hidden, head, narrow))
    first = (head.at[labels[:, 0]].get(mode="fill", wrap_negative_indices=False) * wide).sum(1, keepdims=True)
    label_logits = soft_cap(jnp.where(is_first, first, jnp.take_along_axis(stored, labels, axis=1)), cap)
    logits = soft_cap(stored.astype(jnp.float32), cap)
    shift = jnp.maximum(logits.max(axis=1, keepdims=True), label_logits[:, :1])
    odds = jnp.exp(logits - shift) * (jnp.arange(len(head)) != labels[:, :1])
    label_odds = jnp.exp(label_logits - shift)
    odds, rest = jax.lax.optimization_barrier(
        ((odds * _cap_slope(logits, cap)).astype(narrow), odds.sum(axis=1, keepdims=True))
    )
    total = rest + label_odds[:, :1]
    losses = (jnp.log(total) + (shift - label_logits)).mean(axis=1)

    # With the labels' entries written in, odds ÷ total is the gradient of the logits.
    shares = (labels[:, :, None] == labels[:, None]).mean(axis=2)
    entries = jnp.where(is_first, (1 - shares) * total - rest, label_odds - shares * total)
    entries = (entries * _cap_slope(label_logits, cap)).astype(narrow)
    odds = jax.vmap(lambda row, places, values: row.at[places].set(values))(odds, labels, entries)
    scale = weights[:, None] / total
    hidden_grad = scale * jnp.matmul(odds, head, preferred_element_type=jnp.float32)
    if head_grad is not None:
        head_grad += sum_over_rows(odds, (scale * wide).astype(narrow))
    return losses, hidden_grad.astype(narrow), head_grad


def _cap_slope(capped: Array, cap: float | None) -> Array | float:
    return 1.0 if cap is None else 1 - (capped / cap) ** 2


def _label_logits(logits: Float[Array, "*tokens vocab"], labels: Array) -> Float[Array, " *tokens"]:
    return jnp.take_along_axis(logits, labels.reshape(*logits.shape[:-1], -1), axis=-1).mean(axis=-1)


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
