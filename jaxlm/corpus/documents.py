"""Records → documents: which field is the text, and what language it is in."""

import json
from dataclasses import dataclass
from typing import Any

import regex

from jaxlm.corpus.chats import read_content
from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.fields import Fields, look_up
from jaxlm.corpus.formats.html import read_page
from jaxlm.corpus.headers import URL_FIELDS, role_of
from jaxlm.corpus.records import Record
from jaxlm.corpus.streams import too_long
from jaxlm.corpus.turns import Turn
from jaxlm.errors import UserError
from jaxlm.languages import (
    UNKNOWN_LANGUAGE,
    contradicting_script,
    find_language,
    language_label,
    leaves_script_open,
    scripts_of,
)
from jaxlm.unicode import well_formed


@dataclass(frozen=True)
class Document:
    """A text, a chat or a prompt with its response, with its language and where it came from."""

    text: str
    """For a chat, or a prompt with its response, the turns joined by newlines."""
    language: str = UNKNOWN_LANGUAGE
    source: str = ""
    """The file or the named corpus that it came from."""
    line: int = 1
    """The line it starts on, or its row in a table, counted from 1."""
    messages: tuple[Turn, ...] | None = None
    """A chat's turns, each with a `role` and a `content`, and perhaps `tool_calls`, `tool_call_id`, `name`,
    `reasoning_content` or `weight`. For a preference, the prompt and the chosen reply."""
    prompt: str | None = None
    response: str | None = None
    article: str | None = None
    """The name that it shares with its translations, and with the other lines of its article."""
    group: str | None = None
    """Its file, folder or field's value, when the corpus is grouped by that and not by language."""
    tools: tuple[Fields, ...] | None = None
    """The schemas of the functions that a chat may call."""
    variables: Fields | None = None
    """For the chat template, such as `enable_thinking`."""
    rejected: tuple[Turn, ...] | None = None
    """For a preference, the prompt and the rejected reply."""
    url: str | None = None
    """The address of the page, where its record, its crawl or the page itself states one."""

    @property
    def is_dialogue(self) -> bool:
        return self.messages is not None or self.prompt is not None


class MalformedRecord(UserError):
    """An error in one record, after which the others can still be read."""


def parse_record(record: Record, config: CorpusConfig) -> Document:
    config = record.config or config
    content: Fields
    try:
        fields = read_fields(record)
        if record.kind in ("text", "html"):
            content = {"text": read_page(record.value).text if record.kind == "html" else record.value}
        else:
            content = read_content(fields, config)
        group = _group(record, fields, config.group_by)
    except (ValueError, RecursionError) as error:
        raise MalformedRecord(f"{record.place}: {error}.") from error
    if len(content["text"]) > config.max_document_characters:
        raise too_long(record.place, config.max_document_characters)
    return Document(
        language=_language(fields, record, content["text"], config) or UNKNOWN_LANGUAGE,
        source=record.source,
        line=record.line,
        article=record.article or _shared_id(fields, record),
        group=group,
        url=record.url or _url(fields),
        **content,
    )


def read_fields(record: Record) -> dict[str, Any]:
    if record.kind == "fault":
        raise ValueError(record.value)
    if record.kind in ("text", "html"):
        return {}
    fields = record.value
    if record.kind == "json":
        try:
            fields = json.loads(record.value)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"not JSON ({error.msg}, column {error.pos + 1}). Write one whole object on each line"
            ) from error
    if not isinstance(fields, dict):
        raise ValueError('not a JSON object. Write one record like {"text": "…"} on each line')
    return fields


def _group(record: Record, fields: dict[str, Any], group_by: str) -> str | None:
    if group_by in ("language", "file", "folder") or record.group is not None:
        return record.group
    value = look_up(fields, group_by)
    if not isinstance(value, str | int):
        raise ValueError(f"no name in the field {group_by!r} to group by. Check group_by")
    return str(value).encode(errors="replace").decode()


def _url(fields: Fields) -> str | None:
    urls = (look_up(fields, name) for name in URL_FIELDS)
    return next((well_formed(url) for url in urls if isinstance(url, str) and url), None)


def _shared_id(fields: Fields, record: Record) -> str | None:
    """The id that a record shares with its translations. A URL is none, since theirs differ."""
    ids = {
        role_of(name): value
        for name, value in fields.items()
        if isinstance(value, str | int) and value != "" and name != "url"
    }
    shared = ids.get("document", ids.get("key")) if record.has_siblings or "language" in ids else None
    return None if shared is None else well_formed(f"id {shared}")


def _language(fields: Fields, record: Record, text: str, config: CorpusConfig) -> str | None:
    """The setting, the record's own field or its file's label."""
    language = record.language if config.language else _stated_language(fields, record, text)
    # Under a bare `zh`, a Simplified page among Traditional ones has its own script.
    if language and language == record.language and record.is_script_open:
        script = contradicting_script(language, text)
        if script in scripts_of(language):
            return f"{language[:4]}{script}{language[8:]}"
    return language


def _stated_language(fields: Fields, record: Record, text: str) -> str | None:
    label = fields.get("lang") or fields.get("language") or fields.get("iso_639_3")
    script, of_file = fields.get("language_script") or fields.get("iso_15924"), record.language
    metadata = fields.get("metadata")  # where datatrove puts it
    if not label and isinstance(metadata, dict):
        return _stated_language(metadata | {"metadata": None}, record, text)
    if not isinstance(label, str) or not label.strip():
        return of_file
    label = f"{label}_{script}" if isinstance(script, str) and script and "_" not in label else label.strip()
    language = find_language(label)
    if language is None:  # a label such as `python` still names a group of its own
        return regex.sub(r"[^\w+#-]", "_", language_label(label))[:40]
    # Language detectors write a bare `zh`, which says less than a file called `zh-TW` does.
    if of_file and label.isalpha() and of_file[:3] == language[:3]:
        return of_file
    return language_label(label, text[:500], record.script_sample) if leaves_script_open(label) else language
