"""The names that people give to columns and fields."""

import re
from functools import lru_cache

from jaxlm.corpus.chats import CHAT_FIELDS, CONTENT_FIELDS
from jaxlm.corpus.config import CorpusConfig
from jaxlm.languages import folded

LANGUAGE_FIELDS = ("lang", "language", "language_script", "metadata", "iso_639_3", "iso_15924")
URL_FIELDS = ("url", "metadata.url", "meta.url")

_SOURCE, _TARGET, _LANGUAGE = "(src|source|from)", "(tgt|trg|target|to)", "(lang|language|locale)(code|id)?"
_TEXT = "(text|sentence|segment|string)"
_ROLES = {
    "document": "(doc|document|article|story)(id)?|url",
    "key": "(sentence|sent|segment|seg|line|pair|row|string|message)(id|no|number)|id|key|line",
    "language": f"{_LANGUAGE}|iso6393|variety",
    "text": f"{_TEXT}|translation|content",
    "source_language": f"{_SOURCE}{_LANGUAGE}|{_LANGUAGE}(1|{_SOURCE})",
    "target_language": f"{_TARGET}{_LANGUAGE}|{_LANGUAGE}(2|{_TARGET})",
    "language_pair": "lp|(lang|language)?pair|direction",
    "source": f"(src|source|original){_TEXT}?|{_TEXT}(1|{_SOURCE})",
    "target": f"(tgt|trg|target){_TEXT}?|{_TEXT}(2|{_TARGET})|ref|reference",
}


@lru_cache(maxsize=1 << 12)
def role_of(name: str) -> str | None:
    """What a column does in a table of translations: `Source Language` and `src_lang` do the same."""
    return next((role for role, names in _ROLES.items() if re.fullmatch(names, folded(name))), None)


def content_fields(config: CorpusConfig) -> set[str]:
    """The fields that may hold a record's text or dialogue."""
    if (config.prompt_field, config.response_field) != ("prompt", "response"):
        return _outermost(config.prompt_field, config.response_field)
    return set(CONTENT_FIELDS) if config.text_field == "text" else _outermost(config.text_field)


def known_fields(config: CorpusConfig) -> list[str]:
    """The fields that jaxlm reads, with those that the config names first."""
    named = _outermost(config.text_field, config.prompt_field, config.response_field, config.group_by)
    return [*sorted(named), *CHAT_FIELDS, *LANGUAGE_FIELDS]


def is_known_field(name: str, config: CorpusConfig) -> bool:
    return name in known_fields(config) or role_of(name) is not None


def _outermost(*fields: str) -> set[str]:
    names = [name for field in fields for name in (field, *field.split("+"))]
    return {column for name in names for column in (name, name.partition(".")[0])}
