"""The files of an archive. Nothing is unpacked to disk."""

import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from jaxlm.corpus import streams
from jaxlm.corpus.names import split_name
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError

MAX_MEMBERS = 1_000_000


def is_archive(path: object) -> bool:
    return split_name(str(path))[1] in (".zip", ".tar")


def unpack(archive: CorpusFile) -> list[CorpusFile]:
    """An archive's files, held in memory, each with its path inside the archive."""
    files: list[CorpusFile] = []
    room = streams.MAX_BYTES
    try:
        for path, size, member in _members(archive):
            room -= size
            if room < 0 or len(files) == MAX_MEMBERS:
                raise UserError(
                    f"{archive.name} holds more than {streams.MAX_BYTES:,} bytes or {MAX_MEMBERS:,} files. "
                    "Unpack it and name the folder."
                )
            path = str(PurePosixPath(path)).lstrip("/")
            name, compression = f"{archive.name}/{path}", split_name(path)[2]
            files.append(CorpusFile(name, "text", size, None, path, compression, data=member.read(size)))
    except (tarfile.TarError, zipfile.BadZipFile, RuntimeError, ValueError) as error:
        raise UserError(f"Cannot read {archive.name} ({error}). Check it, or fetch it again.") from error
    return sorted(files, key=lambda file: file.path)


def _members(archive: CorpusFile) -> Iterator[tuple[str, int, IO[bytes]]]:
    with archive.open() as stream:
        if split_name(archive.path)[1] == ".zip":
            with zipfile.ZipFile(stream) as zipped:
                for entry in zipped.infolist():
                    if not entry.filename.endswith("/"):
                        with zipped.open(entry) as file:
                            yield entry.filename, entry.file_size, file
            return
        with tarfile.open(fileobj=stream, mode="r|*", bufsize=1 << 16) as members:
            for member in members:
                if member.isfile() and (content := members.extractfile(member)):
                    yield member.name, member.size, content
        stream.read(1 << 20)  # gzip's checksum comes after the last file
