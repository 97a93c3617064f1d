"""The settings of preparation: cleaning, filters, deduplication and the validation split."""

import datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from jaxlm.config import Config, import_object
from jaxlm.errors import UserError
from jaxlm.storage.code import code_fingerprints

USUAL_FRACTION = 0.05
RULES = 3
"""Raise it whenever the same files and settings give other text, so that no cache or store is reused."""

Step = Literal["mojibake", "markup", "boilerplate", "language", "error_page", "spam", "wrong_script"]


def _split_at_commas(value: object) -> object:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return value
    return [each.strip() for item in items for each in str(item).split(",") if each.strip()]


_commas = BeforeValidator(_split_at_commas)


class PrepareConfig(Config):
    clean: bool = True
    """Repair mojibake, strip tags, compose Unicode, remove control characters and unify line ends."""
    filter: bool = True
    """Remove boilerplate, error pages, spam and low-quality text. Chats and prompts are exempt."""
    skip: Annotated[tuple[Step, ...], _commas] = ()
    """Built-in steps to leave out. Without `language`, text that has no label stays `und`."""
    keep: Annotated[tuple[str, ...], _commas] = ()
    """The languages to keep, such as `zh-TW`. All, unless given."""
    mask: Annotated[tuple[Literal["email", "phone", "id"], ...], _commas] = ()
    """The personal data to replace by `[EMAIL]`, `[PHONE]` and `[ID]`."""
    filters: Annotated[tuple[str, ...], _commas] = ()
    """Filters of your own, each a `module:object`. They run in this order, after those built in."""
    deduplicate: bool = True
    """Drop exact and near copies of earlier documents. Chats and prompts go only as exact copies."""
    similarity: float = Field(default=0.8, ge=0.7, le=1)
    """The Jaccard similarity of folded character 7-grams from which two documents are near copies."""
    min_bytes: int = Field(default=0, ge=0)
    """The filter drops text shorter than this, in UTF-8 bytes."""
    min_letter_share: float = Field(default=0.25, ge=0, le=1)
    """The filter drops text in which letters and marks are less than this share of what is not space."""
    max_garbled_share: float = Field(default=0.05, ge=0, le=1)
    """The filter drops text with more than this share of replacement and private-use characters."""
    max_repeated_share: float = Field(default=0.6, ge=0, le=1)
    """The filter drops text in which more than this share of the 32-character stretches are repeats."""
    skip_malformed: bool = False
    """Count a malformed record as dropped, where it would otherwise stop the preparation."""
    chat_template: bool = True
    """Frame a prompt and its response as a chat when the tokenizer has a chat template."""
    chat_date: Annotated[datetime.date, PlainSerializer(str)] = datetime.date(2026, 1, 1)
    """The day that chat templates print, so that the tokens do not depend on when they are made."""
    validation_fraction: float = Field(default=USUAL_FRACTION, ge=0, lt=1)
    """The share of each language's documents that is held out. At 0.05, a small corpus holds out more."""
    max_validation_bytes: int = Field(default=20_000_000, gt=0)
    """The most text that a language holds out, though never less than one document."""
    seed: int = 0
    """Chooses the held-out documents."""

    def cleaning_settings(self) -> dict[str, Any]:
        """The settings that decide the cleaned text, whatever the tokenizer, with `rules`."""
        return self.non_defaults("chat_template", "chat_date") | self.rules()

    def rules(self) -> dict[str, Any]:
        """The code that cleans: the version of jaxlm's rules, and fingerprints of the user's filters."""
        if not self.filters:
            return {"rules": RULES}
        data = [str(getattr(each, "fingerprint", "")) for each in self.import_filters().values()]
        return {"rules": RULES, "filter code": [code_fingerprints(self.filters), data]}

    def import_filters(self) -> dict[str, Any]:
        filters = {name: import_object(name) for name in self.filters}
        for name, each in filters.items():
            if not callable(each) or isinstance(each, type):
                raise UserError(f"{name} is not a filter. Name a function, or an object that can be called.")
        return filters
