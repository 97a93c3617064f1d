"""The bare layout, in which a response follows its prompt without roles, written as a chat template."""

import json
from itertools import product

from jaxlm.tokenizers.chat_tokens import TemplateEncoder
from jaxlm.tokenizers.protocol import Tokenizer, start_id

_HEADING = "{# Prompts and responses without roles. #}"
_TURNS = (
    "{% for message in messages %}"
    "{% if loop.first or messages[loop.index0 - 1].role == 'assistant' %}{{ opening }}{% endif %}"
    "{% if message.role == 'assistant' %}{{ gap + message.content + eos_token }}"
    "{% elif message.role == 'user' %}{{ message.content }}"
    "{% else %}{{ message.content + '\n\n' }}{% endif %}"
    "{% endfor %}"
)


def bare_template(tokenizer: Tokenizer) -> str:
    """A template that gives the ids of the start token, the prompt, the response and the end token."""
    start = start_id(tokenizer)
    opening = [] if start is None else [start]
    spelling = tokenizer.decode(opening)
    # A tokenizer that opens each text with a space does not do so within a template's one text.
    wanted = opening + tokenizer.encode("a?") + tokenizer.encode("a")
    encoder, spaces = TemplateEncoder(tokenizer.to_hugging_face()), product(("", " "), repeat=2)
    fitting = (pair for pair in spaces if encoder.encode(f"{spelling}{pair[0]}a?{pair[1]}a") == wanted)
    before_prompt, before_response = next(fitting, ("", ""))
    turns = _TURNS.replace("gap", json.dumps(before_response))
    return _HEADING + turns.replace("opening", json.dumps(spelling + before_prompt, ensure_ascii=False))


def has_bare_template(tokenizer: Tokenizer) -> bool:
    return _HEADING in (tokenizer.chat_template or "")
