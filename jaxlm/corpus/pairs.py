"""Pairs of a source text and one translation → segments that line up across any number of languages."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from jaxlm.corpus.formats import read_items
from jaxlm.corpus.formats.items import Items, Pair, Reading, Segment, ignore
from jaxlm.corpus.streams import CorpusFile
from jaxlm.languages import language_label
from jaxlm.storage import fingerprint

EVERY_PART = ""
"""The part of a pair, whose key holds in any file."""
CATALOGUES = ("po", "xliff")

Labelled = tuple[str, str | None]


def unpair(items: Items, file: CorpusFile, reading: Reading) -> Iterator[tuple[int, str, object]]:
    """Each item with its part. A pair's key is its source text, which is given once however many share it."""
    uses: Counter[Labelled] = Counter()
    given: set[Labelled] = set()
    for line, item in items:
        if not isinstance(item, Pair):
            yield line, file.part, item
            continue
        source, target = item
        if not uses:
            given = _given_elsewhere(file, source.label, reading)
        key = _key(item, uses)
        if file.format in CATALOGUES and _says_more(file.label, target.label):
            target = target._replace(label=file.label)
        is_own_translation = _is_same(source.label, target.label)
        sentence = (key, _language(source))
        if sentence not in given:
            given.add(sentence)
            text = target.text if is_own_translation and target.text else source.text
            yield line, EVERY_PART, source._replace(key=key, text=text)
        if not is_own_translation and (target.text or target.label):
            yield line, EVERY_PART, target._replace(key=key)


def _key(pair: Pair, uses: Counter[Labelled]) -> str:
    """A hash of the source text, with a count: a second translation into one language is another sentence."""
    name = fingerprint([pair.source.key, pair.source.text])
    uses[name, _language(pair.target)] += 1
    return f"{name}.{uses[name, _language(pair.target)]}"


def source_of(key: str) -> str:
    """What all the translations of one text share."""
    return key.partition(".")[0]


def _language(segment: Segment) -> str | None:
    return segment.label and language_label(segment.label)


def _is_same(first: str | None, second: str | None) -> bool:
    return first is not None and second is not None and language_label(first) == language_label(second)


def _says_more(in_name: str | None, stated: str | None) -> bool:
    """Whether the file's name is the more exact label, as `zh-TW` is beside a stated `zh`."""
    if not in_name or not stated:
        return not stated
    return stated.isalpha() and language_label(in_name)[:3] == language_label(stated)[:3]


def _given_elsewhere(file: CorpusFile, label: str | None, reading: Reading) -> set[Labelled]:
    """The source texts that another locale's file gives: the source language's own, or else the first."""
    given: set[Labelled] = set()
    siblings = file.siblings
    if siblings is None or file.format not in CATALOGUES:
        return given
    for other in sorted(siblings.files, key=lambda each: not _is_same(each.label, label)):
        if other.name == file.name:
            break
        if other.name not in siblings.cache:
            uses: Counter[Labelled] = Counter()
            pairs = read_items(other, replace(reading, note=ignore))
            siblings.cache[other.name] = {(_key(pair, uses), _language(pair.source)) for _, pair in pairs}
        given |= siblings.cache[other.name]
    return given
