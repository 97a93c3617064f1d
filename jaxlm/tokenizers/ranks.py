"""tiktoken's encodings: a pre-tokenization pattern, and byte strings ranked in the order they merge."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import regex
import tiktoken
from tokenizers import models

from jaxlm.errors import UserError
from jaxlm.storage import fingerprint, write_record, write_text
from jaxlm.tokenizers.byte_level import BOS, EOS, byte_level, spell, start_each_text, unspell
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.patterns import for_oniguruma
from jaxlm.tokenizers.protocol import after_start
from jaxlm.tokenizers.record import FORMAT_VERSION, record_back_end
from jaxlm.unicode import well_formed

RANK_FILE = "encoding.tiktoken"
LONG_RUN = 100_000
_LONG_BLANK = regex.compile(rf"(?<!\s)\s{{{LONG_RUN}}}")


@dataclass(eq=False, repr=False)
class RankTokenizer:
    """The fields are the arguments of `tiktoken.Encoding`."""

    pat_str: str
    mergeable_ranks: dict[bytes, int]
    special_tokens: dict[str, int]

    unk_id = pad_id = chat_template = None

    def __post_init__(self) -> None:
        self.encoding = self._encoding(self.pat_str)
        self.vocab_size = self.encoding.n_vocab
        self.control_tokens = self.special_tokens
        self.bos_id = self.special_tokens.get(BOS)
        self.eos_id = self.special_tokens.get(EOS)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.pat_str, self.mergeable_ranks, self.special_tokens)

    def _encoding(self, pattern: str) -> tiktoken.Encoding:
        return tiktoken.Encoding(
            "jaxlm", pat_str=pattern, mergeable_ranks=self.mergeable_ranks, special_tokens=self.special_tokens
        )

    @cached_property
    def unassigned_ids(self) -> Sequence[int]:
        assigned = {*self.mergeable_ranks.values(), *self.special_tokens.values()}
        return [id for id in range(self.vocab_size) if id not in assigned]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([self.pat_str, rank_digest(self.mergeable_ranks), self.special_tokens])

    def encode(self, text: str) -> list[int]:
        if len(text) < LONG_RUN or not _LONG_BLANK.search(text):
            return self.encoding.encode_ordinary(text)  # mends lone surrogates as `well_formed` does
        # tiktoken's pattern matcher panics on very long blanks, so here it only merges.
        pieces = regex.findall(self.pat_str, well_formed(text))
        return [id for piece in pieces for id in self._unsplit.encode_ordinary(piece)]

    @cached_property
    def _unsplit(self) -> tiktoken.Encoding:
        return self._encoding(r"[\s\S]+")

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def frame(self, ids: Sequence[int], pair: Sequence[int] | None = None) -> list[int]:
        return after_start(self.bos_id, ids, pair)

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        try:
            return self.encoding.decode_single_token_bytes(id)
        except KeyError:
            return b""

    def write_files(self, folder: Path) -> None:
        path = folder / RANK_FILE
        write_text(path, _rank_lines(self.mergeable_ranks))
        record = {"pat_str": self.pat_str, "special_tokens": self.special_tokens}
        write_record(path.with_suffix(".json"), "encoding", FORMAT_VERSION, record)

    def save(self, folder: Path) -> None:
        self.write_files(folder)
        record_back_end(folder, "tiktoken")

    def to_hugging_face(self) -> HuggingFaceTokenizer:
        return self._converted

    @cached_property
    def _converted(self) -> HuggingFaceTokenizer:
        ranks = self.mergeable_ranks
        splits = (_last_merge(token, ranks) for token in sorted(ranks, key=ranks.__getitem__))
        merges = [(spell(parts[0]), spell(parts[1])) for parts in splits if len(parts) == 2]
        names = {id: name for name, id in reversed(self.special_tokens.items())}  # an id's first name
        vocabulary = {spell(token): id for token, id in ranks.items()} | {
            name: id for id, name in names.items()
        }
        pipeline = byte_level(models.BPE(vocabulary, merges, ignore_merges=True), for_oniguruma(self.pat_str))
        pipeline.add_special_tokens([names[id] for id in sorted(names)])
        if self.bos_id is not None:
            pipeline.post_processor = start_each_text(BOS, self.bos_id)
        roles = {"bos_token": BOS, "eos_token": EOS}
        return HuggingFaceTokenizer(
            pipeline, {role: name for role, name in roles.items() if name in vocabulary}
        )


def to_tiktoken(tokenizer: HuggingFaceTokenizer) -> RankTokenizer:
    """A byte-level BPE trained here, as an encoding with the same ids.

    tiktoken joins any neighbours that spell a token, lowest id first. That equals following the list of
    merges as long as each merge made the next id, and every token's own bytes merge back into it.
    """
    description, model = tokenizer.description(), tokenizer.pipeline.model
    vocabulary = description["model"]["vocab"]
    pieces = {piece: id for piece, id in vocabulary.items() if piece not in tokenizer.control_tokens}
    made = [vocabulary[left + right] for left, right in description["model"]["merges"]]
    if made != sorted(set(made)) or any(len(model.tokenize(piece)) != 1 for piece in pieces):
        raise UserError("tiktoken would give this tokenizer's text other ids. Use its tokenizer.json.")
    pattern = description["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
    return RankTokenizer(
        pattern, {unspell(piece): id for piece, id in pieces.items()}, tokenizer.control_tokens
    )


def _last_merge(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    """The two parts that merge into `token`; more if merging never reaches it, and one for a single byte."""
    parts = [token[index : index + 1] for index in range(len(token))]
    while len(parts) > 2:
        candidates = [(ranks[a + b], index) for index, (a, b) in enumerate(pairwise(parts)) if a + b in ranks]
        if not candidates:
            break
        _, index = min(candidates)
        parts[index : index + 2] = [parts[index] + parts[index + 1]]
    return parts


def _rank_lines(ranks: dict[bytes, int]) -> str:
    ordered = sorted(ranks, key=ranks.__getitem__)
    return "".join(f"{base64.b64encode(token).decode()} {ranks[token]}\n" for token in ordered)


def rank_digest(ranks: dict[bytes, int]) -> str:
    """The SHA-256 of the rank file as tiktoken writes it."""
    return hashlib.sha256(_rank_lines(ranks).encode()).hexdigest()
