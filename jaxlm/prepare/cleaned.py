"""The cleaned corpus: filtered, deduplicated and split text, cached for every tokenizer and store."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from jaxlm.corpus import CorpusConfig, Listing, list_files, load_identifier
from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.filters.protocol import sum_edits
from jaxlm.prepare.index import Index
from jaxlm.prepare.overlap import Passages, texts_fingerprint
from jaxlm.prepare.parse import Parser
from jaxlm.prepare.parts import ROW, Outcome, load_edits
from jaxlm.prepare.report import find_examples, make_report, print_skipped, require_documents
from jaxlm.prepare.scan import Scanner
from jaxlm.prepare.sections import read_sections, write_sections
from jaxlm.prepare.selection import select
from jaxlm.prepare.shards import VERSION, Shard, corpus_changed, find_shards, scan_shards
from jaxlm.storage import as_damage, fingerprint, read_record, write_record
from jaxlm.workers import Workers

RECORD, ROWS = "cleaned.json", "rows"


@dataclass(frozen=True, eq=False)
class Recipe:
    """The inputs of cleaning: the files, the settings and the test texts."""

    corpus: CorpusConfig
    config: PrepareConfig
    test_texts: Sequence[str]

    @cached_property
    def listing(self) -> Listing:
        return list_files(self.corpus)

    @cached_property
    def shards(self) -> list[Shard]:
        return find_shards(self.listing.files, self.corpus)

    @cached_property
    def corpus_fingerprint(self) -> str:
        return fingerprint([each for shard in self.shards for each in shard.file_hashes])

    @cached_property
    def tests_fingerprint(self) -> str:
        return texts_fingerprint(self.test_texts)

    @cached_property
    def scanner(self) -> Scanner:
        filters = self.config.import_filters()
        return Scanner(self.config, Passages(self.test_texts), load_identifier(self.corpus), filters)

    def scan(self, shards: Sequence[Shard], root: Path, workers: Workers) -> tuple[list[Path], list[str]]:
        return scan_shards(shards, Parser(self.corpus, self.config), self.scanner, root, workers)

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.corpus_fingerprint, self.config.cleaning_settings(), self.tests_fingerprint])


@dataclass(frozen=True, eq=False)
class CleanedCorpus:
    recipe: Recipe
    index: Index
    remarks: dict[str, Any]
    """The report's `examples`, `edited`, `skipped` and `notes`."""

    @property
    def fingerprint(self) -> str:
        """A hash of the files' content, the settings and the test texts."""
        return self.recipe.fingerprint

    @property
    def report(self) -> dict[str, Any]:
        """A store's report, without its tokens."""
        return make_report(self.index, self.recipe.config) | self.remarks

    def training_texts(self) -> dict[str, Callable[[], Iterable[str]]]:
        """By language, a function that streams the text of the training split."""
        groups = self.index.by_name("group", self.index.having(Outcome.TRAIN))
        return {name: partial(self.index.texts, documents) for name, documents in groups.items()}


def clean_corpus(
    corpus: CorpusConfig,
    config: PrepareConfig,
    folder: Path | str,
    test_texts: Sequence[str] = (),
    workers: Workers = None,
) -> CleanedCorpus:
    """Clean a corpus, or finish or open that work. One `folder` serves any corpora and settings."""
    cleaned = clean(Recipe(corpus, config, test_texts), Path(folder).expanduser().absolute(), workers)
    print_skipped(cleaned.remarks)
    return cleaned


def clean(recipe: Recipe, root: Path, workers: Workers) -> CleanedCorpus:
    names = [file.name for file in recipe.listing.files]  # the report's examples name them
    folder = root / f"corpus-{fingerprint([VERSION, recipe.fingerprint, names])}"
    cleaned = _open(recipe, folder)
    if cleaned is None:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            cleaned = _open(recipe, folder) or _make(recipe, folder, workers)
    return cleaned


def _make(recipe: Recipe, folder: Path, workers: Workers) -> CleanedCorpus:
    paths, notes = recipe.scan(recipe.shards, folder.parent, workers)
    _require_same_files(recipe)
    index = select(paths, recipe.config, recipe.scanner.passages, folder, workers)
    require_documents(index)
    write_sections(folder / ROWS, [index.rows.tobytes()])
    edited = sum_edits(list(map(load_edits, paths)))
    record = {
        "names": index.names,
        "parts": [path.relative_to(folder.parent).as_posix() for path in index.paths],
        "starts": index.starts.tolist(),
        "remarks": {"examples": find_examples(index), "edited": edited, "notes": notes},
    }
    write_record(folder / RECORD, "cleaned", VERSION, record, checked=True)
    return _assemble(recipe, index, record)


def _open(recipe: Recipe, folder: Path) -> CleanedCorpus | None:
    """The cached corpus, or None if any of it has been deleted."""
    if not (folder / RECORD).exists() or not (folder / ROWS).exists():
        return None
    record = read_record(folder / RECORD, "cleaned", VERSION)
    with as_damage(folder / RECORD):
        paths = [folder.parent / name for name in record["parts"]]
        if not all(path.exists() for path in paths):
            return None
        rows = np.frombuffer(read_sections(folder / ROWS, 0, 1)[0], ROW)
        return _assemble(recipe, Index(rows, record["names"], paths, np.array(record["starts"])), record)


def _assemble(recipe: Recipe, index: Index, record: dict[str, Any]) -> CleanedCorpus:
    remarks = record["remarks"] | {"skipped": recipe.listing.skipped}
    return CleanedCorpus(recipe, index, remarks)


def _require_same_files(recipe: Recipe) -> None:
    """Refuse a corpus whose files came or went, or whose remote files changed, during the cleaning."""
    before, now = (
        {(file.name, file.size, file.checksum) for file in listing.files}
        for listing in (recipe.listing, list_files(recipe.corpus))
    )
    if before != now:
        raise corpus_changed(min(name for name, _, _ in before ^ now))
