"""Counting a corpus in batches: in this process, or on several cores if it is large."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxlm.errors import UserError
from jaxlm.fertility.counting import Counts, Tally, Text
from jaxlm.progress import track
from jaxlm.tokenizers import Tokenizer
from jaxlm.workers import parallel_map

BATCH_CHARACTERS = 500_000
MAX_LINE_CHARACTERS = 20_000_000
WORTH_SHARING = 10_000_000
"""With fewer characters to encode than this, the work is over before a new process is ready."""


def count_languages(
    lines: Mapping[str, Sequence[str]], tokenizers: Sequence[Tokenizer], workers: int | None = None
) -> Iterator[tuple[str, list[Counts]]]:
    """Each language in turn, with its counts under each tokenizer."""
    batches = [(language, batch) for language in lines for batch in _batches(lines[language], language)]
    work = len(tokenizers) * sum(sum(map(len, batch)) for _, batch in batches)
    counted = parallel_map(_Counter(tokenizers), batches, workers if work > WORTH_SHARING else 1)
    parts = []
    for index, counts in enumerate(track(counted, "Counting", len(batches))):
        parts.append(counts)
        if index + 1 == len(batches) or batches[index + 1][0] != batches[index][0]:
            yield batches[index][0], [Counts.total(each) for each in zip(*parts, strict=True)]
            parts = []


def _batches(lines: Sequence[str], language: str) -> Iterator[Sequence[str]]:
    start = size = 0
    for end, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise UserError(f"Line {end} of {language} is over {MAX_LINE_CHARACTERS:,} characters. Split it.")
        size += len(line)
        if size >= BATCH_CHARACTERS or end == len(lines):
            yield lines[start:end]
            start, size = end, 0


@dataclass
class _Counter:
    tokenizers: Sequence[Tokenizer]

    @cached_property
    def tallies(self) -> list[Tally]:
        """A counter for each tokenizer, made in each worker and kept from batch to batch."""
        return list(map(Tally, self.tokenizers))

    def __call__(self, batch: tuple[str, Sequence[str]]) -> list[Counts]:
        text = Text(batch[1], batch[0])
        return [tally.count(text) for tally in self.tallies]
