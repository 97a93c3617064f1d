"""Load a tiktoken encoding by name, or from a rank file, which lacks the pattern and control tokens."""

import base64
import hashlib
import os
import tempfile
from pathlib import Path

from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS

from jaxlm.errors import UserError
from jaxlm.storage import as_damage, atomic, read_record
from jaxlm.tokenizers.byte_level import EOS
from jaxlm.tokenizers.patterns import PATTERNS
from jaxlm.tokenizers.ranks import RankTokenizer, rank_digest
from jaxlm.tokenizers.record import FORMAT_VERSION

ENCODING_NAMES = tuple(ENCODING_CONSTRUCTORS)
SECONDS_OF_SILENCE = 5

_HOST = "https://openaipublic.blob.core.windows.net"
_URLS = {
    "gpt2": [f"{_HOST}/gpt-2/encodings/main/{file}" for file in ("vocab.bpe", "encoder.json")],
    **{
        name: [f"{_HOST}/encodings/{name.partition('_')[0]}_base.tiktoken"]
        for name in ENCODING_NAMES
        if name != "gpt2"
    },
}
_FILL_IN = {"<|fim_prefix|>": 100258, "<|fim_middle|>": 100259, "<|fim_suffix|>": 100260}

# OpenAI's r50k, p50k, cl100k and o200k files by digest. tiktoken tells these facts only after a download.
_PUBLISHED = {
    "306cd27f03c1a714": ("gpt2", {EOS: 50256}),
    "94b5ca7dff4d0076": ("gpt2", {EOS: 50256}),
    "223921b76ee99bde": ("cl100k_base", {EOS: 100257, **_FILL_IN, "<|endofprompt|>": 100276}),
    "446a9538cb6c348e": ("o200k_base", {EOS: 199999, "<|endofprompt|>": 200018}),
}


def named_encoding(name: str) -> RankTokenizer:
    try:
        for url in _URLS[name]:
            _fill_cache(url)
        parts = ENCODING_CONSTRUCTORS[name]()
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot download the ranks of {name} ({type(error).__name__}). Give its .tiktoken file "
            "in place of the name, or set TIKTOKEN_CACHE_DIR to a copy of tiktoken's cache."
        ) from error
    return RankTokenizer(parts["pat_str"], parts["mergeable_ranks"], parts["special_tokens"])


def _fill_cache(url: str) -> None:
    """tiktoken's own download has no timeout, and so hangs behind a silent firewall."""
    default = os.environ.get("DATA_GYM_CACHE_DIR", Path(tempfile.gettempdir(), "data-gym-cache"))
    cache = os.environ.get("TIKTOKEN_CACHE_DIR", default)
    path = Path(cache, hashlib.sha1(url.encode()).hexdigest())
    if cache and not path.exists():
        import pooch  # slow to import, and seldom needed

        with atomic(path) as scratch:
            pooch.HTTPDownloader(timeout=SECONDS_OF_SILENCE)(url, scratch, None)


def read_rank_file(path: Path, pattern: str | None = None) -> RankTokenizer:
    """`pattern` names one of `PATTERNS`. It is never guessed, since every count depends on it."""
    ranks = _read_ranks(path)
    published, controls = _PUBLISHED.get(rank_digest(ranks)[:16], (None, {EOS: max(ranks.values()) + 1}))
    if pattern is None and path.with_suffix(".json").exists() and path.suffix == ".tiktoken":
        record = read_record(path.with_suffix(".json"), "encoding", FORMAT_VERSION)
        with as_damage(path.with_suffix(".json")):
            return RankTokenizer(record["pat_str"], ranks, record["special_tokens"])
    name = pattern or published
    if name not in PATTERNS:
        problem = f"There is no pattern {pattern}" if pattern else f"{path} does not say how it cuts text"
        raise UserError(
            f"{problem}, and every count depends on that. Give its tokenizer.json, or name its pattern as in "
            f"{path}:cl100k_base. The patterns are {', '.join(PATTERNS)}."
        )
    return RankTokenizer(PATTERNS[name], ranks, controls)


def _read_ranks(path: Path) -> dict[bytes, int]:
    # Not tiktoken's reader: that caches by path, and would miss a file that has changed.
    try:
        lines = filter(None, map(str.split, path.read_text(encoding="utf-8-sig").splitlines()))
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError as error:
        raise UserError(
            f"{path} is not a tokenizer. Give a tokenizer.json, a SentencePiece .model, "
            "or a tiktoken rank file (UTF-8 lines of a base64 token and its rank)."
        ) from error
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise UserError(f"{path} does not rank all 256 bytes, so it is empty or cut short. Fetch it again.")
    if len(set(ranks.values())) < len(ranks) or not all(0 <= rank < 2**24 for rank in ranks.values()):
        raise UserError(f"{path} holds a rank that is repeated or out of range. Fetch it again.")
    return ranks
