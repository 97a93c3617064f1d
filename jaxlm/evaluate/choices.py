"""Multiple-choice tasks, scored by the log-likelihood of each choice. Minimal pairs are the simplest."""

import math
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from itertools import compress, islice
from typing import Self

import regex

from jaxlm.evaluate.chat_form import ChatForm
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.scoring import Pair, document_start, encode_choices, prompt_start, score
from jaxlm.evaluate.task import Row, result_row, telling
from jaxlm.intervals import Items
from jaxlm.model import LanguageModel
from jaxlm.prepare.letters import folded
from jaxlm.storage import fingerprint

_NO_SPACE_BESIDE = regex.compile(
    r"[\s\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u3000-\u30ff\uff00-\uff65]"
)


@dataclass(frozen=True)
class Question:
    context: str
    choices: tuple[str, ...]
    """Each as it follows the context, with any space before it."""
    answer: int
    group: str | None = None
    """Questions of a group are reported together."""
    article: str | None = None
    """Questions from one article, or about one passage, are not independent."""

    @property
    def solved(self) -> str:
        return self.context + self.choices[self.answer]

    @property
    def key(self) -> str:
        return _squeezed(self.solved).casefold()

    @property
    def cluster(self) -> Hashable:
        """Questions that differ only in their wrong choices or their typing are not independent."""
        return self.article or folded(self.key) or self.key


def without_repeats(questions: Iterable[Question]) -> list[Question]:
    """Each question of a group once, whatever its spacing and the order of its choices."""
    distinct: dict[Hashable, Question] = {}
    for each in questions:
        distinct.setdefault((each.key, frozenset(map(_squeezed, each.choices)), each.group), each)
    return list(distinct.values())


def _squeezed(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def after(context: str, text: str) -> str:
    """The text as it follows the context: after a space, unless there is one or the script has none."""
    joined = not (context and text) or _NO_SPACE_BESIDE.search(context[-1] + text[0])
    return text if joined or text[0] in ".,;:!?" else " " + text


@dataclass(frozen=True)
class ChoiceTask:
    name: str
    language: str | None
    questions: Sequence[Question]
    shots: Sequence[Question] = ()
    """The same before every question, so that they are computed once."""
    neutral_context: str | None = None
    """If set, a choice scores what the question's context gains over this one. Then fluency cannot win."""
    has_labels: bool = False
    """The choices are one-word labels, compared whole: per byte, the longest would win most questions."""
    is_pairs: bool = False
    """Scored as documents are: after the start token, and summed."""
    chat_form: ChatForm | None = None
    """If set, a model with a chat template gets the question as a turn, and the choices as replies."""

    @cached_property
    def fingerprint(self) -> str:
        questions = [list(map(astuple, each)) for each in (self.questions, self.shots)]
        form = self.chat_form and astuple(self.chat_form)
        return fingerprint([questions, self.neutral_context, self.has_labels, self.is_pairs, form])

    def texts(self) -> Iterator[str]:
        for question in self.questions:
            yield from (question.context + choice for choice in question.choices)
            if question.context:
                yield from (question.context, *telling(question.choices))
            if question.article and question.context.startswith(question.article):  # a passage
                yield question.article

    def item_texts(self) -> list[list[str]]:
        return [[each.solved, *telling([each.choices[each.answer]])] for each in self.questions]

    def keeping(self, is_kept: Sequence[bool]) -> Self:
        return replace(self, questions=list(compress(self.questions, is_kept)))

    def run(self, model: LanguageModel, window: int, journal: Journal) -> list[Row]:
        log_probs = self._log_probs(model, window, journal, None)
        scores = log_probs
        if self.neutral_context is not None:
            priors = self._log_probs(model, window, journal, self.neutral_context)
            scores = [
                [a - b for a, b in zip(*both, strict=True)] for both in zip(scores, priors, strict=True)
            ]
        scored = list(zip(self.questions, scores, strict=True))
        summed = [self._credit(question, each) for question, each in scored]
        per_byte = [self._credit(question, _per_byte(question, each)) for question, each in scored]
        credits = summed if self.is_pairs or self.has_labels else per_byte

        everything = self._row(model, credits, None) | {"log_probs": log_probs}
        if not self.is_pairs:
            everything["unnormalised"] = math.fsum(summed) / len(summed)
            everything["per_byte"] = math.fsum(per_byte) / len(per_byte)
        groups = list(dict.fromkeys(question.group for question in self.questions))
        return [everything, *(self._row(model, credits, each) for each in groups if each and len(groups) > 1)]

    def _log_probs(
        self, model: LanguageModel, window: int, journal: Journal, context: str | None
    ) -> list[list[float]]:
        start = document_start(model.tokenizer) if self.is_pairs else prompt_start(model)
        shots = "".join(shot.solved + "\n\n" for shot in self.shots)
        pairs: list[Pair] = []
        for question in self.questions:
            asked = question.context if context is None else context
            if self.chat_form and model.tokenizer.chat_template:
                turns = [text for s in self.shots for text in (s.context, s.choices[s.answer].lstrip())]
                solve = partial(self.chat_form.solved, model.tokenizer, *turns, asked)
                pairs += [solve(choice.lstrip()) for choice in question.choices]
            else:
                pairs += encode_choices(model.tokenizer, start, shots + asked, question.choices)
        found = (each.log_prob for each in score(model, pairs, window, journal))
        return [list(islice(found, len(question.choices))) for question in self.questions]

    def _credit(self, question: Question, scores: Sequence[float]) -> float:
        """A tie among choices earns what a guess among them would. In a pair, it is not likelier."""
        best = [index for index, each in enumerate(scores) if each == max(scores)]
        return float(best == [question.answer]) if self.is_pairs else (question.answer in best) / len(best)

    def _row(self, model: LanguageModel, credits: Sequence[float], group: str | None) -> Row:
        kept = [index for index, each in enumerate(self.questions) if group in (None, each.group)]
        questions = [self.questions[index] for index in kept]
        unit = "pairs" if self.is_pairs else "questions"
        items = Items([credits[i] for i in kept], [1] * len(kept), unit, self.fingerprint, is_share=True)
        items = items.grouped((each.cluster for each in questions), "articles")
        majority = None
        if len({frozenset(each.choices) for each in questions}) == 1 and not self.is_pairs:
            majority = max(Counter(each.choices[each.answer] for each in questions).values()) / len(kept)
        chance = math.fsum(1 / len(each.choices) for each in questions) / len(kept)
        return result_row(
            self.name,
            self.language,
            "accuracy",
            items,
            count=len(kept),
            chance=chance,
            majority=majority,
            group=group,
            shots=len(self.shots),
            lossy_documents=sum(_loses_text(model, question) for question in questions),
        )


def _per_byte(question: Question, scores: Sequence[float]) -> list[float]:
    sizes = (len(choice.removeprefix(" ").encode()) or 1 for choice in question.choices)
    return [each / size for each, size in zip(scores, sizes, strict=True)]


def _loses_text(model: LanguageModel, question: Question) -> bool:
    """Whether the tokenizer makes different choices the same."""
    encoded = {tuple(model.tokenizer.encode(choice)) for choice in question.choices}
    return len(encoded) < len(set(question.choices))
