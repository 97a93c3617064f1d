"""Synthetic chats in the corpus's languages, so that a chat model meets them inside its template.

A model that can reply in a language writes that language's chats. Otherwise they are made of the corpus's
own sentences, which teach it to stay in the language and on the subject, and to stop, but not to be right.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlm.adapt.chat_writer import ChatWriter
from jaxlm.adapt.exchanges import Exchange, always_reasons, around_prompt, around_reply, encoded
from jaxlm.adapt.faults import with_faults
from jaxlm.adapt.sentence_pairs import related_sentences, sample_sentences
from jaxlm.corpus import Identifier
from jaxlm.data import TokenizedDocuments
from jaxlm.errors import UserError
from jaxlm.evaluate.sources import in_language
from jaxlm.languages import language_name
from jaxlm.model import LanguageModel
from jaxlm.prepare import holds_test_text
from jaxlm.progress import console, progress_bar, stage
from jaxlm.tokenizers import Tokenizer
from jaxlm.train.context import RunContext

SYNTHETIC = "synthetic"
"""The name of the chats in the mixture, and of their file in the run."""
CORPUS = "the corpus"
FLUENT_SHARE = 2 / 3
"""A model may write a language's chats if this share of its replies in it are sound."""
FEWEST_TOKENS = 500
"""A language that would draw fewer gets no chats, unless it is the largest."""
MOST_EPOCHS = 4
"""Read more often, chats are learnt by heart."""

Weighted = tuple[list[int], list[float]]
"""Ids, and the weight of each as a label."""


def synthetic_sources(run: RunContext, test_texts: Callable[[], list[str]]) -> dict[str, TokenizedDocuments]:
    """The chats' tokens. Their text stays in the run, for the user to read."""
    if not run.config.synthetic.share:
        return {}
    made_from = {"store": run.store.fingerprint, "writer": run.config.synthetic.writer}
    stored = run.cached.get(
        SYNTHETIC, lambda: write_chats(run, test_texts()), lambda: made_from, inherit=True
    )
    random, sequences, size = np.random.default_rng(run.config.train.seed), list[Weighted](), 0
    for language in stored["languages"]:
        chats = [Exchange(**each) for each in language["chats"]]
        size += sum(len((each.prompt + each.reply).encode()) for each in chats)
        if language["written_by"] == CORPUS:
            sequences += corpus_sequences(run.tokenizer, chats, random)
        else:
            sequences += _written_sequences(run.tokenizer, chats)
    fitting = [each for each in sequences if len(each[0]) <= run.config.row_length + 1]
    for note in _notes(run, stored, len(sequences), fitting):
        console.print(note)
    if not fitting:
        return {}
    return {SYNTHETIC: replace(TokenizedDocuments.from_lists(*zip(*fitting, strict=True)), text_bytes=size)}


@stage("Writing chats")
def write_chats(run: RunContext, test_texts: list[str]) -> dict[str, Any]:
    """Chats for each source of raw text, as many as its share of the run will draw."""
    config, budget, is_test_text = run.config, _budget(run), holds_test_text(test_texts)
    model = run.load(config.synthetic.writer) if config.synthetic.writer else run.base()
    if always_reasons(model.tokenizer):
        raise UserError(
            f"{config.synthetic.writer or config.base} reasons before every reply, so it cannot write short "
            "chats. Name another synthetic.writer, with another --out."
        )
    texts = [each for each in run.mixture.shares(1) if run.store.train[each.source].scored is None]
    largest, languages = max(each.share for each in texts), []
    for text in (each for each in texts if each.share == largest or each.share * budget >= FEWEST_TOKENS):
        tokens = round(text.share * budget)
        author, chats = _chats_of(run, model, text.source, tokens)
        unseen = (chat for chat in chats if not is_test_text(f"{chat.prompt}\n{chat.reply}"))
        kept = [chat._asdict() for chat in _first_tokens(unseen, run.tokenizer, tokens)]
        languages.append({"language": text.source, "written_by": author, "chats": kept})
    return {"languages": languages}


