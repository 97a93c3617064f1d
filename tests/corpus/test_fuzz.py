"""Damaged files give a result or a UserError, and never another error, a hang or a flood of memory."""

import io
import os
import random
import re
import zipfile
from contextlib import suppress

import pytest

from jaxlm.corpus import CorpusConfig, load_corpus, read_documents, read_rows
from jaxlm.errors import UserError
from tests.caps import capped

ROUNDS = int(os.environ.get("JAXLM_FUZZ_ROUNDS", 12))
SPLICES = [
    *(
        b"\0",
        b"\xff",
        b'"',
        b"\n",
        b"\r",
        b"\t",
        b",",
        b"null",
        b"[]",
        b"{}",
        b"7",
        b"true",
        b"\\ud800",
        b"1e999",
    ),
    *(each * 5000 for each in (b"[", b'{"a":', b"<a>", b"9", b'"', b" ", b"\n", b"{", b"<", b"-", b"\t")),
]
CHAT = (
    b'{"system": "Hi", "tools": [{"name": "f"}], "history": [["a", "b"]], "lang": "zh", "messages": ['
    b'{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "weight": 1, '
    b'"content": "b", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}]}\n'
    b'{"prompt": "a", "chosen": [{"role": "assistant", "content": "b"}], "rejected": "c", "metadata": {}}\n'
)


def damage(data, rng):
    if data.startswith(b"PK") and rng.random() < 0.7:
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
            chosen = rng.choice(old.namelist())
            for name in old.namelist():
                new.writestr(name, damage(old.read(name), rng) if name == chosen else old.read(name))
        return buffer.getvalue()
    start, other = rng.randrange(len(data)), rng.randrange(len(data))
    strings = [match.span() for match in re.finditer(rb'"[^"]*"', data)] or [(start, start)]
    first, last = rng.choice(strings)
    return rng.choice(
        [
            data[:start],
            data[:start] + bytes([data[start] ^ 1 << rng.randrange(8)]) + data[start + 1 :],
            data[:start] + data[other:],
            data[:start] + rng.choice(SPLICES) + data[start:],
            data[:first] + rng.choice(SPLICES) + data[last:],
            data[:first] + data[slice(*rng.choice(strings))] + data[last:],
        ]
    )


def fuzz(files, save, rounds):
    files = {name: each.encode() if isinstance(each, str) else each for name, each in files.items()}
    for seed in range(rounds):
        rng = random.Random(seed)
        name = rng.choice(list(files))
        path = save(files | {name: damage(files[name], rng)})
        with capped(), suppress(UserError):
            for document in read_documents(CorpusConfig(files=path)):
                (document.text + document.language + (document.article or "")).encode()
        with capped(), suppress(UserError):
            load_corpus(path)
        with capped(), suppress(UserError):
            list(read_rows(path, ["en"]))


@pytest.mark.slow
def test_damage_to_any_format_is_the_users_error(save, layout):
    fuzz(layout, save, ROUNDS)


@pytest.mark.slow
def test_damage_to_a_chat_is_the_users_error(save):
    fuzz({"a.jsonl": CHAT}, save, 20 * ROUNDS)
