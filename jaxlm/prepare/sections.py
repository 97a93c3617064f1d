"""The format of working files: sections of bytes, each after its length and its checksum."""

import struct
import zlib
from collections.abc import Iterable
from pathlib import Path

from jaxlm.errors import UserError
from jaxlm.storage import atomic

HEADER = struct.Struct("<QI")


def write_sections(path: Path, sections: Iterable[bytes]) -> None:
    with atomic(path) as scratch, scratch.open("wb") as file:
        for section in sections:
            file.write(HEADER.pack(len(section), zlib.crc32(section)))
            file.write(section)


def read_sections(path: Path, start: int, stop: int) -> list[bytes]:
    """The sections from `start` up to `stop`, verified. The others are skipped."""
    sections = []
    try:
        with path.open("rb") as file:
            for number in range(stop):
                length, checksum = HEADER.unpack(file.read(HEADER.size))
                if length > path.stat().st_size:
                    raise ValueError("cut short")
                if number < start:
                    file.seek(length, 1)
                    continue
                sections.append(file.read(length))
                if zlib.crc32(sections[-1]) != checksum:
                    raise ValueError("wrong checksum")
    except (OSError, ValueError, struct.error) as error:
        raise UserError(
            f"The working file {path} is damaged ({error}). Delete {path.parent}, and run the command again."
        ) from error
    return sections
