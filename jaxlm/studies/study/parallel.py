"""A study's parallel text: reading it, what it costs in tokens, and each model's scores on it."""

import functools
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import pairwise, permutations
from typing import Any

import regex

from jaxlm.corpus import ParallelCorpus, language_code, load_parallel
from jaxlm.errors import UserError
from jaxlm.evaluate import bits_per_byte, run_task
from jaxlm.evaluate.choices import ChoiceTask, Question
from jaxlm.evaluate.task import spread
from jaxlm.fertility import FertilityConfig, measure_fertility
from jaxlm.model.cache import cache_bytes_per_token
from jaxlm.prepare import holds_test_text, trained_shares
from jaxlm.run.folder import RunFolder
from jaxlm.run.loading import load
from jaxlm.run.measure import scoring_window
from jaxlm.run.plan import Plan
from jaxlm.studies.study.arms import Arm, one_for_each_store
from jaxlm.studies.study.config import StudyConfig

PARALLEL, WORD_ORDER = "parallel", "word order"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = regex.compile(rf"(?V1)(?=[[{_UNSPACED}]&&\p{{L}}])\X|[[\p{{L}}\p{{M}}]--[{_UNSPACED}]]+")
"""A word, or in a script without spaces a character with its marks."""


def read_parallel(study: StudyConfig) -> ParallelCorpus:
    """The documents of the parallel corpus that the study measures, in every language that it may."""
    corpus = load_parallel(study.parallel, study.languages or None, reference=study.reference)
    chosen = set(spread(list(dict.fromkeys(corpus.document_ids)), study.documents))
    kept = [line for line, name in enumerate(corpus.document_ids) if name in chosen]
    lines = {language: [corpus.lines[language][line] for line in kept] for language in corpus.lines}
    return replace(corpus, lines=lines, document_ids=[corpus.document_ids[line] for line in kept])


def in_measured_languages(corpus: ParallelCorpus, study: StudyConfig, plan: Plan) -> ParallelCorpus:
    wanted = {language_code(study.reference), *(corpus.lines if study.languages else plan.store.train)}
    languages = sorted(wanted & set(corpus.lines))
    if len(languages) < 2:
        raise UserError(
            f"{study.parallel} has fewer than two of the corpus's languages ({', '.join(plan.store.train)}). "
            "Name files for their languages, or set study.languages."
        )
    return replace(corpus, lines={language: corpus.lines[language] for language in languages})


def sentences(corpus: ParallelCorpus) -> list[str]:
    return [line for lines in corpus.lines.values() for line in lines]


def learnt_from(arm: Arm, parallel: ParallelCorpus) -> bool:
    """Whether the model or its tokenizer saw this text, as it may have if the test text changed later."""
    plan, texts = arm.plan, sentences(parallel)
    if any(trained_shares(plan.store, plan.tokenizer, texts)):
        return True
    tokenizer = plan.config.tokenizer
    if arm.held_back_all or not (tokenizer and tokenizer.is_parity_aware):
        return False
    name = "flores200:dev" if tokenizer.balance_on in (None, "flores200") else str(tokenizer.balance_on)
    return any(map(holds_test_text(texts), sentences(load_parallel(name))))


def require_round_trip(arms: Sequence[Arm], parallel: ParallelCorpus) -> None:
    """Refuse a lossy tokenizer. A base's may compose characters (NFC), if every arm of its size does."""
    composed = {arm.plan.store.fingerprint: _composed(arm, parallel) for arm in one_for_each_store(arms)}
    for arm, other in permutations(arms, 2):
        language = composed[arm.plan.store.fingerprint]
        if language and arm.size.name == other.size.name and not composed[other.plan.store.fingerprint]:
            raise UserError(
                f"The tokenizer of {arm.name} composes characters in {language} and that of {other.name} "
                "does not, so their bits would be for different text. Normalise the text to NFC."
            )


