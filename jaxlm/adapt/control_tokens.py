"""First embeddings for a chat template's control tokens that the base lacks or never trained."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxlm.model import LanguageModel
from jaxlm.tokenizers import Tokenizer
from jaxlm.tokenizers.chat import terminator_ids
from jaxlm.tokenizers.chat_setup import written_by

TWIN_DISTANCE = 0.05
"""Relative to an embedding's norm. In SmolLM2-135M, unused tokens lie at 0.02 and others beyond 0.2."""


def untrained_controls(model: LanguageModel) -> tuple[int, ...]:
    """The control tokens that were never trained. Those got equal updates, and so have twin embeddings."""
    ids = np.array(sorted(model.tokenizer.control_tokens.values()), np.int32)
    ids = ids[ids < model.config.vocab_dim]
    tables = [model.params[name] for name in ("embedding", "head") if name in model.params]
    has_twin = np.any([jax.device_get(_has_twin(table, ids)) for table in tables], axis=0)
    return tuple(ids[has_twin].tolist())


@jax.jit
def _has_twin(table: Float[Array, "vocab width"], ids: Int[np.ndarray, " ids"]) -> Bool[Array, " ids"]:
    rows = jnp.pad(table[ids].astype(jnp.float32), ((0, 1), (0, 0)))
    lengths = jnp.square(rows).sum(axis=1)
    distances = lengths[:, None] + lengths - 2 * jnp.dot(rows, rows.T, precision="highest")
    typical = jnp.square(table.astype(jnp.float32)).sum(axis=1).mean()
    return (distances[:-1] < TWIN_DISTANCE**2 * typical).sum(axis=1) > 1  # each is its own twin


def controls_must_learn(base: Tokenizer, tokenizer: Tokenizer, untrained: Collection[int]) -> bool:
    """Whether the template writes a control token that the base has no use for yet."""
    written = set(_written_controls(tokenizer).values())
    known = {*_written_controls(base).values(), base.bos_id, base.eos_id}
    return bool(written - known or written.intersection(untrained))


def control_pieces(base: Tokenizer, tokenizer: Tokenizer, untrained: Collection[int]) -> dict[int, list[int]]:
    """For each such token of a borrowed template, the base's ids at whose mean it starts.

    Those of the base's own template keep their rows: a light fine-tune may have given twins their meaning.
    """
    own = _written_controls(base)
    pieces = {
        id: base.encode(spelling)
        for spelling, id in _written_controls(tokenizer).items()
        if spelling not in own and (id in untrained or id >= base.vocab_size)
    }
    if pieces and base.eos_id is not None and base.eos_id not in untrained:
        # A base ends an answer with a line break or with its document, so between them a stop is likely.
        ending = [*base.encode("\n")[-1:], base.eos_id]
        pieces |= {id: ending for id in terminator_ids(tokenizer) if id in pieces}
    return pieces


def _written_controls(tokenizer: Tokenizer) -> dict[str, int]:
    written = written_by(tokenizer) if tokenizer.chat_template else ""
    return {spelling: id for spelling, id in tokenizer.control_tokens.items() if spelling in written}
