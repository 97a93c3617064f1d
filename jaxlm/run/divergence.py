"""A divergence from the base on its own samples: each token is trained on many labels, which the base draws.

With one label a token, replay adds noise even where the model equals its base, and so cannot weigh much.
The mean loss over many is the KL divergence from the base, up to a constant.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from safetensors.numpy import load_file, save_file

from jaxlm.data import Batch
from jaxlm.data.documents import TokenizedDocuments
from jaxlm.data.layouts import gather, places_of
from jaxlm.data.mixture import Mixture
from jaxlm.data.sources import Source
from jaxlm.errors import UserError
from jaxlm.model import LanguageModel, ModelConfig, Params, hidden_states, logits
from jaxlm.progress import console, track
from jaxlm.run.folder import RunFolder
from jaxlm.run.plan import Plan
from jaxlm.run.replay import REPLAY
from jaxlm.storage import atomic, fingerprint, fingerprint_file
from jaxlm.train.hosts import from_first_host

LABELS = "replay_labels"
LABELS_PER_TOKEN, TOKENS_AT_ONCE, LOGIT_ROWS_AT_ONCE = 64, 1024, 64

Labels = Int[np.ndarray, "stream labels"]
"""For each token of the samples, draws of the next one."""


def batches_with_divergence(
    plan: Plan,
    folder: RunFolder,
    base: Callable[[], LanguageModel | None],
    find_trunk: Callable[[], RunFolder | None],
) -> Callable[[int, int, int], Batch]:
    """As `Mixture.part`. The labels stay in the run, which then resumes without its base.

    A branch takes those of its trunk, whose base is the one to stay close to.
    """
    config, mixture = plan.config, plan.mixture
    if not (config.replay.share and config.replay.divergence):
        return mixture.part
    (source,) = (each for each in mixture.sources if each.name == REPLAY)
    if (labels := read_labels(folder, source.documents)) is None:
        if (trunk := find_trunk()) and (labels := read_labels(trunk, source.documents)) is None:
            console.print(f"Warning: {trunk} has no labels for this replay, so the branch's base draws them.")
        if labels is None:
            if (teacher := base()) is None:
                raise UserError(f"{folder}/{LABELS}.safetensors is gone or damaged. Restore it, or the base.")
            labels = draw_labels(teacher, source, mixture)
        from_first_host(functools.partial(write_labels, folder, source.documents, labels))
    return functools.partial(_part, mixture, source, labels, config.replay.divergence)


def draw_labels(base: LanguageModel, source: Source, mixture: Mixture) -> Labels:
    """The base reads each row as training will. A row with a new token keeps its own labels."""
    tokens, random = source.documents.tokens, np.random.default_rng(mixture.seed)
    labels = np.repeat(np.roll(tokens, -1)[:, None], LABELS_PER_TOKEN, axis=1)
    # Backwards, so that where windows overlap, the labels that stay come from the most context.
    rows = [source.layout[row] for row in reversed(range(len(source.layout)))]
    rows = [spans for spans in rows if tokens[places_of(spans)].max() < base.tokenizer.vocab_size]
    size = max(1, TOKENS_AT_ONCE // mixture.length)
    starts = range(0, len(rows), size)
    for start in track(starts, "Labelling the replay with the base", len(starts)):
        group = rows[start : start + size]
        padded = group + [np.empty((0, 2), int)] * (size - len(group))
        batch = gather(
            [(source.documents, spans) for spans in padded], mixture.length, mixture.config.isolate
        )
        offsets = random.random(batch.inputs.shape, np.float32)
        drawn = np.asarray(_draw(base.config, base.params, base.tokenizer.vocab_size, batch, offsets))
        for spans, row, weights in zip(group, drawn, batch.weights, strict=False):
            scored = np.flatnonzero(weights)
            labels[places_of(spans)[scored]] = row[scored]
    return labels


@functools.partial(jax.jit, static_argnums=(0, 2))
def _draw(
    config: ModelConfig, params: Params, vocab_size: int, batch: Batch, offsets: Float[Array, "batch time"]
) -> Int[Array, "batch time labels"]:
    """At evenly spaced quantiles, so that a likely token's count is within one of its share."""
    inputs, positions, segment_ids = map(jnp.asarray, (batch.inputs, batch.positions, batch.segment_ids))
    hidden, _ = hidden_states(config, params, inputs, positions, segment_ids)

    def of_token(token: tuple[Array, Array]) -> Array:
        state, offset = token
        below = jnp.cumsum(jax.nn.softmax(logits(config, params, state)[:vocab_size]))
        return jnp.searchsorted(below, below[-1] * (offset + jnp.arange(LABELS_PER_TOKEN)) / LABELS_PER_TOKEN)

    tokens = hidden.reshape(-1, config.width), offsets.ravel()
    drawn = jax.lax.map(of_token, tokens, batch_size=LOGIT_ROWS_AT_ONCE)
    return drawn.clip(max=vocab_size - 1).reshape(*offsets.shape, -1)


def _part(
    mixture: Mixture, source: Source, drawn: Labels, weight: float, step: int, host: int, hosts: int
) -> Batch:
    batch = mixture.part(step, host, hosts)
    labels, weights = np.repeat(batch.labels[..., None], drawn.shape[1], axis=-1), np.array(batch.weights)
    mine = mixture.rows(step)[host * len(labels) :][: len(labels)]
    for row, (documents, spans) in enumerate(mine):
        if documents is source.documents:
            scored = np.flatnonzero(weights[row])
            labels[row, scored] = draws = drawn[places_of(spans)[scored]]
            has_own_labels = (draws == batch.labels[row, scored, None]).all()  # too noisy to weigh more
            weights[row] *= 1 if has_own_labels else weight
    return batch._replace(labels=labels, weights=weights)


def write_labels(folder: RunFolder, samples: TokenizedDocuments, labels: Labels) -> None:
    with atomic(folder.path / f"{LABELS}.safetensors") as scratch:
        save_file({"labels": labels}, scratch)
    folder.place.publish(f"{LABELS}.safetensors")
    file = fingerprint_file(folder.path / f"{LABELS}.safetensors")
    folder.write_result({"tokens": _fingerprint(samples), "file": file}, LABELS)


def read_labels(folder: RunFolder, samples: TokenizedDocuments) -> Labels | None:
    """None unless they are whole, and of these very tokens."""
    if not (record := from_first_host(lambda: folder.read_measurement(LABELS))):
        return None
    path = folder.place.fetch(f"{LABELS}.safetensors")
    is_whole = path.exists() and fingerprint_file(path) == record["file"]
    return load_file(path)["labels"] if is_whole and record["tokens"] == _fingerprint(samples) else None


def _fingerprint(samples: TokenizedDocuments) -> str:
    return fingerprint(samples.tokens.astype("<i4").tobytes())
