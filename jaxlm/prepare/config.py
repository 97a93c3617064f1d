"""How documents become a token store."""

import datetime
from typing import Annotated, Any

from pydantic import Field, PlainSerializer

from jaxlm.config import Config

USUAL_FRACTION = 0.05


class PrepareConfig(Config):
    clean: bool = True
    """Normalise to NFC, remove control characters and write every line end as a newline."""
    filter: bool = True
    """Drop text that is garbled, repetitive or mostly not letters. Chats and prompts are exempt."""
    deduplicate: bool = True
    """Drop exact and near copies of earlier documents. Chats and prompts go only as exact copies."""
    similarity: float = Field(default=0.8, ge=0.7, le=1)
    """The Jaccard similarity of character 7-grams from which two documents are near copies."""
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
        """Those that decide the cleaned text, whatever the tokenizer."""
        return self.non_defaults("chat_template", "chat_date")
