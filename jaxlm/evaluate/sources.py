"""What to score: a row for each file, or for each language where there are several."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from jaxlm.corpus import CorpusConfig, Document, find_among, language_label, read_documents
from jaxlm.corpus.documents import UNKNOWN_LANGUAGE
from jaxlm.errors import UserError


def read_sources(
    files: Sequence[str], languages: Sequence[str] = (), **reading: Any
) -> dict[str, list[Document]]:
    """Documents by the name of their row. `reading` holds fields of `CorpusConfig`, such as `encoding`."""
    found = {file: _rows(CorpusConfig.parse({"files": file, **reading}), languages) for file in files}
    uses = Counter(name for rows in found.values() for name in rows)
    return {
        name if uses[name] == 1 else f"{file}: {name}": documents
        for file, rows in found.items()
        for name, documents in rows.items()
    }


def _rows(corpus: CorpusConfig, wanted: Sequence[str]) -> dict[str, list[Document]]:
    (file,) = corpus.files
    rows = defaultdict(list)
    for document in read_documents(corpus):
        rows[document.source if document.language == UNKNOWN_LANGUAGE else document.language].append(document)
    if not rows:
        raise UserError(f"{file} holds nothing to score. Give text, or chats with a reply.")
    if len(rows) == 1 and {each.source for documents in rows.values() for each in documents} == {file}:
        return {file: rows.popitem()[1]}
    chosen = {language: find_among(language, list(rows)) for language in wanted}
    if missing := [language_label(language) for language, name in chosen.items() if name is None]:
        raise UserError(f"{file} holds no {', '.join(missing)}. Ask only for languages that it has.")
    return {name: rows[name] for name in list(filter(None, chosen.values())) or rows}
