"""Parquet, a few rows at a time and without the columns that nothing reads."""

from itertools import chain
from typing import Any

from jaxlm.corpus.formats.items import Items, Reading
from jaxlm.corpus.headers import content_fields, is_known_field
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError

BATCH_ROWS = 256


def read_parquet(file: CorpusFile, reading: Reading) -> Items:
    import pyarrow.parquet  # slow to import, and seldom needed

    with file.open() as stream:
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            columns = table.schema_arrow.names
            if not reading.whole and content_fields(reading.config).intersection(columns):
                columns = [name for name in columns if is_known_field(name, reading.config)]
            is_nested = any(pyarrow.types.is_nested(table.schema_arrow.field(name).type) for name in columns)
            batches = table.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield number, {name: _without_nulls(cell) for name, cell in row.items()} if is_nested else row
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
            raise UserError(
                f"Cannot read {file.name} as Parquet ({error}). Check that it is whole."
            ) from error


def _without_nulls(value: Any) -> Any:
    """Drop null keys. Parquet gives each object the keys of all, so a tool would get another's parameters."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
