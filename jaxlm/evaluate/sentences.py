"""Finding real sentences for the wording test, and dropping the terms that they show to be ambiguous."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from icu4py.breakers import SentenceBreaker, WordBreaker

from jaxlm.corpus import Document
from jaxlm.errors import UserError
from jaxlm.evaluate.terms import Term, TermList
from jaxlm.storage import fingerprint

SENTENCE_BYTES = range(24, 241)
SHORT_BYTES = 80
LONGEST_TERM = 16  # in words and the spaces between them
FEWEST_SENTENCES = 2  # one may be an accident, such as part of a name
FEWEST_USES = 5  # in one corpus, to show that a side has its own use for a word
FOREIGN_SHARE = 0.2
"""A side that writes the other's word in more than this share of cases has a use for it."""


class Frame(NamedTuple):
    """A sentence with a gap for the term, in the script of the side that wrote it."""

    before: str
    after: str
    side: int


Frames = dict[Term, list[Frame]]
Uses = Counter[tuple[Term, int, int]]
"""By the term, the side that wrote the text, and the variety whose word it is."""


def find_frames(
    terms: TermList, corpora: Mapping[str, Iterable[Document]], most: int
) -> tuple[Frames, dict[Term, str]]:
    """Up to `most` sentences from each side for the terms that pass, commonest first; and why others fail."""
    found: dict[tuple[Term, int], set[Frame]] = defaultdict(set)
    all_uses: Uses = Counter()
    other_senses: set[Term] = set()
    for documents in corpora.values():
        uses, frames = _scan(terms, documents)
        all_uses += uses
        other_senses |= {t for t in terms.terms if _mixes(uses, t, 0) and uses[t, 0, 1] >= FEWEST_USES}
        for (term, side), each in frames.items():
            # A word may have one sense in one corpus and two in the next: in Wikipedia, 影片 is a film.
            if not (_mixes(uses, term, 0) or _mixes(uses, term, 1)):
                found[term, side] |= each
    kept: Frames = {}
    reasons: dict[Term, str] = {}
    taken: set[str] = set()
    for term in sorted(terms.terms, key=lambda term: -min(all_uses[term, side, side] for side in (0, 1))):
        sides = [sorted(found[term, side], key=_short_first) for side in (0, 1)]
        is_attested = min(map(len, sides)) >= min(most, FEWEST_SENTENCES)
        mixing = [side for side in (0, 1) if _mixes(all_uses, term, side) and not (side and is_attested)]
        mixing = [0] if term in other_senses else mixing
        if mixing:
            foreign = terms.in_script(term.words[1 - mixing[0]], 1 - mixing[0], mixing[0])
            reasons[term] = f"{terms.names[mixing[0]]} text also has {foreign}"
        elif not is_attested:
            reasons[term] = "too few sentences on one side" if any(sides) else "no sentence"
        elif taken & set(term.words):
            reasons[term] = "another term has one of its words"
        else:
            kept[term] = sides[0][:most] + sides[1][:most]
            taken.update(term.words)
    return kept, reasons


def definition_frames(terms: TermList) -> Frames:
    """Each side's definition and then the term. If a definition gives it away, the term stands alone."""
    frames: Frames = {}
    for term in terms.terms:
        spellings = {terms.in_script(word, w, s) for w, word in enumerate(term.words) for s in (0, 1)}
        usable = all(term.definitions) and not any(w in text for w in spellings for text in term.definitions)
        colon = "：" if terms.has_two_scripts else ": "
        frames[term] = [Frame(term.definitions[side] + colon if usable else "", "", side) for side in (0, 1)]
    return frames


def _short_first(frame: Frame) -> tuple[bool, str]:
    """A sort key: short sentences first, since they cost less to score, and then in hash order."""
    return len((frame.before + frame.after).encode()) > SHORT_BYTES, fingerprint(frame)


def _mixes(uses: Uses, term: Term, side: int) -> bool:
    own, foreign = uses[term, side, side], uses[term, side, 1 - side]
    return foreign > FOREIGN_SHARE * (own + foreign)


def _scan(terms: TermList, documents: Iterable[Document]) -> tuple[Uses, dict[tuple[Term, int], set[Frame]]]:
    """How often each side's text has each variety's word, and the sentences with their own side's once."""
    spellings: list[dict[str, list[tuple[Term, int]]]] = [defaultdict(list), defaultdict(list)]
    for term in terms.terms:
        for script in (0, 1):
            for variety, word in enumerate(term.words):
                spellings[script][terms.in_script(word, variety, script)].append((term, variety))
    beginnings = {word[:end] for each in spellings for word in each for end in range(1, len(word) + 1)}

    uses: Uses = Counter()
    frames: dict[tuple[Term, int], set[Frame]] = defaultdict(set)
    for side, sentence in _sentences(terms, documents):
        words = spellings[side or 0]
        spans = _whole_words(sentence, words, beginnings)
        hits = [((start, end), *each) for start, end in spans for each in words[sentence[start:end]]]
        for (start, end), term, variety in hits:
            # Where the text does not say whose it is, a sentence is on the side of the word that it has.
            writer = variety if side is None else side
            uses[term, writer, variety] += 1
            is_alone = sum(term == other for _, other, _ in hits) == 1
            if writer == variety and is_alone and len(sentence.encode()) in SENTENCE_BYTES:
                frames[term, writer].add(Frame(sentence[:start], sentence[end:], writer))
    return uses, frames


def _sentences(terms: TermList, documents: Iterable[Document]) -> Iterator[tuple[int | None, str]]:
    """The documents' sentences, each with its side if the labels tell the two varieties apart."""
    documents, labels = (
        list(documents),
        [each or name for each, name in zip(terms.languages, terms.names, strict=True)],
    )
    present = {document.language for document in documents}
    sides: dict[str, int | None]
    if terms.has_two_scripts or set(labels) <= present:
        sides = {label: side for side, label in enumerate(labels)}
    else:
        spoken = {each[:3] for each in terms.languages if each} or {each[:3] for each in present} - {"und"}
        if len(spoken) > 1:
            raise UserError("The corpus for the wording test has several languages. Choose with --languages.")
        sides = dict.fromkeys(each for each in present if each[:3] in (*spoken, "und"))
    for document in documents:
        if document.language in sides:
            yield from (
                (sides[document.language], each.strip()) for each in SentenceBreaker(document.text, "")
            )


def _whole_words(
    sentence: str, words: Container[str], beginnings: Container[str]
) -> Iterator[tuple[int, int]]:
    """The longest matches that ICU's word boundaries allow, so that 內存 is not found in 國內存在."""
    edges = list(accumulate(map(len, WordBreaker(sentence, "")), initial=0))
    reached = 0
    for index, start in enumerate(edges):
        if start < reached:
            continue
        for end in edges[index + 1 : index + 1 + LONGEST_TERM]:
            if sentence[start:end] not in beginnings:
                break
            reached = end if sentence[start:end] in words else reached
        if reached > start:
            yield start, reached
