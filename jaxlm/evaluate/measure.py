"""A run's measurements of one model. The base and the trained model go through the same call."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from jaxlm.evaluate.bits import score_examples, share_seen_of, text_row
from jaxlm.evaluate.chat_form import ChatForm, reply_end_ids
from jaxlm.evaluate.config import EvaluationConfig
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.log_probs import Reach, in_float32, size_of
from jaxlm.evaluate.replies import ReplyTest
from jaxlm.evaluate.seen import Seen, Trained, seen_in_training, trained_on
from jaxlm.evaluate.suite import Suite
from jaxlm.evaluate.task import Row
from jaxlm.evaluate.tasks import task_rows
from jaxlm.generate import GenerationConfig, generate
from jaxlm.generate.prefix import prompt_ids
from jaxlm.languages import find_language
from jaxlm.model import LanguageModel
from jaxlm.tokenizers import Tokenizer


def find_seen(suite: Suite, trained: Trained) -> Seen:
    """What a run and its ancestors trained on, of all that it scores."""
    return seen_in_training(suite.scored_texts(), [trained])[0]


def measure(
    model: LanguageModel,
    suite: Suite,
    seen: Seen,
    row_length: int,
    base_tokenizer: Tokenizer | None,
    generation: GenerationConfig,
    deterministic: bool = False,
) -> dict[str, Any]:
    """Score a model in float32, without what is `seen`. `base_tokenizer` is the one that the run extends."""
    assert suite.held_out is not None
    scorer = in_float32(model, size_of(suite.scored_texts()))
    context, tokenizer = suite.config.context, suite.held_out.tokenizer
    longest = min(context or row_length, model.config.context)

    def window(texts: Iterable[str]) -> int:
        return scoring_window(model, texts, context, row_length, tokenizer, base_tokenizer)

    scores = [
        {"corpus": corpus}
        | text_row(scorer, source, own, Reach(window(each.text for each in own), longest), seen, seen)
        for corpus, sources in suite.corpora.items()
        for source, own in sources.items()
    ]
    journal = Journal.of(scorer, suite.fingerprint()) if suite.tasks else Journal()
    asked = [
        replace(each, deterministic=deterministic) if isinstance(each, ReplyTest) else each
        for each in suite.tasks
    ]
    tasks = [
        {key: value for key, value in row.items() if key != "log_probs"}
        for task in asked
        for row in task_rows(scorer, task, window(task.texts()), journal, seen, seen)
    ]
    journal.discard()
    return {
        "premiums": suite.premiums(model.tokenizer),
        "scores": scores,
        "replies": list(_reply_scores(scorer, suite, seen, row_length)),
        "tasks": tasks,
        "samples": _samples(model, suite.config, generation, deterministic),
        "custom": {name: evaluation(model) for name, evaluation in suite.custom.items()},
        "unchecked": seen["unchecked"],
    }


def scoring_window(
    model: LanguageModel,
    texts: Iterable[str],
    context: int | None,
    row_length: int,
    tokenizer: Tokenizer,
    base_tokenizer: Tokenizer | None,
) -> int:
    """The sliding window in tokens. An expanded vocabulary must not win by reading more text at once."""
    window = min(context or row_length, model.config.context)
    if context or not base_tokenizer or model.tokenizer.vocab_size < tokenizer.vocab_size:
        return window
    listed = list(texts)
    theirs, ours = (sum(map(len, each.encode_batch(listed))) for each in (base_tokenizer, model.tokenizer))
    gain = max(1, round(8 * theirs / max(1, ours)) / 8)  # in eighths, so that tasks compile few shapes
    return max(2, round(window / gain))


def sample_prompts(model: LanguageModel, config: EvaluationConfig) -> list[list[int]]:
    """The ids of `config.prompts`. This needs no weights, so a run can refuse a prompt before it trains."""
    if not model.tokenizer.chat_template or config.chat_template is False:
        return [prompt_ids(model, prompt) for prompt in config.prompts]
    form = ChatForm(config.system, bool(config.thinking))
    chats = ([{"role": "user", "content": prompt}] for prompt in config.prompts)
    return [prompt_ids(model, form.prompt(model.tokenizer, chat)) for chat in chats]


def _samples(
    model: LanguageModel, config: EvaluationConfig, generation: GenerationConfig, deterministic: bool
) -> list[Row]:
    if not config.prompts:
        return []
    end_ids = reply_end_ids(model) if generation.end_ids is None else generation.end_ids
    prompts = sample_prompts(model, config)
    completions = generate(
        model, prompts, generation, end_ids=end_ids, deterministic=deterministic
    ).completions
    return [
        {"prompt": prompt, "text": each.text}
        for prompt, each in zip(config.prompts, completions, strict=True)
    ]


def _reply_scores(model: LanguageModel, suite: Suite, seen: Seen, row_length: int) -> Iterator[Row]:
    """Bits per byte of the held-out replies. A base that spells new tokens out gets a longer window."""
    assert suite.held_out is not None
    for name, chats in suite.held_out.chats_for(model.tokenizer).items():
        if not any(chat.text for chat in chats):
            continue
        growth = max(
            len(chat.sequences[0][0]) - len(stored.sequences[0][0])
            for chat, stored in zip(chats, suite.held_out.chats[name], strict=True)
        )
        window = min(row_length + growth, model.config.context)
        found = asdict(score_examples(model, name, chats, Reach(window, window), seen, "chats"))
        labels = {"corpus": "held-out replies", "language": name if find_language(name) == name else None}
        yield labels | found | {"trained_on": trained_on(share_seen_of(chats, seen), seen)}
