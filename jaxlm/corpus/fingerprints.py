"""Whether a corpus has changed, wherever it lies."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.files import list_files
from jaxlm.corpus.records import read_records
from jaxlm.corpus.streams import CorpusFile
from jaxlm.progress import track
from jaxlm.storage import fingerprint

SETTINGS = {"text_field", "prompt_field", "response_field", "unit", "encoding", "language", "group_by"}
"""Stored runs and stores hold a hash of these. A later setting counts only where it is not its default."""


def corpus_fingerprint(corpus: CorpusConfig) -> str:
    """Changes with the files' content and the way they are read, and not with their paths."""
    return fingerprint(file_fingerprints(list_files(corpus).files, corpus))


def file_fingerprints(files: Sequence[CorpusFile], config: CorpusConfig) -> list[str]:
    settings = config.model_dump(include=SETTINGS) | ({"format": config.format} if config.format else {})

    def describe(file: CorpusFile) -> str:
        ids = (
            [_content_hash(file.siblings.document_ids, config)]
            if file.siblings and file.siblings.document_ids
            else []
        )
        return fingerprint(
            [_content_hash(file, config), file.format, file.language, file.group, settings, *ids]
        )

    with ThreadPoolExecutor() as pool:
        return list(track(pool.map(describe, files), "Checking files", len(files)))


def _content_hash(file: CorpusFile, config: CorpusConfig) -> str:
    """Every byte counts. Only a remote host's own checksum spares reading them."""
    if file.format == "parallel":
        return fingerprint([(each.language, each.article, each.value) for each in read_records(file, config)])
    if file.checksum:
        return f"{file.size} {file.checksum}"
    digest = hashlib.sha256()
    with replace(file, compression=None).open() as stream:
        while piece := stream.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()
