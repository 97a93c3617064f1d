"""Training batches as a function of (data, seed, step)."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import grain
import numpy as np
from jaxtyping import Bool, Float

from jaxlm.data.batch import Batch, bucket
from jaxlm.data.config import DataConfig
from jaxlm.data.documents import TokenizedDocuments
from jaxlm.data.layouts import STEPS_AHEAD, Stretch, gather, read_ahead
from jaxlm.data.sources import Source, lay_out
from jaxlm.errors import UserError
from jaxlm.languages import language_label
from jaxlm.storage.ranges import RangedArray

POOL_STEPS = 32
"""With length buckets, the sequences of this many steps are sorted by length together."""


@dataclass(frozen=True)
class Share:
    """What a run will draw from one source."""

    source: str
    tokens: int
    share: float
    """Its share of the tokens drawn."""
    tokens_drawn: int
    epochs: float
    dropped: int


class Mixture:
    """`mixture[step]` is that step's batch. Each source is shuffled and repeated, then all are mixed."""

    def __init__(
        self,
        split: Mapping[str, TokenizedDocuments],
        config: DataConfig,
        length: int,
        batch_size: int,
        seed: int = 0,
    ) -> None:
        self.config, self.length, self.batch_size, self.seed = config, length, batch_size, seed
        self.sources = [lay_out(name, split[name], config, length) for name in sorted(split)]
        self.row_shares = _row_shares(self.sources, config)
        drawn = np.flatnonzero(self.row_shares)
        self._rows = grain.MapDataset.mix(
            [_shuffled(self.sources[index], seed) for index in drawn], self.row_shares[drawn].tolist()
        )
        self._pool = functools.lru_cache(maxsize=2)(self._sorted_pool)
        self._is_remote = any(isinstance(each.tokens, RangedArray) for each in split.values())

    def __getitem__(self, step: int) -> Batch:
        return self.part(step, 0, 1)

    def part(self, step: int, host: int, hosts: int) -> Batch:
        """One host's contiguous share of a step's sequences. It reads no other host's tokens."""
        rows, length = self.rows(step), self.length
        if self.config.layout == "buckets":
            length = min(length, bucket(max(map(_size, rows)) - 1))
        mine = slice(host * self.batch_size // hosts, (host + 1) * self.batch_size // hosts)
        if self._is_remote:
            read_ahead(self.rows(step + STEPS_AHEAD)[mine])
        return gather(rows[mine], length, self.config.isolate)

    def rows(self, step: int) -> list[Stretch]:
        """Where each sequence of a step comes from. No token is read yet."""
        if self.config.layout == "buckets":
            return self._pool(step // POOL_STEPS)[step % POOL_STEPS]
        return [self._rows[step * self.batch_size + row] for row in range(self.batch_size)]

    def source(self, name: str) -> Source:
        return next(source for source in self.sources if source.name == name)

    def is_from(self, name: str, step: int, part: int = 0, parts: int = 1) -> Bool[np.ndarray, " batch"]:
        """Which sequences of a part of the step's batch come from this source."""
        documents = self.source(name).documents
        return np.split(np.array([each is documents for each, _ in self.rows(step)]), parts)[part]

    def _sorted_pool(self, pool: int) -> list[list[Stretch]]:
        count = POOL_STEPS * self.batch_size
        rows = sorted((self._rows[pool * count + row] for row in range(count)), key=_size)
        order = np.random.default_rng([self.seed, pool]).permutation(POOL_STEPS)
        return [rows[batch * self.batch_size : (batch + 1) * self.batch_size] for batch in order]

    def shares(self, steps: int) -> list[Share]:
        drawn = (
            steps * self.batch_size * self.row_shares * [_inputs_per_row(source) for source in self.sources]
        )
        return [
            Share(
                source.name,
                source.tokens,
                float(count / drawn.sum()),
                round(count),
                float(count / max(1, source.tokens)),
                source.dropped,
            )
            for source, count in zip(self.sources, drawn, strict=True)
        ]

    def real_token_share(self) -> float:
        """The share of a batch that is not padding. With buckets it is measured on the first pool."""
        if self.config.layout == "buckets":
            filled = [self[step].segment_ids.ravel() != 0 for step in range(POOL_STEPS)]
            return float(np.concatenate(filled).mean())
        return float(self.row_shares @ [_inputs_per_row(source) for source in self.sources] / self.length)


def _shuffled(source: Source, seed: int) -> grain.MapDataset:
    # Seeding by name keeps a source's order when others come and go.
    order = grain.MapDataset.range(len(source.layout)).shuffle(zlib.crc32(f"{seed} {source.name}".encode()))
    return order.repeat().map(lambda row: (source.documents, source.layout[row]))


def _size(row: Stretch) -> int:
    return int(np.diff(row[1]).sum())


def _inputs_per_row(source: Source) -> float:
    return source.layout.inputs / max(1, len(source.layout))


def _row_shares(sources: Sequence[Source], config: DataConfig) -> Float[np.ndarray, " sources"]:
    """How often to draw from each source, so that tokens or bytes come in the proportions asked for."""
    tokens = np.array([source.tokens for source in sources], float)
    sizes = tokens if config.weigh_by == "tokens" else np.array([source.text_bytes for source in sources])
    weights = _named_weights(config.weights, [source.name for source in sources]) if config.weights else sizes
    per_row = np.array([_inputs_per_row(source) for source in sources]) * sizes / np.maximum(tokens, 1)
    usable = (weights > 0) & (per_row > 0)
    if not usable.any():
        raise UserError(
            "There is nothing to train on. Give more text, longer sequences, or a weight above 0."
        )
    rows = np.zeros(len(sources))
    rows[usable] = (weights[usable] / weights.max()) ** (1 / config.temperature) / per_row[usable]
    return rows / rows.sum()


def _named_weights(weights: Mapping[str, float], names: Sequence[str]) -> Float[np.ndarray, " sources"]:
    try:
        found = {name if name in names else language_label(name): weight for name, weight in weights.items()}
    except UserError:
        found = {}
    if sorted(found) != sorted(names) or len(found) != len(weights):
        raise UserError(
            f"data.weights names {', '.join(weights)}, but the data holds {', '.join(names)}. "
            "Give each of those one weight; 0 leaves it out."
        )
    return np.array([found[name] for name in names], float)
