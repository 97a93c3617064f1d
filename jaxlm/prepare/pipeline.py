"""The entry points of preparation: cleaned text as a file, a token store, or a tokenizer."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from jaxlm.corpus import CorpusConfig
from jaxlm.errors import UserError
from jaxlm.prepare.assembly import assemble
from jaxlm.prepare.cleaned import CleanedCorpus, Recipe, clean
from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.encoding import Encoder, encode_parts, has_chats
from jaxlm.prepare.output import require_known_ending, write_documents
from jaxlm.prepare.overlap import holds_test_text
from jaxlm.prepare.parts import Indices, Outcome, Rows, load_rows
from jaxlm.prepare.report import describe_contents
from jaxlm.prepare.shards import find_shards
from jaxlm.prepare.store import (
    MANIFEST,
    TokenStore,
    matching_starts,
    open_store,
    read_manifest,
    token_dtype,
    tokenizer_identity,
)
from jaxlm.prepare.writing import UNFINISHED, make_once, require_room
from jaxlm.progress import console
from jaxlm.storage import as_damage
from jaxlm.tokenizers import Tokenizer, TokenizerConfig, from_files
from jaxlm.workers import Workers

CLEANED = ".cleaned"
# Smaller files are cleaned again in less time than a command takes to start.
WORTH_KEEPING_BYTES = 1_000_000


def prepare(
    corpus: CorpusConfig,
    config: PrepareConfig,
    tokenizer: Tokenizer,
    folder: Path | str,
    workers: Workers = None,
    *,
    test_texts: Sequence[str] = (),
    cleaned: Path | str | None = None,
) -> TokenStore:
    """Make the store in `folder`, or finish it, or open it if it is already made.

    `test_texts` are kept out of it. The cleaned text is kept in `cleaned`, or else beside the store.
    The result does not depend on `workers`, which is every core unless given.
    """
    recipe, folder = Recipe(corpus, config, test_texts), _absolute(folder)

    def cleaned_corpus(work: Path) -> CleanedCorpus:
        return clean(recipe, _cache_folder(recipe, folder, cleaned) or work, workers)

    return _store(recipe, cleaned_corpus, tokenizer, folder, workers)


def make_store(
    cleaned: CleanedCorpus, tokenizer: Tokenizer, folder: Path | str, workers: Workers = None
) -> TokenStore:
    """`prepare`, for text that is already cleaned."""
    return _store(cleaned.recipe, lambda work: cleaned, tokenizer, _absolute(folder), workers)


def prepare_share(
    corpus: CorpusConfig,
    config: PrepareConfig,
    tokenizer: Tokenizer,
    folder: Path | str,
    job: int,
    jobs: int,
    workers: Workers = None,
    *,
    test_texts: Sequence[str] = (),
    cleaned: Path | str | None = None,
) -> list[str]:
    """Clean and tokenize the files that fall to job `job` of `jobs`, and name them. `prepare` joins them."""
    if not 0 <= job < jobs:
        raise UserError(f"There is no job {job} among {jobs}. Jobs count from 0.")
    recipe, folder = Recipe(corpus, config, test_texts), _absolute(folder)
    if (folder / MANIFEST).exists():
        prepare(corpus, config, tokenizer, folder, test_texts=test_texts)
        return []
    require_room(folder)
    shards, work = find_shards(recipe.listing.files, corpus, job, jobs), folder / UNFINISHED
    paths, _ = recipe.scan(shards, _cache_folder(recipe, folder, cleaned) or work, workers)
    parts = [(path, _stored(load_rows(path))) for path in paths]
    encode_parts(parts, Encoder(tokenizer, config, has_chats(parts)), work, workers)
    return [file.name for shard in shards for file in shard.files]


def write_cleaned(
    corpus: CorpusConfig,
    config: PrepareConfig,
    path: Path | str,
    workers: Workers = None,
    *,
    test_texts: Sequence[str] = (),
    cleaned: Path | str | None = None,
) -> dict[str, Any]:
    """Write the cleaned documents as JSON Lines or Parquet, and give the report. Nothing is held out."""
    recipe = Recipe(corpus, config.model_copy(update={"validation_fraction": 0}), test_texts)
    path = _absolute(path)
    require_known_ending(path)
    if any(Path(file.path).resolve() == path.resolve() for file in recipe.listing.files):
        raise UserError(f"{path} is one of the files to clean. Write to a place outside them.")
    with TemporaryDirectory(prefix="jaxlm-") as scratch:
        text = clean(recipe, _cache_folder(recipe, path, cleaned) or Path(scratch), workers)
        write_documents(text.index, path)
        return text.report | describe_contents(text.index)


def training_texts(
    corpus: CorpusConfig, config: PrepareConfig, test_texts: Sequence[str] = ()
) -> dict[str, Callable[[], Iterable[str]]]:
    """By language, the text that `prepare` puts in the training split. It lasts as long as the result."""
    scratch = TemporaryDirectory(prefix="jaxlm-")
    streams = clean(Recipe(corpus, config, test_texts), Path(scratch.name), None).training_texts()

    def texts(name: str, keep_alive: object = scratch) -> Iterable[str]:
        yield from streams[name]()

    return {name: partial(texts, name) for name in streams}


def train_tokenizer(
    corpus: CorpusConfig,
    config: PrepareConfig,
    training: TokenizerConfig,
    folder: Path | str,
    workers: Workers = None,
    *,
    test_texts: Sequence[str] = (),
    cleaned: Path | str | None = None,
) -> tuple[Tokenizer, dict[str, Any]]:
    """Train on the text that `prepare` would put in the training split. Also gives the cleaning's report."""
    recipe, folder = Recipe(corpus, config, test_texts), _absolute(folder)
    from_files.require_room(folder)
    made_from = {
        "corpus": corpus.model_dump(mode="json", exclude_defaults=True),
        "corpus_fingerprint": recipe.corpus_fingerprint,
        "prepare": config.cleaning_settings(),
        "test_texts": recipe.tests_fingerprint if test_texts else None,
    }
    with TemporaryDirectory(prefix="jaxlm-") as scratch:
        text = clean(recipe, _cache_folder(recipe, folder, cleaned) or Path(scratch), workers)
        is_test_text = holds_test_text(test_texts if training.is_parity_aware else ())
        tokenizer = from_files.train_into(
            folder, training, text.training_texts(), made_from, unseen=lambda line: not is_test_text(line)
        )
        return tokenizer, text.report


