"""Which files make a corpus, and how to read them."""

from typing import Literal

from pydantic import Field, field_validator

from jaxlm.config import Config

Format = Literal["text", "json", "parquet", "csv", "tsv", "xlsx", "tmx", "xliff", "po", "subtitles"]


class CorpusConfig(Config):
    files: tuple[str, ...] = Field(min_length=1)
    """Paths, globs, folders, fsspec URLs or the names of corpora, read in this order."""
    text_field: str = "text"
    """The field of a record or a table that holds its text. Dots reach inside, as in `a.0.b`."""
    prompt_field: str = "prompt"
    """The field that holds a prompt, which is read but not scored. `instruction+input` joins two."""
    response_field: str = "response"
    """The field that holds the response to that prompt."""
    unit: Literal["document", "lines", "paragraphs"] = "document"
    """What one document of a text file is: the whole file, a line, or the text between blank lines."""
    encoding: str = "utf-8"
    """The encoding of files that do not state their own, such as `cp950` for Big5."""
    language: str | None = None
    """Every document's language, or a name of your own. Otherwise its record or its file's name says it."""
    identifier: str | None = None
    """A fastText model's file, such as GlotLID's, to identify text that has no label in py3langid's place."""
    language_samples: dict[str, str] = Field(default_factory=dict)
    """More languages for the identifier: for each label, a UTF-8 file with some pages of its text."""
    group_by: str = "language"
    """What is split, mixed and evaluated separately: `language`, `file`, `folder` or a record's field."""
    max_document_characters: int = Field(default=250_000_000, gt=0, le=1_000_000_000)
    """A longer document is refused."""
    format: Format | None = None
    """How to read every file, whatever its name and content say. `text` takes markup for prose."""

    @field_validator("files", mode="before")
    @classmethod
    def _one_or_many(cls, files: object) -> object:
        return tuple(map(str, files if isinstance(files, list | tuple) else [files]))

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding; try utf-8, utf-16 or cp950") from None
        return encoding
