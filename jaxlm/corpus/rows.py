"""Any table as plain rows, for pairs, questions and lists of terms."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.documents import read_fields
from jaxlm.corpus.fields import Fields
from jaxlm.corpus.files import find_files
from jaxlm.corpus.formats import TABLES, by_content, read_items
from jaxlm.corpus.formats.items import Reading
from jaxlm.corpus.records import as_record
from jaxlm.errors import UserError
from jaxlm.languages import folded
from jaxlm.unicode import well_formed


class Row(NamedTuple):
    place: str
    """Its file and line, for messages."""
    cells: Fields
    """Text from CSV and spreadsheets; from JSON and Parquet, values as they are."""

    def text(self, column: str) -> str:
        if column not in self.cells:
            raise UserError(
                f"{self.place}: no column {column!r} among {list(self.cells)[:12]!r:.300}. Add it."
            )
        value = self.cells[column]
        if isinstance(value, dict | list | None) or not str(value).strip():
            raise UserError(f"{self.place}: the column {column!r} holds no text. Fill or delete the row.")
        return well_formed(str(value))


def read_rows(path: str | Path, columns: Sequence[str] = (), encoding: str = "utf-8") -> Iterator[Row]:
    """A table's rows. `columns` help to find the header, in any case and spelling, and none is required."""
    config = CorpusConfig.parse({"files": path, "encoding": encoding})
    reading = Reading(config, names=tuple(columns), whole=True)
    spellings, is_empty = {folded(name): name for name in columns}, True
    for file in find_files(config):
        reading = reading.of(file)
        file = by_content(file, reading)
        if file.format == "text":
            file = replace(file, format="tsv")
        if file.format not in TABLES:
            raise UserError(f"{file.name} is not a table. Save it as CSV, TSV, .xlsx, JSON or Parquet.")
        for line, item in read_items(file, reading):
            record, is_empty = as_record(item, file, line), False
            try:
                fields = read_fields(record)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{record.place}: {error}.") from error
            yield Row(
                record.place, {spellings.get(folded(name), name): each for name, each in fields.items()}
            )
    if is_empty:
        raise UserError(f"{path} has no rows of text. Check the path and its contents.")
