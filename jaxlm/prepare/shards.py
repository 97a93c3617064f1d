"""Turning files into parts on disk, in two passes. Parts that exist already are reused."""

import json
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from jaxlm.corpus import CorpusConfig, CorpusFile, Reading, Record, listing_unreadable, read_records
from jaxlm.corpus.fingerprints import file_fingerprints
from jaxlm.errors import UserError
from jaxlm.prepare.boilerplate import find_boilerplate
from jaxlm.prepare.config import RULES
from jaxlm.prepare.long_texts import LONG_BYTES, cut_aligned_text, cut_long_text
from jaxlm.prepare.parse import EXTRACTED, Parser
from jaxlm.prepare.parts import PART_CHARACTERS, Part, batches, load_lines, load_pages
from jaxlm.prepare.scan import Scanner
from jaxlm.prepare.sections import read_sections, write_sections
from jaxlm.progress import progress_bar, track
from jaxlm.storage import fingerprint
from jaxlm.storage.digests import file_stamp
from jaxlm.workers import Workers, parallel_map

VERSION = 2
RECORD_OVERHEAD = 100


@dataclass(frozen=True)
class Shard:
    """The unit of work of a job array: a file, or several small ones."""

    files: list[CorpusFile]
    file_hashes: list[str]
    stamps: list[Any]
    """Each file's size, times and inode, from before it was hashed."""

    def folder(self, root: Path, parser: Parser) -> Path:
        """Its name changes with anything that would change its parsed parts, so none is ever stale."""
        names = [[file.name, _siblings(file)] for file in self.files]
        made_from = [VERSION, RULES, PART_CHARACTERS, names, self.file_hashes, parser.settings]
        return root / f"parts-{fingerprint(made_from)}"

    def require_unchanged(self) -> None:
        for file, stamp in zip(self.files, self.stamps, strict=True):
            if _stamp(file) != stamp:
                raise corpus_changed(file.name)


def corpus_changed(name: str) -> UserError:
    return UserError(f"{name} changed while it was being prepared. Run the command again once it is written.")


def find_shards(
    files: Sequence[CorpusFile], corpus: CorpusConfig, job: int = 0, jobs: int = 1
) -> list[Shard]:
    runs = list(batches(((file, file.size + RECORD_OVERHEAD) for file in files), PART_CHARACTERS))[job::jobs]
    stamps = [list(map(_stamp, run)) for run in runs]
    hashes = iter(file_fingerprints(list(chain(*runs)), corpus))
    return [Shard(run, list(islice(hashes, len(run))), own) for run, own in zip(runs, stamps, strict=True)]


def scan_shards(
    shards: Sequence[Shard], parser: Parser, scanner: Scanner, root: Path, workers: Workers
) -> tuple[list[Path], list[str]]:
    """The paths of all their parts, in reading order, and what the reader passed over in the files."""
    parsed, notes = _parse_shards(shards, parser, root, workers)
    boilerplate = find_boilerplate(list(map(load_pages, parsed)), lambda number: load_lines(parsed[number]))
    # A part is named by its own boilerplate, so other jobs' files remake only the parts that they affect.
    checksums = (zlib.crc32(boilerplate.mark(load_lines(path)).tobytes()) for path in parsed)
    paths = [
        path.with_suffix(f".{fingerprint([scanner.settings, checksum])}.part")
        for path, checksum in zip(parsed, checksums, strict=True)
    ]
    missing = {path: source for path, source in zip(paths, parsed, strict=True) if not path.exists()}
    tasks = ((Part.load(source), boilerplate.mark(load_lines(source))) for source in missing.values())
    scanned = track(parallel_map(scanner, tasks, workers), "Filtering", len(missing)) if missing else ()
    for part, path in zip(scanned, missing, strict=True):
        part.save(path)
    return paths, notes


def _parse_shards(
    shards: Sequence[Shard], parser: Parser, root: Path, workers: Workers
) -> tuple[list[Path], list[str]]:
    folders, paths = [shard.folder(root, parser) for shard in shards], deque[Path]()

    def missing_blocks() -> Iterator[list[Record]]:
        documents = 0
        for shard, folder in zip(shards, folders, strict=True):
            if not _is_finished(folder):
                count, notes = 0, list[str]()
                records = (
                    _pieces(
                        file,
                        parser.corpus,
                        read_records(file, parser.corpus, notes.append, for_cleaning=True),
                    )
                    for file in shard.files
                )
                try:
                    for count, block in enumerate(_blocks(chain.from_iterable(records)), 1):
                        path = folder / f"{count - 1}.parsed"
                        if not path.exists():
                            shard.require_unchanged()
                            paths.append(path)
                            yield block
                        documents += len(block)
                        advance(0, f"{documents:,} documents")
                except UserError:  # a file that is being written looks damaged
                    shard.require_unchanged()
                    raise
                shard.require_unchanged()
                write_sections(folder / "summary", [json.dumps([count, notes]).encode()])
            advance(len(shard.files))

    files = [file for shard in shards for file in shard.files]
    with (
        listing_unreadable(files, Reading(parser.corpus, for_cleaning=True), parser.config.skip_malformed),
        progress_bar("Reading files", len(files)) as advance,
    ):
        for part in parallel_map(parser, missing_blocks(), workers):
            part.save(paths.popleft())
    for shard in shards:
        shard.require_unchanged()
    summaries = list(map(_summary, folders))
    return [path for own, _ in summaries for path in own], [note for _, own in summaries for note in own]


def _summary(folder: Path) -> tuple[list[Path], list[str]]:
    count, notes = json.loads(read_sections(folder / "summary", 0, 1)[0])
    return [folder / f"{number}.parsed" for number in range(count)], notes


def _is_finished(folder: Path) -> bool:
    return (folder / "summary").exists() and all(path.exists() for path in _summary(folder)[0])


def _siblings(file: CorpusFile) -> Any:
    """The state of the file's translations, on which its reading may depend."""
    if file.siblings is None:
        return None
    states = [[each.name, each.size, each.checksum, _stamp(each)] for each in file.siblings.files]
    return [file.siblings.are_documents, states]


def _stamp(file: CorpusFile) -> Any:
    """None for a remote file, which is listed again instead, and for one that is gone."""
    if isinstance(file.filesystem, LocalFileSystem):
        with suppress(OSError):
            return file_stamp(file.path)
    return None


def _pieces(file: CorpusFile, corpus: CorpusConfig, records: Iterable[Record]) -> Iterator[Record]:
    """The records, for a worker: long texts are cut, and extracted ones name their format."""
    is_aligned = file.siblings is not None and any(each.size > LONG_BYTES for each in file.siblings.files)
    for record in records:
        if file.format in EXTRACTED:
            record = record._replace(
                config=(record.config or corpus).model_copy(update={"format": file.format})
            )
        if record.kind != "text":
            yield record
            continue
        for lines, text in cut_aligned_text(record.value) if is_aligned else cut_long_text(record.value):
            article = f"{record.article}/{lines}" if record.article and lines else record.article
            yield record._replace(value=text, line=record.line + lines, article=article)


def _blocks(records: Iterable[Record]) -> Iterator[list[Record]]:
    return batches(((record, record.size + RECORD_OVERHEAD) for record in records), PART_CHARACTERS)
