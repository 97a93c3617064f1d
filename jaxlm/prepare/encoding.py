"""Tokenizing the cleaned parts, each into a file. Those that exist already are reused."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int

from jaxlm.corpus.documents import MalformedRecord
from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.framing import boundaries, encode_dialogue, require_unframed
from jaxlm.prepare.parts import Contents, Indices, Kind, batches, load_rows
from jaxlm.prepare.sections import read_sections, write_sections
from jaxlm.prepare.store import VERSION, token_dtype, tokenizer_identity
from jaxlm.progress import track
from jaxlm.storage import fingerprint
from jaxlm.tokenizers import Tokenizer
from jaxlm.workers import Workers, parallel_map

PARTS_WORTH_PROCESSES = 300
MOST_DOCUMENTS_FOR_THREADS = 2500
CHARACTERS_AT_ONCE = 100_000  # a tokenizer takes some 200 bytes of memory for each


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    config: PrepareConfig
    has_chats: bool

    def __call__(self, task: tuple[Contents, list[int]]) -> list[bytes]:
        """The sections for `load_lengths` and `load_tokens`. A dialogue may give several sequences."""
        contents, numbers = task
        start, end = boundaries(self.tokenizer)
        dialogues = {number: contents.dialogue(number) for number in numbers}
        texts = (contents.text(number) for number in numbers if not dialogues[number])
        small_batches = batches(((text, len(text)) for text in texts), CHARACTERS_AT_ONCE)
        prose = chain.from_iterable(map(self.tokenizer.encode_batch, small_batches))
        ids, scored, owners, ends, refusals = array("I"), {}, [], [0], {}
        for number in numbers:
            dialogue = dialogues[number]
            try:
                if dialogue is None:
                    text_ids = next(prose)
                    require_unframed(contents.text(number), self.tokenizer)
                    for piece in (start, text_ids, end):
                        ids.fromlist(piece)
                    owners.append(number)
                    ends.append(len(ids))
                    continue
                sequences = encode_dialogue(dialogue, self.tokenizer, self.config, self.has_chats)
            except MalformedRecord as error:
                if not self.config.skip_malformed:
                    raise
                sequences, refusals[number] = [], str(error)
            for sequence in sequences:
                scored[len(ids)] = sequence.scored
                ids.fromlist(list(sequence.ids))
                owners.append(number)
                ends.append(len(ids))
        flags = np.ones(len(ids) if scored else 0, bool)
        for first, own in scored.items():
            flags[first : first + len(own)] = own
        return [
            np.array([owners, np.diff(ends)], "<i8").tobytes(),
            json.dumps(refusals).encode(),
            np.asarray(ids).astype(token_dtype(self.tokenizer.vocab_size)).tobytes(),
            np.packbits(flags).tobytes(),
        ]


def has_chats(parts: Sequence[tuple[Path, Indices]]) -> bool:
    """Whether any of these documents is given as turns. Then all dialogues are laid out with roles."""
    for path, numbers in parts:
        candidates = numbers[load_rows(path)["kind"][numbers] >= Kind.CHAT].tolist()
        dialogues = map(Contents.load(path).dialogue, candidates) if candidates else ()
        if any(each and each.prompt is None for each in dialogues):
            return True
    return False


def encode_parts(
    parts: Sequence[tuple[Path, Indices]], encoder: Encoder, folder: Path, workers: Workers
) -> list[Path]:
    """For each part, a file with the tokens of at least these of its documents."""
    settings = [VERSION, tokenizer_identity(encoder.tokenizer), encoder.config.model_dump(mode="json")]
    settings.append(encoder.has_chats)
    paths = [folder / f"{fingerprint([part.parts[-2:], settings])}.tokens" for part, _ in parts]
    missing = [
        number for number, path in enumerate(paths) if not path.exists() or _lacks(path, parts[number][1])
    ]
    tasks = ((Contents.load(parts[number][0]), parts[number][1].tolist()) for number in missing)
    threads = len(missing) < PARTS_WORTH_PROCESSES and all(_suits_threads(part) for part, _ in parts)
    encoded = track(parallel_map(encoder, tasks, workers, threads), "Tokenizing", len(missing))
    for sections, number in zip(encoded, missing, strict=True):
        write_sections(paths[number], sections)
    return paths


def _suits_threads(part: Path) -> bool:
    """A tokenizer releases the GIL. Templates, and the work between short texts, do not."""
    rows = load_rows(part)
    return len(rows) <= MOST_DOCUMENTS_FOR_THREADS and not rows["kind"].any()


def _lacks(path: Path, documents: Indices) -> bool:
    owners, _, refusals = load_lengths(path)
    return not np.isin(documents, [*owners, *refusals]).all()


def load_lengths(path: Path) -> tuple[Indices, Indices, dict[int, str]]:
    """Each sequence's document and length, and why the chat template refused any documents."""
    table, refusals = read_sections(path, 0, 2)
    owners, lengths = np.frombuffer(table, "<i8").reshape(2, -1)
    return owners, lengths, {int(number): why for number, why in json.loads(refusals).items()}


def load_tokens(
    path: Path, dtype: np.dtype
) -> tuple[Int[np.ndarray, "tokens"], Bool[np.ndarray, "tokens"] | None]:
    ids, flags = read_sections(path, 2, 4)
    tokens = np.frombuffer(ids, dtype)
    if not flags:
        return tokens, None
    return tokens, np.unpackbits(np.frombuffer(flags, np.uint8), count=len(tokens)).view(bool)
