"""The second pass over a part: remove boilerplate, identify languages, filter, sketch and find test text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxlm.corpus import Document, Identifier, label_documents
from jaxlm.languages import UNKNOWN_LANGUAGE, contradicting_script, is_kept
from jaxlm.prepare.boilerplate import Marks, Pages, strip_boilerplate
from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.duplicates import PERMUTATIONS, signatures
from jaxlm.prepare.filters.error_pages import drop_error_page
from jaxlm.prepare.filters.protocol import Dropped, Filter, FilterChain, on_prose
from jaxlm.prepare.filters.quality import judge_quality
from jaxlm.prepare.filters.spam import remove_spam
from jaxlm.prepare.framing import has_reply
from jaxlm.prepare.overlap import Passages
from jaxlm.prepare.parts import Kind, Outcome, Part, chain_part

OTHER_LANGUAGE, WRONG_SCRIPT = "other_language", "wrong_script"


@dataclass(frozen=True)
class Scanner:
    config: PrepareConfig
    passages: Passages
    identifier: Identifier
    own_filters: dict[str, Filter]

    @cached_property
    def settings(self) -> list[Any]:
        """All that decides its parts, given the parsed ones and their boilerplate."""
        later = ("similarity", "validation_fraction", "max_validation_bytes", "seed")
        settings = {key: value for key, value in self.config.cleaning_settings().items() if key not in later}
        return [settings, self.passages.fingerprint]

    def __call__(self, task: tuple[Part, Marks]) -> Part:
        parsed, marks = task
        chain = parsed.chain()
        _remove_boilerplate(chain, parsed.pages, marks)
        chain.apply("empty", _drop_empty)
        is_guessed = np.array([each.language == UNKNOWN_LANGUAGE for each in chain.documents])
        if "language" not in self.config.skip:
            chain, counts = _with_languages(chain, self.identifier)
            is_guessed = np.repeat(is_guessed, counts)
        for name, step in self._filters():
            chain.apply(name, step)

        part = chain_part(chain)
        part.rows["is_guessed"] = is_guessed
        is_kept = part.rows["outcome"] == Outcome.TRAIN
        texts = [each.text if kept else "" for each, kept in zip(chain.documents, is_kept, strict=True)]
        sketches = np.zeros((len(texts) * self.config.deduplicate, PERMUTATIONS), np.uint8)
        if self.config.deduplicate:
            prose = np.flatnonzero(is_kept & (part.rows["kind"] == Kind.PROSE)).tolist()
            sketches[prose] = signatures([texts[number] for number in prose])
        return replace(part, signatures=sketches, hits=self.passages.find(texts))

    def _filters(self) -> Iterator[tuple[str, Filter]]:
        """In order. A user's own come last, since they may be slow."""
        config = self.config
        rules: dict[str, Callable[[Document], str | Dropped]] = {
            "quality": partial(judge_quality, config=config),
            "error_page": drop_error_page,
            "spam": remove_spam,
            WRONG_SCRIPT: _drop_wrong_script,
        }
        if config.filter:
            yield from ((name, on_prose(rule)) for name, rule in rules.items() if name not in config.skip)
        if config.keep:
            yield OTHER_LANGUAGE, partial(_keep_languages, config.keep)
        if self.own_filters:
            yield from self.own_filters.items()
            yield "empty", _drop_empty


def _remove_boilerplate(chain: FilterChain, pages: Pages, marks: Marks) -> None:
    marks_by_page = zip(pages["document"].tolist(), np.split(marks, pages["lines"].cumsum()), strict=False)
    marked = {number: own.tolist() for number, own in marks_by_page if own.any()}

    def strip(documents: Sequence[Document]) -> list[Document | Dropped]:
        texts = map(strip_boilerplate, documents, marked.values())
        return [
            replace(each, text=text) if text.strip() else Dropped("boilerplate")
            for each, text in zip(documents, texts, strict=True)
        ]

    chain.apply("boilerplate", strip, list(marked))


def _drop_empty(documents: Sequence[Document]) -> list[Document | Dropped]:
    def judge(document: Document) -> Document | Dropped:
        if document.is_dialogue:
            return document if has_reply(document) else Dropped("nothing_to_score")
        return document if document.text.strip() else Dropped("empty")

    return list(map(judge, documents))


def _with_languages(chain: FilterChain, identifier: Identifier) -> tuple[FilterChain, list[int]]:
    """A document that mixes languages becomes one for each. Also gives how many each document became."""
    kept = chain.kept()
    labelled = dict(zip(kept, label_documents([chain.documents[n] for n in kept], identifier), strict=True))
    longer, counts = replace(chain, documents=[], reasons=[], lost_bytes=[]), []
    for number, document in enumerate(chain.documents):
        pieces = labelled.get(number, [document])
        counts.append(len(pieces))
        longer.documents += pieces
        longer.reasons += [chain.reasons[number]] * len(pieces)
        longer.lost_bytes += [chain.lost_bytes[number]] + [0] * (len(pieces) - 1)
    return longer, counts


def _keep_languages(wanted: Sequence[str], documents: Sequence[Document]) -> list[Document | Dropped]:
    kept = {language for language in {each.language for each in documents} if is_kept(language, wanted)}
    return [each if each.language in kept else Dropped(OTHER_LANGUAGE) for each in documents]


def _drop_wrong_script(document: Document) -> str | Dropped:
    return Dropped(WRONG_SCRIPT) if contradicting_script(document.language, document.text) else document.text
