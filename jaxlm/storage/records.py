"""Versioned JSON records, which name their format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxlm.errors import UserError
from jaxlm.storage.files import write_text
from jaxlm.storage.fingerprints import fingerprint
from jaxlm.storage.migrations import MIGRATIONS

CHECKSUM = "record_checksum"


class Damaged(UserError):
    """Something stored is no longer as it was written."""


def write_record(path: Path, kind: str, version: int, content: dict[str, Any], checked: bool = False) -> None:
    """Write a record atomically. A `checked` one carries a checksum, so that any later edit is noticed."""
    record = {"format": f"jaxlm.{kind}", "version": version, **content}
    if checked:
        record[CHECKSUM] = fingerprint(json.loads(json.dumps(content)))
    write_text(path, json.dumps(record, ensure_ascii=False, indent=1) + "\n")


def read_record(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read a record, migrated to `version`. Another kind, or a newer version, is refused."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Damaged(
            f"Cannot read the {kind} file {path} ({error}). Restore it or make it again."
        ) from error
    if not isinstance(record, dict) or record.pop("format", None) != f"jaxlm.{kind}":
        raise Damaged(f"{path} is not a jaxlm {kind} file. Check the path.")
    with as_damage(path):
        found = record.pop("version")
        if found > version:
            raise UserError(
                f"{path} has format version {found}, and this jaxlm reads {version}. Upgrade jaxlm."
            )
        if CHECKSUM in record and record.pop(CHECKSUM) != fingerprint(record):
            raise ValueError("its checksum differs")
        for older in range(found, version):
            record = MIGRATIONS[kind, older](record)
    return record


@contextmanager
def as_damage(name: object) -> Iterator[None]:
    """Report a missing key or a wrong type, met while taking a record apart, as damage to its file."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise Damaged(f"{name} is damaged ({cause[:200]}). Restore it or make it again.") from error
