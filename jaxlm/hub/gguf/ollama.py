"""The Modelfile with which Ollama imports a GGUF file.

Ollama ignores the file's Jinja template and sampling defaults. It wants a Go template, which is derived here
by rendering sample chats.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.errors import UserError
from jaxlm.hub.framing import all_end_ids
from jaxlm.model import LanguageModel
from jaxlm.tokenizers import Tokenizer
from jaxlm.tokenizers.chat_template import Context, template_of

HEADER = "# Written by jaxlm export, which will replace it. Edit a copy."
_PARAMETERS = {
    "temperature": ("temperature", 1.0),
    "top_k": ("top_k", 0),
    "top_p": ("top_p", 1.0),
    "min_p": ("min_p", 0.0),
    "repetition_penalty": ("repeat_penalty", 1.0),
}
"""A key of generation_config.json → Ollama's name for it, and the value that turns it off."""
_CONTENT = "ZqContentqZ"
_LONG_CHAT = ("system", "user", "assistant", "user", "assistant", "user")


class Layout(NamedTuple):
    """What a chat template writes between the messages' contents."""

    before_system: str
    after_system: str
    before_first_user: str
    before_assistant: str
    before_later_user: str
    before_reply: str


def modelfile_of(path: Path) -> Path:
    """Where the Modelfile of a GGUF file goes. One that the user wrote is never replaced."""
    modelfile = path.with_suffix(".Modelfile")
    if modelfile.exists() and not (
        modelfile.is_file() and modelfile.read_bytes().startswith(HEADER.encode())
    ):
        raise UserError(f"{modelfile} already exists. Choose another name, or delete it.")
    return modelfile


def modelfile_text(model: LanguageModel, name: str, added_start: str) -> tuple[str, list[str]]:
    """The Modelfile for `name`, and notes on where Ollama will differ. Ollama adds `added_start` itself."""
    template, notes = "{{ .Prompt }}", list[str]()
    if model.tokenizer.chat_template:
        try:
            layout, notes = _layout(model.tokenizer)
            template = _go_template(layout, added_start)
        except UserError as error:
            notes = [f"Ollama gets no chat template. {error}"]
    stated = dict(model.sampling) | ({} if model.sampling.get("do_sample") else {"temperature": 0})
    stops: Any = model.sampling.get("stop_strings", [])
    stops = [
        *(model.tokenizer.decode([id]) for id in all_end_ids(model)),
        *([stops] if isinstance(stops, str) else stops),
    ]
    lines = [HEADER, f'FROM "./{name}"', f'TEMPLATE """{template}"""']
    lines += [
        f"PARAMETER {theirs} {max(0, stated.get(key, off))}" for key, (theirs, off) in _PARAMETERS.items()
    ]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and '"' not in stop]  # it has no escapes
    return "\n".join(lines) + "\n", notes


def _layout(tokenizer: Tokenizer) -> tuple[Layout, list[str]]:
    first, reply = _between(tokenizer, ["user"])
    _, assistant, later, _ = _between(tokenizer, ["user", "assistant", "user"])
    system, after = first, "\n\n"  # for a template that takes no system message
    with suppress(UserError):
        system, after, _ = _between(tokenizer, ["system", "user"])
    notes = []
    with suppress(UserError):
        if _between(tokenizer, _LONG_CHAT) != [system, after, assistant, later, assistant, later, reply]:
            notes.append("Ollama lays out only the first exchange of a chat just as the template does.")
    return Layout(system, after, first, assistant, later, reply), notes


def _between(tokenizer: Tokenizer, roles: Sequence[str]) -> list[str]:
    """The text round the contents of a chat with these roles, up to where the reply begins."""
    turns = [{"role": role, "content": _CONTENT} for role in roles]
    parts = (
        template_of(tokenizer.to_hugging_face())
        .render(turns, Context(), add_generation_prompt=True)
        .split(_CONTENT)
    )
    if len(parts) != len(roles) + 1:
        raise UserError("The template does not write each message once.")
    return parts


def _go_template(layout: Layout, added_start: str) -> str:
    system, first = (
        _literal(text.removeprefix(added_start)) for text in (layout.before_system, layout.before_first_user)
    )
    lines = [
        '{{- $last := "none" }}',
        "{{- range .Messages }}",
        f'  {{{{- if eq .Role "assistant" }}}}{_literal(layout.before_assistant)}',
        f'  {{{{- else if eq $last "system" }}}}{_literal(layout.after_system)}',
        f'  {{{{- else if ne $last "none" }}}}{_literal(layout.before_later_user)}',
        f'  {{{{- else if eq .Role "system" }}}}{system}',
        f"  {{{{- else }}}}{first}",
        "  {{- end }}{{ .Content }}{{ $last = .Role }}",
        "{{- end }}",
        f'{{{{- if ne $last "assistant" }}}}{_literal(layout.before_reply)}{{{{ end }}}}',
    ]
    return "\n".join(lines)


def _literal(text: str) -> str:
    """A Go action that writes the text, with nothing in it that a Modelfile or a template could misread."""
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    escaped = re.sub(r'[\n\\"]', lambda found: escapes[found[0]], text)
    shown = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in escaped)
    return f'{{{{ "{shown}" }}}}' if text else ""
