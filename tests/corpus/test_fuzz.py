"""Damaged files give a result or a UserError, and never another error, a hang or a flood of memory.

Each file is first read whole, so that a reader which refused everything would fail. Damage that leaves a
file's meaning alone must leave its text alone too.
"""

import gzip
import io
import os
import random
import re
import zipfile
from collections import Counter
from contextlib import suppress

import pytest

from jaxlm.corpus import CorpusConfig, load_corpus, read_documents, read_rows
from jaxlm.errors import UserError
from tests.caps import capped
from tests.corpus.documents import DOCUMENTS, PARAGRAPHS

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


def resave(name, data, rng):
    """The same content, as another program might have saved it."""
    is_text = not data.startswith((b"PK", b"PAR1", b"%PDF", b"WARC", b"MIME"))
    if is_text and rng.random() < 0.5:
        data = data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
    if is_text and rng.random() < 0.5:
        data = data.decode().encode(rng.choice(["utf-8-sig", "utf-16"]))
    return (f"{name}.gz", gzip.compress(data)) if rng.random() < 0.5 else (name, data)


def read(path):
    return [(each.language, each.text) for each in read_documents(CorpusConfig(files=path))]


def fuzz(files, save, rounds, expected):
    """Returns how many of the damaged corpora were read, and how many refused."""
    files = {name: each.encode() if isinstance(each, str) else each for name, each in files.items()}
    whole = read(save(files))
    assert all(any(sentence in text for _, text in whole) for sentence in expected)
    outcomes = Counter()
    for seed in range(rounds):
        rng = random.Random(seed)
        name = rng.choice(list(files))
        if seed < 4:
            resaved = dict(resave(*each, rng) for each in files.items())
            assert read(save(resaved, f"{seed}/corpus")) == whole
        path = save(files | {name: damage(files[name], rng)})
        with capped():
            try:
                "".join(language + text for language, text in read(path)).encode()
                outcomes["read"] += 1
            except UserError as error:
                assert "corpus" in str(error)  # it names the file
                outcomes["refused"] += 1
        with capped(), suppress(UserError):
            load_corpus(path)
        with capped(), suppress(UserError):
            list(read_rows(path, ["en"]))
    return outcomes


@pytest.mark.slow
def test_damage_to_any_format_is_the_users_error(save, layout, sentences):
    fuzz(layout, save, ROUNDS, [line for lines in sentences.values() for line in lines])


@pytest.mark.slow
@pytest.mark.parametrize("name", DOCUMENTS)
def test_damage_to_a_document_is_the_users_error(save, name):
    fuzz({name: DOCUMENTS[name]()}, save, 3 * ROUNDS, PARAGRAPHS)


@pytest.mark.slow
def test_damage_to_a_chat_is_the_users_error(save):
    outcomes = fuzz({"a.jsonl": CHAT}, save, 20 * ROUNDS, ["Hi"])
    assert min(outcomes["read"], outcomes["refused"]) > ROUNDS
