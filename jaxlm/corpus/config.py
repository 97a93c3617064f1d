"""Which files make a corpus, and how to read them."""

import tomllib
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from jaxlm.config import Config, Names

Format = Literal[
    "text", "json", "parquet", "csv", "tsv", "xlsx", "tmx", "xliff", "po", "subtitles",
    "html", "mhtml", "markdown", "pdf", "docx", "odt", "epub", "warc",
]  # fmt: skip
PER_FILE = (
    "text_field",
    "prompt_field",
    "response_field",
    "unit",
    "encoding",
    "language",
    "format",
    "endings",
)


class CorpusConfig(Config):
    files: tuple[str, ...] = Field(min_length=1)
    """Paths, globs, folders, fsspec URLs or the names of corpora, read in this order. An entry may have
    settings of its own, as in `{path = "old.txt", encoding = "cp950"}`."""
    per_file: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Those settings, by the entry's path."""
    endings: Names | None = None
    """Recognise only these endings, as in `["html", "pdf"]`, and so leave out a folder's other files."""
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
    """Every document's language, or a name of your own. Otherwise its record, its file's name or its
    content says it."""
    identifier: str | None = None
    """A fastText model's file, such as GlotLID's, to identify text that has no label in py3langid's place."""
    language_samples: dict[str, str] = Field(default_factory=dict)
    """More languages for the identifier: for each label, a UTF-8 file with some pages of its text."""
    group_by: str = "language"
    """What is split, mixed and evaluated separately: `language`, `file`, `folder` or a record's field."""
    max_document_characters: int = Field(default=250_000_000, gt=0, le=1_000_000_000)
    """A longer document is refused, unless it is a text file that cleaning reads in pieces."""
    format: Format | None = None
    """How to read every file, whatever its name and content say. `text` takes markup for prose."""

    def of_entry(self, path: str) -> Self | None:
        """How an entry of `files` is read, if it has settings of its own."""
        if path not in self.per_file:
            return None
        own = self.parse(self.model_dump(exclude={"per_file"}) | self.per_file[path] | {"files": path})
        return own.model_copy(update={"per_file": {path: self.per_file[path]}})

    @model_validator(mode="before")
    @classmethod
    def _split_entries(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "files" not in values:
            return values
        files = values["files"]
        entries = list(map(_entry, files if isinstance(files, list | tuple) else [files]))
        paths = tuple(str(entry.pop("path")) for entry in entries)
        own = {path: entry for path, entry in zip(paths, entries, strict=True) if entry}
        return (
            values | {"files": paths} | ({"per_file": {**values.get("per_file", {}), **own}} if own else {})
        )

    @model_validator(mode="after")
    def _check_entries(self) -> Self:
        for path, settings in self.per_file.items():
            if unknown := settings.keys() - PER_FILE:
                raise ValueError(
                    f"{path} cannot have its own {min(unknown)}; choose from {', '.join(PER_FILE)}"
                )
            self.of_entry(path)
        return self

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding; try utf-8, utf-16 or cp950") from None
        return encoding


def _entry(entry: object) -> dict[str, Any]:
    """On a command line, a table is written as it is in TOML."""
    if isinstance(entry, str) and entry.startswith("{") and "=" in entry:
        entry = tomllib.loads(f"entry = {entry}")["entry"]
    if not isinstance(entry, dict):
        return {"path": entry}
    if "path" not in entry:
        raise ValueError(
            'an entry of files with settings needs a path, as in {path = "a.txt", unit = "lines"}'
        )
    return dict(entry)
