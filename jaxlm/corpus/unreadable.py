"""Reporting all the files that cannot be read at once, so that they are not found one run at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

from jaxlm.corpus.documents import parse_record
from jaxlm.corpus.formats.items import Reading, ignore
from jaxlm.corpus.records import read_file
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError
from jaxlm.progress import track

RECORDS_TRIED = 1000
"""Of each file, so that a large corpus is not read twice."""


@contextmanager
def listing_unreadable(
    files: Sequence[CorpusFile], reading: Reading, skip_malformed: bool = False
) -> Iterator[None]:
    """If one of the files fails within the block, all are tried, and one error has a line for each."""
    try:
        yield
    except UserError as error:
        if len(files) == 1 or not any(file.name in str(error) for file in files):
            raise
        faults = [str(error)]
        for file in track(files, "Looking for other unreadable files", len(files)):
            try:
                _try(file, replace(reading, note=ignore).of(file), skip_malformed)
            except UserError as other:
                faults.append(str(other))
        faults = list(dict.fromkeys(faults))
        if len(faults) == 1:
            raise
        raise type(error)("\n  ".join([f"{len(faults):,} files cannot be read:", *faults])) from error


def _try(file: CorpusFile, reading: Reading, skip_malformed: bool) -> None:
    for record in islice(read_file(file, reading), RECORDS_TRIED) if file.format != "parallel" else ():
        if not skip_malformed and record.kind != "html":
            parse_record(record, reading.config)
