"""Atomic writes, versioned records and fingerprints. `places` has folders on disks and in buckets."""

from jaxlm.storage.files import atomic, cache_folder, require_own, write_text
from jaxlm.storage.fingerprints import fingerprint, fingerprint_file
from jaxlm.storage.records import Damaged, as_damage, read_record, write_record

__all__ = [
    "Damaged",
    "as_damage",
    "atomic",
    "cache_folder",
    "fingerprint",
    "fingerprint_file",
    "read_record",
    "require_own",
    "write_record",
    "write_text",
]
