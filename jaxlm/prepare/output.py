"""A cleaned corpus as a file: JSON Lines or Parquet, with a record for each document that was kept."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

from jaxlm.corpus import Document
from jaxlm.errors import UserError
from jaxlm.prepare.index import Index
from jaxlm.prepare.parts import Contents, Outcome
from jaxlm.progress import track
from jaxlm.storage import atomic

ENDINGS = (".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet")
COLUMNS = ("text", "language", "source", "url", "id", "group")

Records = list[dict[str, Any]]


def require_known_ending(path: Path) -> None:
    if not path.name.endswith(ENDINGS):
        raise UserError(f"Cannot tell how to write {path.name}. End its name with {', '.join(ENDINGS)}.")


def write_documents(index: Index, path: Path) -> None:
    """Write the kept documents, held-out ones included, in the format that the file's ending names."""
    require_known_ending(path)
    is_parquet = path.suffix == ".parquet"
    if is_parquet and index.rows["kind"][index.rows["outcome"] <= Outcome.VALIDATION].any():
        raise UserError("Chats and prompts are written only as JSON Lines. End the file's name with .jsonl.")
    with atomic(path) as scratch:
        (_write_parquet if is_parquet else _write_json_lines)(_records(index), scratch)


def _records(index: Index) -> Iterator[Records]:
    for number, path in enumerate(track(index.paths, "Writing", len(index.paths))):
        rows = index.part_rows(number)
        kept = np.flatnonzero(rows["outcome"] <= Outcome.VALIDATION).tolist()
        if kept:
            documents = Contents.load(path).documents(rows, index.names)
            yield [_record(documents[each]) for each in kept]


def _record(document: Document) -> dict[str, Any]:
    """In the fields that jaxlm reads. Translations share an `id`, which keeps them on one side of a split."""
    about = [
        document.text,
        document.language,
        document.source,
        document.url,
        document.article,
        document.group,
    ]
    fields: dict[str, Any] = dict(zip(COLUMNS, about, strict=True))
    if document.rejected is not None and document.prompt is not None:
        fields |= {"prompt": document.prompt, "chosen": document.response}
        fields["rejected"] = document.rejected[-1]["content"]
    elif document.rejected is not None:
        fields |= {"chosen": document.messages, "rejected": document.rejected}
    else:
        fields |= {"messages": document.messages, "prompt": document.prompt, "response": document.response}
    fields |= {"tools": document.tools, "chat_template_kwargs": document.variables}
    return {key: value for key, value in fields.items() if value is not None}


def _write_json_lines(batches: Iterable[Records], path: Path) -> None:
    compression = fsspec.utils.infer_compression(path.name)
    with fsspec.filesystem("file").open(str(path), "wb", compression=compression) as file:
        for records in batches:
            lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            file.write("".join(lines).encode(errors="replace"))


def _write_parquet(batches: Iterable[Records], path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema([(name, pa.string()) for name in COLUMNS])
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for records in batches:
            writer.write_table(pa.Table.from_pylist(records, schema))
