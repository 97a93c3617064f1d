"""Fingerprints of a corpus, which show whether it has changed."""

import hashlib
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.files import list_files
from jaxlm.corpus.named import is_named
from jaxlm.corpus.names import code_in_name, split_name
from jaxlm.corpus.parallel import read_articles
from jaxlm.corpus.streams import CorpusFile
from jaxlm.progress import track
from jaxlm.storage import fingerprint
from jaxlm.storage.digests import file_digest
from jaxlm.storage.migrations import language_as_hashed

SETTINGS = {"text_field", "prompt_field", "response_field", "unit", "encoding", "language", "group_by"}
"""Stored runs and stores hold a hash of these. A later setting counts only where it is not its default."""
FIRST_FORMATS = {".txt": "text", ".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet"}


def corpus_fingerprint(corpus: CorpusConfig) -> str:
    """A hash of the files' content and of how they are read, but not of their paths."""
    return fingerprint(file_fingerprints(list_files(corpus).files, corpus))


def first_corpus_fingerprint(corpus: CorpusConfig) -> str:
    """What the first version of a run recorded. Its reader knew fewer formats, and languages only by code."""
    first = []
    for file in list_files(corpus).files:
        ending = split_name(file.path)[1]
        is_left_out = ending not in FIRST_FORMATS or re.search(
            r"(^|/)(_|(?i:readme|licen[cs]e|copying|copyright)/)", file.in_folder or ""
        )
        if is_named(file.name):
            first.append(file)
        elif not (file.in_folder and is_left_out):
            label = code_in_name(file.path)
            first.append(replace(file, format=FIRST_FORMATS.get(ending, "text"), label=label, siblings=None))
    return fingerprint(file_fingerprints(first, corpus))


def _settings(config: CorpusConfig) -> dict[str, Any]:
    ignored = ("files", "per_file", "endings", "max_document_characters")
    settings = config.model_dump(include=SETTINGS) | config.non_defaults(*ignored)
    if config.identifier:
        settings["identifier"] = _content_hash(CorpusFile.named(config.identifier))
    if samples := config.language_samples.items():
        settings["language_samples"] = {name: _content_hash(CorpusFile.named(path)) for name, path in samples}
    return settings


def file_fingerprints(files: Sequence[CorpusFile], config: CorpusConfig) -> list[str]:
    shared = _settings(config)

    def describe(file: CorpusFile) -> str:
        settings = _settings(file.config) if file.config else shared
        language = file.label and language_as_hashed(file.label, str(file.language))
        parts = [_content_hash(file), file.format, language, file.group, settings]
        ids = file.siblings and file.siblings.document_ids
        return fingerprint([*parts, _content_hash(ids)] if ids else parts)

    with ThreadPoolExecutor() as pool:
        return list(track(pool.map(describe, files), "Checking files", len(files)))


def _content_hash(file: CorpusFile) -> str:
    """A hash of every byte. A remote host's checksum, or a local file's cached one, spares reading them."""
    if file.format == "parallel":
        return fingerprint([(each.language, each.article, each.value) for each in read_articles(file)])
    if file.checksum:
        return f"{file.size} {file.checksum}"
    if isinstance(file.filesystem, LocalFileSystem) and os.access(file.path, os.R_OK):
        return file_digest(file.path)
    digest = hashlib.sha256()
    with replace(file, compression=None).open() as stream:
        while piece := stream.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()
