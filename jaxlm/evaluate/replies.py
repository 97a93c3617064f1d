"""Measures of a model's greedy replies, by language. Without a chat template it continues the prompts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from jaxlm.corpus import Identifier
from jaxlm.errors import UserError
from jaxlm.evaluate.chat_form import ChatForm, reply_end_ids
from jaxlm.evaluate.config import EvaluationConfig
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.reply_checks import belonging, echoes, in_language, loops, mainland_terms
from jaxlm.evaluate.reply_prompts import (
    Prompt,
    english_prompts,
    held_out_prompts,
    read_prompts,
    with_languages,
)
from jaxlm.evaluate.task import Row, choose_languages, result_row, spread
from jaxlm.generate import generate
from jaxlm.intervals import Items
from jaxlm.model import LanguageModel
from jaxlm.prepare import TokenStore
from jaxlm.progress import track
from jaxlm.storage import fingerprint
from jaxlm.tokenizers import Tokenizer
from jaxlm.tokenizers.chat_replies import CLOSE

TASK = "replies"
REPLY_TOKENS, RUN_REPLY_TOKENS = 256, 96
LARGEST_BATCH = 64
MOST_PROMPTS = 20_000
TAIWAN = "zho_Hant"
FAULTS = ("loops", "echoes", "mainland_wording")
"""The metrics of which less is better."""


class Reply(NamedTuple):
    text: str
    ends: bool = True
    """Whether the model ended it, and not the limit on its length."""


@dataclass(frozen=True)
class ReplyTest:
    """The task of replying to prompts."""

    prompts: Mapping[str, Sequence[Prompt]]
    """By language."""
    max_tokens: int = REPLY_TOKENS
    form: ChatForm | None = field(default_factory=ChatForm)
    """None to continue the prompts, even with a template."""
    identifier: Identifier = field(default_factory=Identifier)
    deterministic: bool = False

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([list(self.prompts.items()), self.max_tokens, self.form and astuple(self.form)])

    def texts(self) -> Iterator[str]:
        return (prompt.text for prompts in self.prompts.values() for prompt in prompts)

    def run(self, model: LanguageModel, window: int, journal: Journal) -> list[Row]:
        ids = [self._ids(model, prompt) for prompts in self.prompts.values() for prompt in prompts]
        replies = _generate(model, ids, self.max_tokens, journal, self.deterministic)
        details = {"form": "chat" if self.form and model.tokenizer.chat_template else "continuation"}
        rows = []
        for language, prompts in self.prompts.items():
            own, replies = replies[: len(prompts)], replies[len(prompts) :]
            texts = [prompt.text for prompt in prompts]
            rows += measure_replies(own, texts, language, self.identifier, self.fingerprint)
        return [row | details | {"max_tokens": self.max_tokens} for row in rows]

    def _ids(self, model: LanguageModel, prompt: Prompt) -> list[int]:
        if self.form and model.tokenizer.chat_template:
            ids = self.form.prompt(model.tokenizer, prompt.messages)
        else:
            ids = model.encode_prompt("\n".join(turn["content"] for turn in prompt.messages))
        if len(ids) >= model.config.context:
            raise UserError(
                f"The prompt {prompt.text[:40]!r} has {len(ids):,} tokens, and leaves no room for a reply "
                f"in a context of {model.config.context:,}. Shorten or remove it."
            )
        return ids


def measure_replies(
    replies: Sequence[Reply],
    prompts: Sequence[str],
    language: str,
    identifier: Identifier | None = None,
    method: str = "",
) -> list[Row]:
    """A row for each metric of one language's replies. The first, `good`, holds the replies themselves.

    Rows can be paired with others of the same prompts and `method`.
    """
    texts = [reply.text for reply in replies]
    pairs = list(zip(texts, prompts, strict=True))
    checks = {
        "right_language": in_language(texts, prompts, language, identifier or Identifier()),
        "ends": [reply.ends for reply in replies],
        "loops": [loops(text) for text in texts],
        "echoes": [echoes(*pair) for pair in pairs],
    }
    names = ("wrong language", "cut off", "loops", "echoes")
    faults = [
        [name for name, metric in zip(names, checks, strict=True) if checks[metric][i] == (metric in FAULTS)]
        for i in range(len(texts))
    ]
    scores: dict[str, Sequence[float]] = {"good": [not own for own in faults], **checks}
    if len(prompts) > 1:
        scores["belongs"] = belonging(texts, prompts)
    if language == TAIWAN:
        terms = [mainland_terms(*pair) for pair in pairs]
        scores["mainland_wording"] = [bool(own) for own in terms]
        for own, words in zip(faults, terms, strict=True):
            own += [f"mainland wording: {', '.join(words)}"] * bool(words)

    def row(metric: str, values: Sequence[float]) -> Row:
        totals, data = list(map(float, values)), fingerprint([prompts, method])
        items = Items(totals, [1] * len(totals), "prompts", data, metric not in FAULTS, is_share=True)
        chance = 0.5 if metric == "belongs" else None
        return result_row(TASK, language, metric, items, count=len(totals), chance=chance)

    rows = [row(*each) for each in scores.items()]
    rows[0]["outputs"] = [
        {"prompt": prompt, "reply": text, "faults": own}
        for (text, prompt), own in zip(pairs, faults, strict=True)
    ]
    return rows


def read_reply_test(config: EvaluationConfig, encoding: str = "utf-8") -> ReplyTest:
    """The test on the prompts of `config.replies`."""
    prompts = [prompt for path in config.replies or () for prompt in read_prompts(path, encoding)]
    by_language = _by_language(prompts, Identifier())
    chosen = choose_languages("The file of prompts", config.languages, list(by_language))
    kept = {language: spread(by_language[language], config.limit) for language in chosen}
    if sum(map(len, kept.values())) > MOST_PROMPTS:
        raise UserError(f"There are over {MOST_PROMPTS:,} prompts to reply to. Take fewer, with --limit.")
    return ReplyTest(kept, config.reply_tokens or REPLY_TOKENS, _form(config))


def run_reply_test(
    config: EvaluationConfig,
    given: ReplyTest | None,
    store: TokenStore,
    tokenizers: Sequence[Tokenizer],
    context: int,
    identifier: Identifier,
) -> ReplyTest:
    """A run's test: on the `given` prompts or on held-out ones, and on English ones to show forgetting.

    `tokenizers` are the run's and then the base's. Prompts that the user did not give never fail a run:
    one that a template refuses, or that would take over half of the `context`, is left out.
    """
    form = _form(config) or ChatForm()

    def fits(prompt: Prompt) -> bool:
        try:
            return all(len(form.prompt(each, prompt.messages)) <= context // 2 for each in tokenizers)
        except UserError:
            return False

    asked = [prompt for own in given.prompts.values() for prompt in own] if given else []
    made = english_prompts() if given else [*held_out_prompts(store, tokenizers[0]), *english_prompts()]
    prompts = _by_language([*asked, *filter(fits, made)], identifier)
    return ReplyTest(prompts, config.reply_tokens or RUN_REPLY_TOKENS, _form(config), identifier)


def _form(config: EvaluationConfig) -> ChatForm | None:
    return None if config.chat_template is False else ChatForm(config.system, bool(config.thinking))


def _by_language(prompts: Iterable[Prompt], identifier: Identifier) -> dict[str, list[Prompt]]:
    """Without copies, whose greedy replies would be the same and would narrow the intervals."""
    distinct = {fingerprint(prompt): prompt for prompt in prompts}
    by_language = defaultdict(list)
    for prompt in with_languages(list(distinct.values()), identifier):
        by_language[prompt.language].append(prompt)
    return dict(by_language)


def _generate(
    model: LanguageModel, prompts: list[list[int]], max_tokens: int, journal: Journal, deterministic: bool
) -> list[Reply]:
    """In batches of one size, so that they share their compilations."""
    ends = reply_end_ids(model)

    def reply_to(batch: list[list[int]]) -> list[Reply]:
        done = generate(model, batch, max_new_tokens=max_tokens, end_ids=ends, deterministic=deterministic)
        return [
            Reply(each.text.rpartition(CLOSE)[2].strip(), each.finish_reason == "end")
            for each in done.completions
        ]

    count = math.ceil(len(prompts) / LARGEST_BATCH)
    size, replies = math.ceil(len(prompts) / max(count, 1)), []
    for number in track(range(count), "Replying", count):
        batch = (prompts[number * size :] + prompts)[:size]
        found = journal.once([TASK, batch, max_tokens], partial(reply_to, batch))
        replies += [Reply(*each) for each in found]
    return replies[: len(prompts)]
