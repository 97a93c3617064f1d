"""`[chat]`: give a tokenizer another model's chat template, and defaults for its variables."""

import copy
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import Field
from tokenizers import AddedToken

from jaxlm.config import Config
from jaxlm.errors import UserError
from jaxlm.tokenizers.chat_jinja import require_syntax, with_defaults
from jaxlm.tokenizers.chat_template import PLAIN_TEMPLATE, Context, Template
from jaxlm.tokenizers.chat_tokens import CONTROL_SPELLING
from jaxlm.tokenizers.hugging_face import NAMED_TEMPLATES, HuggingFaceTokenizer
from jaxlm.tokenizers.load import load_tokenizer
from jaxlm.tokenizers.protocol import Tokenizer


class ChatConfig(Config):
    """How chats are laid out. Both settings become part of the run's tokenizer, and so of its export."""

    template: str | None = None
    """A template to borrow: a model that has one, or a `.jinja` file. The base's own if unset."""
    variables: dict[str, bool | int | float | str | list[str]] = Field(default_factory=dict)
    """Values for the template's variables, such as `enable_thinking`. A record's own come first."""

    @classmethod
    def from_options(cls, template: str | None, variables: Sequence[str] | None) -> Self:
        """Each variable is `NAME=VALUE`, where the value is JSON or else text."""
        values: dict[str, Any] = {}
        for name, found, value in (variable.partition("=") for variable in variables or ()):
            if not found:
                raise UserError(f"The variable {name} has no value. Write it like enable_thinking=false.")
            values[name] = value
            with suppress(ValueError):
                values[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        return cls.parse({"template": template, "variables": values})


def with_chat(tokenizer: Tokenizer, config: ChatConfig) -> Tokenizer:
    """The tokenizer with the borrowed template and its control tokens, and the variables as its defaults."""
    if config.template:
        tokenizer = _borrow(tokenizer.to_hugging_face(), config.template)
    if config.variables:
        source = with_defaults(tokenizer.chat_template or PLAIN_TEMPLATE, config.variables)
        tokenizer = with_template(tokenizer, source)
        if named := tokenizer.settings.get(NAMED_TEMPLATES):
            named = {name: with_defaults(each, config.variables) for name, each in named.items()}
            tokenizer = HuggingFaceTokenizer(
                tokenizer.pipeline, tokenizer.settings | {NAMED_TEMPLATES: named}
            )
    return tokenizer


def with_template(tokenizer: Tokenizer, source: str) -> HuggingFaceTokenizer:
    converted = tokenizer.to_hugging_face()
    return HuggingFaceTokenizer(converted.pipeline, converted.settings | {"chat_template": source})


def read_template(name: str) -> tuple[str, list[AddedToken] | None]:
    """A template, and the added tokens of the model that it comes from, if it comes from one."""
    path = Path(name).expanduser()
    if path.suffix.lower() in (".jinja", ".jinja2", ".j2"):
        try:
            source, added = path.read_text(encoding="utf-8-sig"), None
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot read {name} as a UTF-8 template ({error}). Check the file.") from error
    else:
        other = load_tokenizer(name).to_hugging_face()
        source, added = other.chat_template or "", [*other.pipeline.get_added_tokens_decoder().values()]
    if not source.strip():
        raise UserError(f"{name} has no chat template to borrow. Name a chat model, or a .jinja file.")
    return source, added


def written_by(tokenizer: Tokenizer) -> str:
    """A text that holds every token which the tokenizer's template can write."""
    template = Template(tokenizer.to_hugging_face())
    turns = [{"role": role, "content": "?"} for role in ("system", "user", "assistant")]
    texts = [template.source]
    for spoken in turns, turns[1:]:  # some put a token together from the role's name
        with suppress(UserError):  # not every template takes a system turn
            texts.append(template.render(spoken, Context()))
    return "\n".join(texts)


def _borrow(tokenizer: HuggingFaceTokenizer, name: str) -> HuggingFaceTokenizer:
    source, added = read_template(name)
    settings = tokenizer.settings | {"chat_template": source}
    settings.pop(NAMED_TEMPLATES, None)  # they belong with the template that is replaced
    if "bos_token" in source and tokenizer.bos_id is None:
        settings["bos_token"] = settings.get("eos_token")
    pipeline = copy.copy(tokenizer.pipeline)
    require_syntax(source)
    text = written_by(HuggingFaceTokenizer(pipeline, settings))
    if added is None:
        spellings = dict.fromkeys(CONTROL_SPELLING.findall(text))
        added = [AddedToken(spelling, special=True, normalized=False) for spelling in spellings]
    known = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    wanted = [token for token in added if token.content.strip() and token.content in text]
    pipeline.add_tokens([token for token in wanted if token.content not in known])
    return HuggingFaceTokenizer(pipeline, settings)
