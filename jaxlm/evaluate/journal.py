"""A journal of partial results on disk, from which a killed evaluation resumes."""

import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxlm.model import LanguageModel
from jaxlm.model.config import HOW_COMPUTED
from jaxlm.storage import cache_folder, fingerprint
from jaxlm.tokenizers import start_id

VERSION = 1


class Journal:
    """Results by the fingerprint of what was asked. Without a path, they are kept in memory alone."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.entries: dict[str, Any] = {}
        for line in path.read_bytes().splitlines() if path and path.exists() else ():
            with suppress(ValueError):  # a kill may cut a line short
                checksum, content = line.split(b" ", 1)
                if int(checksum) == zlib.crc32(content):
                    self.entries |= json.loads(content)

    @classmethod
    def of(cls, model: LanguageModel, job: Any) -> Self:
        """The journal of these weights and this `job`, which is anything that JSON can hold."""
        # Hosts must compute alike though their disks differ, and a user's own code may have changed.
        if jax.process_count() > 1 or model.config.user_code:
            return cls()
        name = fingerprint([metadata.version("jaxlm"), _identity(model), job])
        with suppress(OSError):  # a home folder that cannot be written costs only the resuming
            path = cache_folder() / "scores" / f"{name}.v{VERSION}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            return cls(path)
        return cls()

    def add(self, entries: Mapping[str, Any]) -> None:
        self.entries |= entries
        if self.path and entries:
            content = json.dumps(entries).encode()
            with self.path.open("ab") as file:
                file.write(b"\n%d %s" % (zlib.crc32(content), content))

    def once(self, question: Any, compute: Callable[[], Any]) -> Any:
        key = fingerprint(question)
        if key not in self.entries:
            self.add({key: compute()})
        return self.entries[key]

    def discard(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)


def _identity(model: LanguageModel) -> list[Any]:
    config, tokenizer = model.config, model.tokenizer
    weights = [zlib.crc32(np.asarray(leaf).tobytes()) for leaf in jax.tree.leaves(model.params)]
    framing = [tokenizer.fingerprint, tokenizer.chat_template, start_id(tokenizer), model.adds_start]
    return [config.model_dump(mode="json", exclude=set(HOW_COMPUTED)), weights, framing, model.end_ids]
