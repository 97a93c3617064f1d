"""Tasks made from any parallel corpus: choosing a translation or the next sentence, and translating."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import compress
from typing import NamedTuple, Self

from jaxlm.corpus import language_label, language_name, load_parallel
from jaxlm.errors import UserError
from jaxlm.evaluate.choices import ChoiceTask, Question, after
from jaxlm.evaluate.config import EvaluationConfig
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.task import Row, choose_languages, result_row, spread
from jaxlm.generate import generate, remember
from jaxlm.intervals import Items
from jaxlm.model import LanguageModel
from jaxlm.progress import progress_bar
from jaxlm.storage import fingerprint

CHOICES = 4
TRANSLATION_SHOTS = 5
SENTENCES_AT_ONCE = 8


class Line(NamedTuple):
    context: str
    text: str
    """As it follows the context."""
    article: str


def true_translation(corpus: str, config: EvaluationConfig, encoding: str) -> list[ChoiceTask]:
    name = f"true-translation:{corpus}"
    return [
        _choice_task(name, language, lines, config, f"{language_name(language)}:")
        for language, lines in _translations(corpus, config, encoding).items()
    ]


def next_sentence(corpus: str, config: EvaluationConfig, encoding: str) -> list[ChoiceTask]:
    name, parallel = (
        f"next-sentence:{corpus}",
        load_parallel(corpus, config.languages or None, encoding),
    )
    articles, tasks = parallel.document_ids, []
    for language, texts in parallel.lines.items():
        # A corpus that names no articles has one for each line, and may still be running text.
        unnamed = len(set(articles)) == len(articles)
        lines = [
            Line(texts[index - 1], after(texts[index - 1], texts[index]), articles[index])
            for index in range(1, len(texts), 1 + unnamed)
            if (unnamed or articles[index - 1] == articles[index]) and texts[index - 1] and texts[index]
        ]
        tasks.append(_choice_task(name, language, lines, config, ""))
    return tasks


def translate(corpus: str, config: EvaluationConfig, encoding: str) -> list["TranslationTask"]:
    name, shots = f"translate:{corpus}", TRANSLATION_SHOTS if config.shots is None else config.shots
    return [
        TranslationTask(name, language, *_split(name, lines, shots, config.limit))
        for language, lines in _translations(corpus, config, encoding).items()
    ]


def _translations(corpus: str, config: EvaluationConfig, encoding: str) -> dict[str, list[Line]]:
    parallel = load_parallel(
        corpus, config.languages or None, encoding, reference=language_label(config.source_language)
    )
    (source,) = choose_languages(corpus, [config.source_language], list(parallel.lines))
    if len(parallel.lines) < 2:
        raise UserError(f"There is no language to translate {source} into. Name another in the languages.")
    return {
        language: [
            Line(f"{language_name(source)}: {original}\n{language_name(language)}:", f" {text}", article)
            for original, text, article in zip(
                parallel.lines[source], texts, parallel.document_ids, strict=True
            )
            if original.strip() and text.strip()
        ]
        for language, texts in parallel.lines.items()
        if language != source
    }


def _split(name: str, lines: Sequence[Line], shots: int, limit: int | None) -> tuple[list[Line], list[Line]]:
    """The lines to ask, and the last ones as shots. No article is on both sides, if there are others."""
    lines = list({(line.context, line.text): line for line in lines}.values())  # a repeat counts once
    shown, rest = list(lines[len(lines) - shots :]), lines[: max(0, len(lines) - shots)]
    articles = {line.article for line in shown}
    asked = [line for line in rest if line.article not in articles] or rest
    if not asked:
        raise UserError(f"{name} has {len(lines)} lines to use, and {shots} shots. Give more lines.")
    return spread(asked, limit), shown


def _choice_task(
    name: str, language: str, lines: Sequence[Line], config: EvaluationConfig, neutral_context: str
) -> ChoiceTask:
    asked, shown = _split(name, lines, config.shots or 0, config.limit)
    # Rivals are other questions' answers, so that no sentence is right more often than wrong by design.
    pool = asked if len(asked) >= 2 * CHOICES else _split(name, lines, config.shots or 0, None)[0]
    pool = sorted(
        {line.text.strip(): line for line in pool}.values(), key=lambda line: len(line.text.encode())
    )
    if len(pool) < CHOICES:
        raise UserError(f"{name} has too few different lines of {language} to choose among. Give more.")
    ranks = {line.text.strip(): rank for rank, line in enumerate(pool)}
    questions = []
    for line in asked:
        rank = ranks[line.text.strip()]
        near = [each for each in range(max(0, rank - 20), min(len(pool), rank + 21)) if each != rank]
        near.sort(key=lambda each: (pool[each].article == line.article, abs(each - rank)))
        space = " " * line.text.startswith(" ")
        choices = sorted([line.text, *(space + pool[each].text.strip() for each in near[: CHOICES - 1])])
        questions.append(Question(line.context, tuple(choices), choices.index(line.text), None, line.article))
    shots = [Question(line.context, (line.text,), 0) for line in shown]
    return ChoiceTask(name, language, questions, shots, neutral_context)


def _original(line: Line) -> str:
    return line.context.partition(": ")[2].rpartition("\n")[0]


@dataclass(frozen=True)
class TranslationTask:
    """Greedy translation up to the end of the line, scored by sacrebleu's chrF over the whole corpus."""

    name: str
    language: str
    lines: Sequence[Line]
    shots: Sequence[Line]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([self.lines, self.shots])

    def texts(self) -> Iterator[str]:
        for line in self.lines:
            yield from (_original(line), line.text)

    def item_texts(self) -> list[list[str]]:
        return [[line.text] for line in self.lines]

    def keeping(self, is_kept: Sequence[bool]) -> Self:
        return replace(self, lines=list(compress(self.lines, is_kept)))

    def run(self, model: LanguageModel, window: int, journal: Journal) -> list[Row]:
        from sacrebleu.metrics import CHRF  # slow to import

        outputs, cut = self._translate(model, window, journal)
        references = [line.text.strip() for line in self.lines]

        def chrf(texts: Sequence[str], indices: Sequence[int]) -> float:
            return CHRF().corpus_score([texts[i] for i in indices], [[references[i] for i in indices]]).score

        articles = [line.article for line in self.lines]
        items = Items.of_statistic(lambda indices: chrf(outputs, indices), articles, self.fingerprint)
        # A wrong sentence shares characters with the reference, and so does a copy of the original.
        half = len(references) // 2
        guesses = references[half:] + references[:half], list(map(_original, self.lines))
        chance = max(chrf(texts, range(len(texts))) for texts in guesses) if half else None
        details: Row = {"shots": len(self.shots), "cut_prompts": cut, "outputs": outputs}
        return [
            result_row(self.name, self.language, "chrF", items, count=len(outputs), chance=chance, **details)
        ]

    def _translate(self, model: LanguageModel, window: int, journal: Journal) -> tuple[list[str], int]:
        """The translations, and how many prompts lost their start to the window."""
        shots = "".join(f"{line.context}{line.text}\n\n" for line in self.shots)
        prefix = cache(lambda: remember(model, model.encode_prompt(shots)[:window]))
        lengths = [len(model.tokenizer.encode(line.text)) for line in self.lines]
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        outputs, cut = [""] * len(order), 0

        def complete(prompts: list[list[int]], most: int) -> list[str]:
            done = generate(model, prompts, prefix=prefix(), max_new_tokens=most, stop="\n", context=window)
            return [completion.text.strip() for completion in done.completions]

        with progress_bar("Translating", len(order)) as advance:
            for first in range(0, len(order), SENTENCES_AT_ONCE):
                batch = order[first : first + SENTENCES_AT_ONCE]
                most = min(2 * lengths[batch[-1]], max(1, window // 2))
                prompts = [model.encode_prompt(shots + self.lines[index].context) for index in batch]
                cut += sum(len(prompt) > window - most for prompt in prompts)
                prompts = [prompt[most - window :] for prompt in prompts]
                texts = journal.once([prompts, most], partial(complete, prompts, most))
                for index, text in zip(batch, texts, strict=True):
                    outputs[index] = text
                advance(len(batch))
        return outputs, cut
