"""Training a tokenizer and saving it in a folder."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxlm.errors import UserError
from jaxlm.storage import write_record
from jaxlm.tokenizers.build import build_tokenizer
from jaxlm.tokenizers.config import TokenizerConfig
from jaxlm.tokenizers.load import save_for_transformers
from jaxlm.tokenizers.patterns import PATTERNS
from jaxlm.tokenizers.protocol import Tokenizer
from jaxlm.tokenizers.ranks import to_tiktoken
from jaxlm.tokenizers.record import FORMAT_VERSION
from jaxlm.tokenizers.text import Stream


def train_into(
    out: Path,
    config: TokenizerConfig,
    texts: Mapping[str, Stream],
    made_from: Mapping[str, Any],
    unseen: Callable[[str], bool] = lambda line: True,
) -> Tokenizer:
    """Train a tokenizer and save it in `out`, which must be new or empty. `made_from` describes the texts."""
    require_room(out)
    tokenizer = build_tokenizer(config, texts, unseen=unseen)
    record = {
        "tokenizer": config.model_dump(mode="json", exclude_defaults=True),
        **made_from,
        "languages": list(texts),
        "tokenizers_version": tokenizers.__version__,
    }
    save_for_transformers(tokenizer, out)
    write_record(out / "training.json", "tokenizer_training", FORMAT_VERSION, record)
    if config.kind in ("bpe", "parity-bpe") and config.pattern in PATTERNS:
        to_tiktoken(tokenizer.to_hugging_face()).write_files(out)
    return tokenizer


def require_room(out: Path) -> None:
    """Check the folder before training, which may take hours."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Choose another, or delete it.")
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"Cannot write inside {nearest}. Choose another folder.")
