"""Records → a part: parse, clean, judge and sketch each document on its own, and look for test text in it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from jaxlm.corpus import CorpusConfig, Document, MalformedRecord, Record, parse_record
from jaxlm.prepare.cleaning import clean_document, quality_fault
from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.duplicates import PERMUTATIONS, hash64, signatures
from jaxlm.prepare.framing import has_reply
from jaxlm.prepare.overlap import Passages
from jaxlm.prepare.parts import ROW, Contents, Fate, Kind, Part


@dataclass(frozen=True)
class Scanner:
    corpus: CorpusConfig
    config: PrepareConfig
    passages: Passages

    def __call__(self, records: Sequence[Record]) -> Part:
        documents, fates = zip(*map(self._judge, records), strict=True)
        part = make_part(documents, fates)
        is_kept = part.rows["fate"] == Fate.TRAIN
        sketches = np.zeros((len(documents) * self.config.deduplicate, PERMUTATIONS), np.uint8)
        if self.config.deduplicate:
            prose = np.flatnonzero(is_kept & (part.rows["kind"] == Kind.PROSE)).tolist()
            sketches[prose] = signatures([documents[number].text for number in prose])
        texts = [each.text if kept else "" for each, kept in zip(documents, is_kept, strict=True)]
        return Part(part.rows, part.names, sketches, self.passages.find(texts), part.contents)

    def _judge(self, record: Record) -> tuple[Document, Fate]:
        try:
            document = parse_record(record, self.corpus)
        except MalformedRecord as error:
            if not self.config.skip_malformed:
                raise
            cause = str(error).removeprefix(f"{record.place}: ")
            return Document(cause, record.language or "und", record.source, record.line), Fate.MALFORMED
        if self.config.clean:
            document = clean_document(document)
        if document.is_dialogue:
            return document, Fate.TRAIN if has_reply(document) else Fate.NOTHING_TO_SCORE
        if not document.text or document.text.isspace():
            return document, Fate.EMPTY
        if self.config.filter and (fault := quality_fault(document.text, self.config)):
            return document, Fate[fault.upper()]
        return document, Fate.TRAIN


def make_part(documents: Sequence[Document], fates: Sequence[Fate]) -> Part:
    """Without signatures or hits."""
    names: dict[str, int] = {}
    texts = [document.text.encode() for document in documents]
    rows = np.zeros(len(documents), ROW)
    rows["fate"] = fates
    rows["bytes"] = [len(text) for text in texts]
    rows["lines"] = [text.rstrip().count(b"\n") + 1 for text in texts]
    rows["hash"] = [_content_hash(*pair) for pair in zip(documents, texts, strict=True)]
    rows["link"] = [_link(each) for each in documents]
    rows["kind"] = [_kind(each) for each in documents]
    rows["line"] = [each.line for each in documents]
    rows["source"] = [names.setdefault(each.source, len(names)) for each in documents]
    rows["language"] = [names.setdefault(each.language, len(names)) for each in documents]
    rows["group"] = [names.setdefault(each.group or each.language, len(names)) for each in documents]
    no_signatures, no_hits = np.zeros((0, PERMUTATIONS), np.uint8), np.zeros((0, 2), np.int64)
    return Part(rows, list(names), no_signatures, no_hits, Contents.of(documents, texts))


def _kind(document: Document) -> Kind:
    if not document.is_dialogue:
        return Kind.PROSE
    if document.rejected is not None:
        return Kind.PREFERENCE
    return Kind.PROMPT if document.messages is None else Kind.CHAT


def _link(document: Document) -> int:
    """What records that must share a side of the split have in common."""
    if not document.is_dialogue:
        return hash64(document.article.encode(errors="replace")) if document.article else 0
    turns = (turn for turn in document.messages or () if turn["role"] != "system")
    opening = takewhile(lambda turn: turn["role"] != "assistant", turns)
    prompt = document.prompt or "".join(turn["content"] for turn in opening)
    return hash64("".join(prompt.split()).casefold().encode()) if prompt else 0


def _content_hash(document: Document, text: bytes) -> int:
    if not document.is_dialogue:
        return hash64(text)
    fields = [document.messages, document.prompt, document.response, document.rejected]
    return hash64(
        json.dumps([*fields, document.tools, document.variables], sort_keys=True, default=str).encode()
    )