def _store(
    recipe: Recipe,
    cleaned_corpus: Callable[[Path], CleanedCorpus],
    tokenizer: Tokenizer,
    folder: Path,
    workers: Workers,
) -> TokenStore:
    made_from = {
        "corpus": recipe.corpus_fingerprint,
        "tokenizer": tokenizer_identity(tokenizer),
        "test text": recipe.tests_fingerprint if recipe.test_texts else None,
        **recipe.config.model_dump(mode="json"),
        **recipe.config.rules(),
    }

    def make(work: Path) -> None:
        cleaned = cleaned_corpus(work)
        parts = [(path, _stored(cleaned.index.part_rows(n))) for n, path in enumerate(cleaned.index.paths)]
        encoder = Encoder(tokenizer, recipe.config, has_chats(parts))
        encoded = encode_parts(parts, encoder, work, workers)
        assemble(cleaned, encoded, folder, token_dtype(tokenizer.vocab_size), made_from, encoder.has_chats)

    make_once(folder, make)
    _require_same(folder, made_from, tokenizer)
    return open_store(folder, tokenizer)


def _stored(rows: Rows) -> Indices:
    return np.flatnonzero(rows["outcome"] <= Outcome.VALIDATION)


def _absolute(folder: Path | str) -> Path:
    return Path(os.path.abspath(Path(folder).expanduser()))


def _cache_folder(recipe: Recipe, out: Path, cleaned: Path | str | None) -> Path | None:
    """Where cleaned text is cached: beside the result, and so on a disk with room. None for no cache."""
    if cleaned is not None:
        return _absolute(cleaned)
    folder = out.parent / CLEANED
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    is_small = sum(file.size for file in recipe.listing.files) < WORTH_KEEPING_BYTES
    if is_small or not os.access(nearest, os.W_OK):
        return None
    console.print(f"Cleaned text is kept in {folder}, for later commands. It can be deleted afterwards.")
    return folder


def _require_same(folder: Path, wanted: dict[str, Any], tokenizer: Tokenizer) -> None:
    with as_damage(folder / MANIFEST):
        found = PrepareConfig().model_dump(mode="json") | read_manifest(folder)["made_from"]
        if matching_starts(found["tokenizer"], tokenizer):
            found["tokenizer"] = wanted["tokenizer"]
    differences = [name for name in wanted | found if found.get(name) != wanted.get(name)]
    if differences == ["rules"]:  # runs may depend on it, so it stays as it is
        console.print(f"{folder} was prepared by another release's rules. For today's, give a new folder.")
    elif differences:
        named = ", ".join(name for name in differences if name != "rules")
        raise UserError(
            f"{folder} holds another preparation, which differs in: {named}. "
            "Choose another folder, or delete that one."
        )
