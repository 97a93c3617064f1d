"""Chats of one prompt and one reply, which a run makes for itself, and their tokens."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from jaxlm.errors import UserError
from jaxlm.evaluate.chat_form import ChatForm, reply_end_ids
from jaxlm.generate import GenerationConfig, generate
from jaxlm.generate.completion import Completion
from jaxlm.generate.prefix import shared_length
from jaxlm.model import LanguageModel
from jaxlm.tokenizers import Tokenizer
from jaxlm.tokenizers.chat import terminator_ids
from jaxlm.tokenizers.chat_bare import has_bare_template
from jaxlm.tokenizers.chat_replies import OPEN

FORM = ChatForm()


class Exchange(NamedTuple):
    prompt: str
    reply: str
    ends: bool = True
    """False if a limit on its length cut the reply off."""


def is_chat_model(model: LanguageModel) -> bool:
    """Whether it answers at once and stops. Many base models come with a template, but never learnt it."""
    if not model.tokenizer.chat_template or has_bare_template(model.tokenizer):
        return False
    with suppress(UserError):
        return terminator_ids(model.tokenizer)[0] in model.end_ids and not always_reasons(model.tokenizer)
    return False


def always_reasons(tokenizer: Tokenizer) -> bool:
    """Whether the template opens a thought before every reply. A short sample then holds no answer."""
    return tokenizer.decode(prompt_ids(tokenizer, "?")).rstrip().endswith(OPEN)


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    return FORM.prompt(tokenizer, [{"role": "user", "content": prompt}])


def around_prompt(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the template writes before the user's words, and between those and the reply."""
    return _shared_edges(prompt_ids(tokenizer, "a"), prompt_ids(tokenizer, "b"))


def around_reply(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the model must write before its words, and after them, up to and with the terminator."""
    opening, closing = _shared_edges(*(FORM.solved(tokenizer, "?", reply)[1] for reply in "ab"))
    return opening, closing + terminator_ids(tokenizer)[:1]


def _shared_edges(one: Sequence[int], other: Sequence[int]) -> tuple[list[int], list[int]]:
    opening, closing = shared_length(one, other), shared_length(one[::-1], other[::-1])
    return list(one[:opening]), list(one[len(one) - closing :])


def reply_to(
    model: LanguageModel, prompts: Sequence[str], settings: GenerationConfig, deterministic: bool
) -> list[Exchange]:
    """The model's words, without the layout round them. A prompt that fills the context gets one token."""
    tokenizer = model.tokenizer
    ids = [prompt_ids(tokenizer, prompt)[-model.config.context :] for prompt in prompts]
    done = generate(model, ids, settings, end_ids=reply_end_ids(model), deterministic=deterministic)
    before, after = around_reply(tokenizer)
    opening, closing = tokenizer.decode(before), tokenizer.decode(after[:-1])
    return [
        Exchange(prompt, text.removeprefix(opening).removesuffix(closing), ends)
        for prompt, (text, ends) in zip(prompts, map(whole_text, done.completions), strict=True)
    ]


def whole_text(completion: Completion) -> tuple[str, bool]:
    """A sample up to any broken bytes, which would be learnt as U+FFFD, and whether the model ended it."""
    text = completion.text.partition("\ufffd")[0]
    return text, completion.finish_reason == "end" and text == completion.text


def encoded(tokenizer: Tokenizer, exchanges: Iterable[Exchange]) -> Iterator[tuple[list[int], list[int]]]:
    """The ids before each reply, and the reply's own. An exchange that the template refuses is left out."""
    _, closing = around_reply(tokenizer)
    for prompt, reply, ends in exchanges:
        with suppress(UserError):
            read, written = FORM.solved(tokenizer, prompt, reply)
            whole = written + closing[-1:]
            yield read, whole if ends else whole[: -len(closing)]
