"""Parallel text: the same lines in several languages."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from jaxlm.corpus.alignment import align, looks_parallel
from jaxlm.corpus.columns import Selection
from jaxlm.corpus.gathering import Column, Gathered, gather
from jaxlm.corpus.identifier import Identifier
from jaxlm.corpus.records import Record
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError
from jaxlm.languages import UNKNOWN_LANGUAGE
from jaxlm.storage import fingerprint

SAMPLE_LINES_PER_STORY = 10


@dataclass(frozen=True)
class ParallelCorpus:
    """A parallel corpus: line i says the same in every language, and belongs to `document_ids[i]`."""

    name: str
    lines: dict[str, list[str]]
    document_ids: list[str]
    notes: tuple[str, ...] = ()
    """What the reader passed over or assumed."""

    def __post_init__(self) -> None:
        if not self.lines or not self.document_ids:
            raise UserError(f"{self.name} holds no text. Check the path and its contents.")
        for language, lines in self.lines.items():
            if len(lines) != len(self.document_ids):
                raise UserError(
                    f"{self.name} has {len(lines):,} lines of {language} but {len(self.document_ids):,} "
                    "document ids. Give one id a line."
                )

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([fingerprint_lines(self.lines), self.document_ids])

    def documents(self, language: str) -> list[str]:
        """Each document's lines, joined by newlines."""
        [found] = Selection.of([language]).among(self.lines, self.name)
        grouped: dict[str, list[str]] = {}
        for document, line in zip(self.document_ids, self.lines[found], strict=True):
            grouped.setdefault(document, []).append(line)
        return ["\n".join(lines) for lines in grouped.values()]


@dataclass(frozen=True)
class UnalignedCorpus:
    """Each language's own lines, and the document that each of them belongs to."""

    name: str
    lines: dict[str, list[str]]
    document_ids: dict[str, list[str]]
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.lines or not all(self.lines.values()):
            raise UserError(f"{self.name} holds no text. Check the path and its contents.")

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_lines(self.lines)


def fingerprint_lines(lines: dict[str, list[str]]) -> str:
    def of(text: list[str]) -> str:
        return fingerprint("\0".join(text).encode(errors="surrogatepass"))

    return fingerprint({language: of(text) for language, text in lines.items()})


def load_parallel(
    corpus: str | Path,
    languages: Iterable[str] | None = None,
    encoding: str = "utf-8",
    reference: str | None = None,
) -> ParallelCorpus:
    """Read translations in any format: a named corpus, a file, or a folder or archive of them.

    `flores200:dev` picks one part. The `reference` language joins `languages` if the corpus has it.
    """
    loaded = load_corpus(corpus, languages, encoding, reference, parallel=True)
    assert isinstance(loaded, ParallelCorpus)
    return loaded


def load_corpus(
    corpus: str | Path,
    languages: Iterable[str] | None = None,
    encoding: str = "utf-8",
    reference: str | None = None,
    parallel: bool | None = None,
    **settings: object,
) -> ParallelCorpus | UnalignedCorpus:
    """A corpus of either kind, by its layout unless told. `settings` are more fields of `CorpusConfig`."""
    selection = Selection.of(languages, reference)
    text = gather(corpus, selection, parallel, encoding=encoding, **settings)
    if parallel or (parallel is None and (text.is_part or looks_parallel(text))):
        lines, document_ids = align(text, selection)
        if corpus == "sample":
            document_ids = [str(line // SAMPLE_LINES_PER_STORY) for line in range(len(document_ids))]
        return ParallelCorpus(str(corpus), lines, document_ids, tuple(text.notes))
    return _unaligned(text, Selection.of(selection.languages))


def _unaligned(text: Gathered, selection: Selection) -> UnalignedCorpus:
    columns = [each for column in text.columns for each in _identified(column, text.identifier)]
    found = sorted({column.language for column in columns})
    lines: dict[str, list[str]] = {name: [] for name in (selection.among(found, text.name) if found else ())}
    documents: dict[str, list[str]] = {name: [] for name in lines}
    for column in (each for each in columns if each.language in lines):
        if not column.texts:
            text.notes.append(f"Left out {column.source}, which is empty.")
        for place, line in enumerate(column.texts):
            if line.strip():
                lines[column.language].append(line)
                stated = column.documents and column.documents[place]
                documents[column.language].append(stated or f"{column.source}:{place}")
    lines, documents = ({name: own for name, own in each.items() if own} for each in (lines, documents))
    return UnalignedCorpus(text.name, lines, documents, tuple(text.notes))


def _identified(column: Column, identifier: Identifier) -> list[Column]:
    """Text with no label, as a column for each language that it is found to be in."""
    if column.language != UNKNOWN_LANGUAGE or not column.texts:
        return [column]
    if column.is_one_text:
        [parts] = identifier.split(["\n".join(column.texts)])
        if len(parts) == 1:
            return [replace(column, language=parts[0][0])]
        return [replace(column, language=name, texts=text.split("\n"), documents=[]) for name, text in parts]
    found: dict[str, Column] = {}
    for name, text, document in zip(
        identifier.identify(column.texts), column.texts, column.documents, strict=True
    ):
        own = found.setdefault(name, Column(column.source, name, column.part))
        own.texts.append(text)
        own.documents.append(document)
    return list(found.values())


def read_articles(file: CorpusFile) -> Iterator[Record]:
    """A named parallel corpus, as a record for each article and language."""
    corpus = load_parallel(file.name)
    first_lines: dict[str, int] = {}
    for number, article in enumerate(corpus.document_ids, 1):
        first_lines.setdefault(article, number)
    for language in corpus.lines:
        for (article, line), text in zip(first_lines.items(), corpus.documents(language), strict=True):
            yield Record(text, "text", file.name, line, language, file.group, f"{file.name}/{article}")
