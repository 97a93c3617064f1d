"""Checksums of a folder's files. A bucket lists one with each object, which spares reading the object."""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import google_crc32c

from jaxlm.storage.places import Place

Checksums = dict[str, list[str]]
"""By file: its fingerprint, the checksum that its bucket listed, or both. Any one shows that it is whole."""


def folder_checksums(place: Place, folder: str, fingerprints: Mapping[str, str], ignore: str) -> Checksums:
    """Checksums that survive a copy. A file is read only if neither `fingerprints` nor its bucket has one."""
    listed = {file: each for file, each in place.listing(folder).items() if not file.endswith(ignore)}
    unknown = [file for file, each in listed.items() if not (file in fingerprints or each.has_crc)]
    known = {**fingerprints, **{file: found for file, (found, _) in _read(place, folder, unknown).items()}}
    return {file: [*filter(None, (known.get(file), listed[file].checksum))] for file in sorted(listed)}


def find_fault(place: Place, folder: str, checksums: Checksums) -> str | None:
    """Name a file that is missing or changed. One whose bucket still lists its checksum is not read."""
    listed = place.listing(folder)
    if missing := [file for file in checksums if file not in listed]:
        return f"{missing[0]} is missing"
    doubtful = [file for file in checksums if listed[file].checksum not in checksums[file]]
    for file, found in _read(place, folder, doubtful).items():
        if set(found).isdisjoint(checksums[file]):
            return f"{file} fails its checksum"
    return None


def checksums_of(pieces: Iterable[bytes]) -> tuple[str, str]:
    """A fingerprint and a CRC32C. An ETag cannot be computed, since it depends on the manner of upload."""
    sha, crc = hashlib.sha256(), google_crc32c.Checksum()
    for piece in pieces:
        sha.update(piece)
        crc.update(piece)
    return sha.hexdigest()[:16], f"crc32c:{base64.b64encode(crc.digest()).decode()}"


def _read(place: Place, folder: str, files: Sequence[str]) -> dict[str, tuple[str, str]]:
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda file: checksums_of(place.pieces(f"{folder}/{file}")), files)
    return dict(zip(files, found, strict=True))
