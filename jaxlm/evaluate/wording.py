"""The wording test: which variety's words a model prefers, by minimal pairs in each wording and script."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
from jaxtyping import Bool, Float

from jaxlm.corpus import CorpusConfig, Document, language_label, read_documents
from jaxlm.errors import UserError
from jaxlm.evaluate.config import EvaluationConfig
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.scoring import document_start, score
from jaxlm.evaluate.sentences import Frame, Frames, definition_frames, find_frames
from jaxlm.evaluate.task import Row, result_row
from jaxlm.evaluate.terms import TRADITIONAL, Term, TermList, opencc_terms, read_terms
from jaxlm.intervals import FEWEST_ITEMS, Items
from jaxlm.model import LanguageModel
from jaxlm.storage import fingerprint

TIE = 1e-4  # nats; a smaller margin is rounding


def read_wording(config: EvaluationConfig, encoding: str = "utf-8") -> "WordingTest":
    terms = read_terms(config.terms, config.varieties, encoding) if config.terms else opencc_terms()
    left_out = dict(terms.left_out)
    frames = definition_frames(terms)
    if config.wording:
        wanted = {language_label(each)[:3] for each in filter(None, terms.languages)}
        wanted = wanted or {language_label(each)[:3] for each in config.languages}
        corpora = {name: _documents(name, wanted, encoding) for name in config.wording}
        frames, reasons = find_frames(terms, corpora, config.sentences_per_term)
        left_out |= reasons
    for term in list(frames):
        if any(term.words[side] == terms.in_script(term.words[1 - side], 1 - side, side) for side in (0, 1)):
            left_out[term] = "the words differ in script at most"
            del frames[term]
    if not frames:
        raise UserError(
            f"No term has sentences from both {' and '.join(terms.names)}. Give text of both varieties, in "
            "files that are named for them, such as zh-TW.txt and zh-CN.txt."
        )
    return WordingTest(terms, dict(islice(frames.items(), config.limit)), left_out)


def _documents(corpus: str, languages: Set[str], encoding: str) -> Iterator[Document]:
    for document in read_documents(CorpusConfig.parse({"files": corpus, "encoding": encoding})):
        if not languages or document.language[:3] in (*languages, "und"):
            yield document


@dataclass(frozen=True)
class WordingTest:
    terms: TermList
    frames: Frames
    left_out: dict[Term, str]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([self.terms.names, list(self.frames.items())])

    @property
    def scripts(self) -> range:
        return range(1 + self.terms.has_two_scripts)

    def versions(self, term: Term, frame: Frame) -> list[str]:
        """A sentence by script, then wording. Its parts are converted apart, so only the term differs."""
        convert = self.terms.in_script
        return [
            convert(frame.before, frame.side, script)
            + convert(word, variety, script)
            + convert(frame.after, frame.side, script)
            for script in self.scripts
            for variety, word in enumerate(term.words)
        ]

    def texts(self) -> Iterator[str]:
        for term, frames in self.frames.items():
            yield from (
                text for frame in frames if frame.before or frame.after for text in self.versions(term, frame)
            )

    def run(self, model: LanguageModel, window: int, journal: Journal) -> list[Row]:
        tokenizer, start = model.tokenizer, document_start(model.tokenizer)
        texts = [
            text for term, frames in self.frames.items() for f in frames for text in self.versions(term, f)
        ]
        ids = [tokenizer.encode(text) for text in texts]
        found = score(model, [(start, each) for each in ids], window, journal)
        log_probs = np.reshape([each.log_prob for each in found], (-1, len(self.scripts), 2))
        lossy = sum(one == other for one, other in zip(ids[::2], ids[1::2], strict=True))
        return [row | {"lossy_documents": lossy} for row in self._rows(log_probs)]

    def _rows(self, log_probs: Float[np.ndarray, "sentence script wording"]) -> list[Row]:
        margins = log_probs[..., 0] - log_probs[..., 1]
        extra = np.array([len(first) - len(second) for first, second in (term.words for term in self.frames)])
        # A shorter text is likelier for that alone, so words of unequal length stay out of the main figure.
        main, every = extra == 0, np.ones(len(extra), bool)
        lengths = "equal" if main.sum() >= FEWEST_ITEMS else "any"
        main = main if lengths == "equal" else every
        (first, second), languages = self.terms.names, self.terms.languages
        prefers = f"prefers {first} wording"

        def row(
            metric: str,
            language: str | None,
            values: np.ndarray,
            chosen: np.ndarray,
            group: str | None = None,
        ) -> Row:
            items = Items(
                values[chosen].tolist(), [1] * int(chosen.sum()), "terms", self.fingerprint, is_share=True
            )
            return result_row("wording", language, metric, items, count=len(items), chance=0.5, group=group)

        by_side = self._by_term(_wins(margins[:, 0]))
        preference = by_side.mean(axis=1)
        rows = [
            row(prefers, languages[0], preference, main) | {"varieties": [first, second], "lengths": lengths}
        ]
        groups = {
            f"sentences from {first}": (by_side[:, 0], main),
            f"sentences from {second}": (by_side[:, 1], main),
            "terms of any length": (preference, every & (lengths == "equal" and not main.all())),
            f"{first} word is longer": (preference, extra > 0),
            f"{first} word is shorter": (preference, extra < 0),
        }
        rows += [row(prefers, languages[0], *each, group) for group, each in groups.items() if each[1].any()]
        if self.terms.has_two_scripts:
            rows.append(row(prefers, languages[1], self._by_term(_wins(margins[:, 1])).mean(axis=1), main))
            script = _wins(log_probs[:, 0] - log_probs[:, 1]).mean(axis=1)
            name = "Traditional" if languages[0] == TRADITIONAL else "Simplified"
            rows.append(row(f"prefers {name} script", None, self._by_term(script).mean(axis=1), main))
        rows[0]["terms"] = self._terms(preference, self._by_term(margins[:, 0]).mean(axis=1), main)
        rows[0]["left_out"] = {
            " / ".join(t.words): why for t, why in self.left_out.items() if why != "no sentence"
        }
        return rows

    def _by_term(self, values: Float[np.ndarray, " sentence"]) -> Float[np.ndarray, "term side"]:
        """Average each side first, since a sentence favours the word that it was written with."""
        owners = [
            2 * index + frame.side for index, frames in enumerate(self.frames.values()) for frame in frames
        ]
        return (np.bincount(owners, values) / np.bincount(owners)).reshape(-1, 2)

    def _terms(
        self, preferences: Sequence[float], margins: Sequence[float], main: Bool[np.ndarray, " term"]
    ) -> list[Row]:
        """The terms by `margin`: their mean log-odds for the first variety, in nats."""
        terms = [
            {
                "first": term.words[0],
                "second": self.terms.in_script(term.words[1], 1, 0),
                "preference": float(preferences[index]),
                "margin": float(margins[index]),
                "sentences": len(frames),
                "counted": bool(main[index]),
            }
            for index, (term, frames) in enumerate(self.frames.items())
        ]
        return sorted(terms, key=lambda term: -term["margin"])


def _wins(margins: np.ndarray) -> np.ndarray:
    return np.where(abs(margins) < TIE, 0.5, margins > 0)
