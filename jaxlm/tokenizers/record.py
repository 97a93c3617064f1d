"""The record that marks a folder as a tokenizer that jaxlm saved."""

from pathlib import Path

from jaxlm.storage import write_record

RECORD_FILE = "jaxlm_tokenizer.json"
FORMAT_VERSION = 1


def record_back_end(folder: Path, back_end: str) -> None:
    """The last step of `save`: say which back end reads the folder."""
    write_record(folder / RECORD_FILE, "tokenizer", FORMAT_VERSION, {"back_end": back_end})
