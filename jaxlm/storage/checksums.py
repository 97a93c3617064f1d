"""Checksums of stored files. A bucket lists one with each object, which spares reading the object."""

import base64
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import google_crc32c


class Listed(NamedTuple):
    """What is known of a file without reading it."""

    size: int
    checksum: str | None = None
    """The service's own: `crc32c:BASE64` on Google Cloud Storage, and else `etag:TAG`."""

    @property
    def has_crc(self) -> bool:
        """A CRC follows from the content. An ETag may change when the object is copied or its metadata is."""
        return (self.checksum or "").startswith("crc32c:")


def as_listed(details: Mapping[str, Any]) -> Listed:
    """From fsspec's description of an object."""
    if crc := details.get("crc32c"):
        return Listed(details["size"], f"crc32c:{crc}")
    tag = details.get("ETag") or details.get("etag")
    return Listed(details["size"], tag and "etag:" + tag.strip('"'))


def checksums_of(pieces: Iterable[bytes]) -> tuple[str, str]:
    """A fingerprint and a CRC32C. An ETag cannot be computed, since it depends on the manner of upload."""
    sha, crc = hashlib.sha256(), google_crc32c.Checksum()
    for piece in pieces:
        sha.update(piece)
        crc.update(piece)
    return sha.hexdigest()[:16], f"crc32c:{base64.b64encode(crc.digest()).decode()}"