def _composed(arm: Arm, parallel: ParallelCorpus) -> str | None:
    """A language whose test text the arm's base turns to NFC. Any other loss is refused."""
    tokenizer, store, composed = arm.plan.tokenizer, arm.plan.store, None
    texts = [(name, parallel.documents(name)) for name in parallel.lines]
    texts += [
        (name, store.validation_texts(name)) for name, each in store.validation.items() if each.scored is None
    ]
    for language, documents in texts:
        for text, back in zip(
            documents, map(tokenizer.decode, tokenizer.encode_batch(documents)), strict=True
        ):
            if back == text:
                continue
            if not (arm.plan.config.base and back == unicodedata.normalize("NFC", text)):
                raise UserError(
                    f"The tokenizer {arm.name} loses text in {language}, so its bits would be for other "
                    "text. Use one that round-trips, such as a byte-level BPE without a normaliser."
                )
            composed = language
    return composed


def count_tokens(arm: Arm, parallel: ParallelCorpus) -> list[dict[str, Any]]:
    """Each language's cost in tokens and cache."""
    config = FertilityConfig(reference=arm.size.study.reference)
    bytes_per_token = cache_bytes_per_token(arm.plan.config.model)
    return [
        {
            "tokenizer": arm.name,
            "language": row.language,
            "language_name": row.language_name,
            "premium": row.premium,
            "tokens_per_sentence": row.tokens / row.lines,
            "kv_bytes_per_sentence": bytes_per_token * row.tokens / row.lines,
        }
        for row in measure_fertility(parallel, {arm.name: arm.plan.tokenizer}, config).rows
    ]


def order_pairs(parallel: ParallelCorpus, count: int) -> list[ChoiceTask]:
    """Minimal pairs of a sentence and itself with two words swapped, which even tiny models can tell."""
    tasks = []
    for language, lines in parallel.lines.items():
        questions = [
            Question("", (line, swapped), 0, None, article)
            for line, article in zip(lines, parallel.document_ids, strict=True)
            if count and (swapped := swap_words(line))
        ]
        if questions:
            tasks.append(ChoiceTask(WORD_ORDER, language, spread(questions, count), is_pairs=True))
    return tasks


def swap_words(line: str) -> str | None:
    """Swap two different neighbouring words near the middle, and never the first, with its capital."""
    words = list(_WORD.finditer(line))[1:]
    neighbours = [
        (left, right)
        for left, right in pairwise(words)
        if left[0] != right[0] and line[left.end() : right.start()] in ("", " ")
    ]
    if not neighbours:
        return None
    left, right = neighbours[len(neighbours) // 2]
    return line[: left.start()] + right[0] + line[left.end() : right.start()] + left[0] + line[right.end() :]


def stored_scores(folder: RunFolder, arm: Arm, parallel: ParallelCorpus) -> dict[str, Any] | None:
    """The run's stored scores, if they were measured as the study now asks."""
    stored = folder.read_measurement(PARALLEL)
    return stored if stored and stored.get("measured_with") == _measured_with(arm, parallel) else None


def score_parallel(folder: RunFolder, arm: Arm, parallel: ParallelCorpus, with_pairs: bool) -> dict[str, Any]:
    if stored := stored_scores(folder, arm, parallel):
        return stored
    model = load(str(folder), dtype="float32", trust_code=True)
    texts = {language: parallel.documents(language) for language in parallel.lines}
    window = functools.partial(scoring_window, arm.plan, model)
    rows = [bits_per_byte(model, {name: each}, window(each))[0] for name, each in texts.items()]
    pairs = order_pairs(parallel, arm.size.study.order_pairs if with_pairs else 0)
    tasks = [
        row | {"log_probs": None} for task in pairs for row in run_task(model, task, window(task.texts()))
    ]
    stored = {
        "measured_with": _measured_with(arm, parallel),
        "scores": list(map(asdict, rows)),
        "tasks": tasks,
    }
    folder.write_result(stored, PARALLEL)
    return stored


def _measured_with(arm: Arm, parallel: ParallelCorpus) -> list[Any]:
    config = arm.plan.config
    return [parallel.fingerprint, config.evaluate.context or config.row_length, arm.size.study.order_pairs]
