"""Atomic writes, versioned records and fingerprints. `places` has folders on disks and in buckets."""

from jaxlm.storage.files import atomic, cache_folder, write_text
from jaxlm.storage.fingerprints import fingerprint, fingerprint_file
from jaxlm.storage.records import read_record, write_record

__all__ = [
    "atomic",
    "cache_folder",
    "fingerprint",
    "fingerprint_file",
    "read_record",
    "write_record",
    "write_text",
]
