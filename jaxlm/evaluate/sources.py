"""Text to score, by row of results: one for each file, or for each language of a folder or corpus."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxlm.corpus import (
    CorpusConfig,
    Document,
    Identifier,
    find_among,
    language_label,
    load_identifier,
    read_documents,
)
from jaxlm.errors import UserError
from jaxlm.evaluate.task import spread
from jaxlm.languages import UNKNOWN_LANGUAGE, find_language

SAMPLED_DOCUMENTS, SAMPLED_CHARACTERS = 200, 2000
STRAY_SHARE = 0.05
"""A language with less of a folder's unlabelled text is taken for a mistake of the identifier."""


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


def in_language(texts: Sequence[str], label: str, identifier: Identifier) -> list[Document]:
    """Texts as documents of the language that `label` names, or else of the one that most of them are in."""
    is_named = label != UNKNOWN_LANGUAGE and find_language(label) == label
    language = label if is_named else _main_language(texts, identifier)
    return [Document(text, language) for text in texts]


def _main_language(texts: Sequence[str], identifier: Identifier) -> str:
    sample = [text[:SAMPLED_CHARACTERS] for text in spread(texts, SAMPLED_DOCUMENTS)]
    sizes = Counter[str]()
    for text, language in zip(sample, identifier.identify(sample), strict=True):
        sizes[language] += len(text.encode())
    language, size = sizes.most_common(1)[0]
    return language if 2 * size > sizes.total() else UNKNOWN_LANGUAGE


def _labelled(documents: Sequence[Document], corpus: CorpusConfig) -> list[Document]:
    """Give the unlabelled documents of each file its main language."""
    by_file = defaultdict(list)
    for document in documents:
        if document.language == UNKNOWN_LANGUAGE:
            by_file[document.source].append(document.text)
    if not by_file:
        return list(documents)
    identifier, sizes = load_identifier(corpus), Counter[str]()
    languages = {file: _main_language(texts, identifier) for file, texts in by_file.items()}
    for file, language in languages.items():
        sizes[language] += sum(len(text.encode()) for text in by_file[file])
    commonest = sizes.most_common(1)[0][0]
    rows = {name: name if size >= STRAY_SHARE * sizes.total() else commonest for name, size in sizes.items()}
    return [
        replace(each, language=rows[languages[each.source]]) if each.language == UNKNOWN_LANGUAGE else each
        for each in documents
    ]


def _rows(corpus: CorpusConfig, wanted: Sequence[str]) -> dict[str, list[Document]]:
    (file,) = corpus.files
    rows = defaultdict(list)
    for document in _labelled(list(read_documents(corpus)), corpus):
        rows[document.language].append(document)
    if not rows:
        raise UserError(f"{file} holds nothing to score. Give text, or chats with a reply.")
    is_one_file = {each.source for documents in rows.values() for each in documents} == {file}
    if len(rows) == 1 and (is_one_file or UNKNOWN_LANGUAGE in rows):
        return {file: rows.popitem()[1]}
    chosen = {language: find_among(language, list(rows)) for language in wanted}
    missing = [language_label(language) for language, name in chosen.items() if name is None]
    if missing:
        raise UserError(f"{file} holds no {', '.join(missing)}. Ask only for languages that it has.")
    return {name: rows[name] for name in list(filter(None, chosen.values())) or rows}
