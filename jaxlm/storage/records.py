"""JSON that says what it is, and in which version of its format."""

import json
from pathlib import Path
from typing import Any

from jaxlm.errors import UserError
from jaxlm.storage.files import write_text


def write_record(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    """Write JSON that says what it is, and in which version of that format."""
    record = {"format": f"jaxlm.{kind}", "version": version, **content}
    write_text(path, json.dumps(record, ensure_ascii=False, indent=1) + "\n")


def read_record(path: Path, kind: str, version: int) -> dict[str, Any]:
    """The content that `write_record` stored. Another kind of file, or a newer version, is refused."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read the {kind} file {path} ({error}). Restore it or make it again."
        ) from error
    if not isinstance(record, dict) or record.pop("format", None) != f"jaxlm.{kind}":
        raise UserError(f"{path} is not a jaxlm {kind} file. Check the path.")
    if (found := record.pop("version", None)) != version:
        raise UserError(f"{path} has format version {found}, and this jaxlm reads {version}. Upgrade jaxlm.")
    return record
