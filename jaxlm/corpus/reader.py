"""The way into a corpus: its files, or a named corpus, as records and as documents."""

from collections.abc import Callable, Iterator

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.documents import Document, parse_record
from jaxlm.corpus.files import find_files
from jaxlm.corpus.formats.items import Reading
from jaxlm.corpus.parallel import read_articles
from jaxlm.corpus.records import Record, read_file
from jaxlm.corpus.streams import CorpusFile
from jaxlm.corpus.unreadable import listing_unreadable
from jaxlm.languages import language_label
from jaxlm.progress import console


def read_records(
    file: CorpusFile,
    config: CorpusConfig,
    note: Callable[[str], object] = console.print,
    for_cleaning: bool = False,
) -> Iterator[Record]:
    """A record for each document. `note` is told of all that is passed over. See `Reading.for_cleaning`."""
    reading = Reading(config, note, for_cleaning=for_cleaning).of(file)
    if file.format != "parallel":
        return read_file(file, reading)
    stated = reading.config.language and language_label(reading.config.language)
    return (each._replace(language=stated or each.language) for each in read_articles(file))


def read_documents(config: CorpusConfig) -> Iterator[Document]:
    """Every document of the corpus, in order and as it is written. Only one is in memory at a time."""
    files = find_files(config)
    with listing_unreadable(files, Reading(config)):
        for file in files:
            for record in read_records(file, config):
                document = parse_record(record, config)
                if document.text or record.kind != "html":
                    yield document