def authors(stored: dict[str, Any] | None) -> dict[str, str]:
    """Who wrote each language's chats in a run's `synthetic.json`, for those that got any."""
    languages = stored["languages"] if stored else []
    return {each["language"]: each["written_by"] for each in languages if each["chats"]}


def corpus_sequences(
    tokenizer: Tokenizer, chats: Iterable[Exchange], random: np.random.Generator
) -> Iterator[Weighted]:
    """Chats of the corpus's sentences. The prompt is scored too, as the text that it is."""
    opening, closing = map(len, around_prompt(tokenizer))
    before, after = around_reply(tokenizer)
    for read, written in encoded(tokenizer, chats):
        prompt = read[opening : len(read) - closing]
        reply, weights = with_faults(tokenizer, prompt, written[len(before) : -len(after)], random)
        asked = [float(opening < place < opening + len(prompt)) for place in range(len(read))]
        yield read + before + reply + after, asked + [1.0] * len(before) + weights + [1.0] * len(after)


def _budget(run: RunContext) -> float:
    """The tokens of chats that the run will draw."""
    return run.config.synthetic.share * run.config.drawn_tokens


def _notes(run: RunContext, stored: dict[str, Any], made: int, fitting: list[Weighted]) -> Iterator[str]:
    paired = [name for name, author in authors(stored).items() if author == CORPUS]
    if paired and fitting:
        yield (
            f"Note: the base is not fluent in {', '.join(map(language_name, paired))}, so its chats are "
            "paired sentences. They teach no answers, and train against the faults that the measures of "
            "replies count."
        )
    tokens = sum(len(ids) for ids, _ in fitting)
    if 2 * len(fitting) < made:
        yield (
            f"Warning: {made - len(fitting):,} of {made:,} synthetic chats are longer than data.length, and "
            "are left out. Raise it."
        )
    elif not fitting:
        yield "Warning: the text gave no synthetic chats, so replies may not improve. Give more sentences."
    elif _budget(run) > MOST_EPOCHS * tokens:
        yield (
            f"Warning: the text gave only {len(fitting):,} synthetic chat(s), each to be read "
            f"{_budget(run) / tokens:,.0f} times. Give more text, or lower synthetic.share."
        )


def _written_sequences(tokenizer: Tokenizer, chats: Iterable[Exchange]) -> Iterator[Weighted]:
    for read, written in encoded(tokenizer, chats):
        yield read + written, [0.0] * len(read) + [1.0] * len(written)


def _chats_of(
    run: RunContext, model: LanguageModel, source: str, tokens: int
) -> tuple[str, Iterator[Exchange]]:
    """Who writes a source's chats, and the chats."""
    train, named = run.config.train, run.config.synthetic.writer
    sentences = sample_sentences(run.store.train[source], run.tokenizer, train.seed)
    if not sentences:
        return CORPUS, iter(())
    language = in_language(sentences, source, Identifier())[0].language  # a source may be named after a file
    writer = ChatWriter(model, language, sentences, train.deterministic)
    fluency = writer.fluency()
    if fluency >= FLUENT_SHARE:
        return named or "the base", writer.chats(tokens)
    if named:
        raise UserError(
            f"{named} cannot write chats in {language_name(language)}: {1 - fluency:.0%} of its replies are "
            "in another language, loop or echo. Name another synthetic.writer, or none, with another --out."
        )
    return CORPUS, related_sentences(sentences, run.tokenizer)


def _first_tokens(chats: Iterable[Exchange], tokenizer: Tokenizer, tokens: int) -> Iterator[Exchange]:
    template = sum(map(len, around_prompt(tokenizer)))
    with progress_bar("Writing", tokens) as advance:
        for chat in chats:
            yield chat
            size = template + len(tokenizer.encode(chat.prompt + chat.reply))
            advance(size)
            tokens -= size
            if tokens <= 0:
                return
