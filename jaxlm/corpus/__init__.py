"""Files → records, by one reader. Documents, chats, parallel text and plain rows are views of them."""

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.documents import Document, MalformedRecord, parse_record
from jaxlm.corpus.files import Listing, find_files, list_files
from jaxlm.corpus.fingerprints import corpus_fingerprint
from jaxlm.corpus.formats.items import Reading
from jaxlm.corpus.identifier import Identifier
from jaxlm.corpus.labelling import label_documents, load_identifier
from jaxlm.corpus.named import NAMED_CORPORA, fetch_corpus
from jaxlm.corpus.parallel import ParallelCorpus, UnalignedCorpus, load_corpus, load_parallel
from jaxlm.corpus.reader import read_documents, read_records
from jaxlm.corpus.records import Record
from jaxlm.corpus.rows import Row, read_rows
from jaxlm.corpus.streams import CorpusFile
from jaxlm.corpus.unreadable import listing_unreadable
from jaxlm.languages import find_among, language_code, language_label, language_name

__all__ = [
    "NAMED_CORPORA",
    "CorpusConfig",
    "CorpusFile",
    "Document",
    "Identifier",
    "Listing",
    "MalformedRecord",
    "ParallelCorpus",
    "Reading",
    "Record",
    "Row",
    "UnalignedCorpus",
    "corpus_fingerprint",
    "fetch_corpus",
    "find_among",
    "find_files",
    "label_documents",
    "language_code",
    "language_label",
    "language_name",
    "list_files",
    "listing_unreadable",
    "load_corpus",
    "load_identifier",
    "load_parallel",
    "parse_record",
    "read_documents",
    "read_records",
    "read_rows",
]
