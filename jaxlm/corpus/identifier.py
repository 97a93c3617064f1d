"""Language identification: the language and script of a text, or of each of its paragraphs."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.corpus.naive_bayes import Guess, NaiveBayes, load_naive_bayes
from jaxlm.errors import UserError
from jaxlm.languages import UNKNOWN_LANGUAGE as UND
from jaxlm.languages import find_language, language_label
from jaxlm.unicode import CJK, NO_SCRIPT, count_scripts, excerpt, main_scripts, well_formed

BATCH = 1024
LEAST_SHARE, SMALLEST_PART = 0.02, 150
"""Some line of any long text is guessed wrongly. So a second language needs this share of a text's bytes,
and in the text's own script this many bytes."""


class Scrutiny(NamedTuple):
    """How hard to look at a text. Sizes are in UTF-8 bytes."""

    shortest: int
    """Anything shorter is not guessed at."""
    excerpt: int
    least_confidence: float


GLANCE = Scrutiny(shortest=12, excerpt=600, least_confidence=0.98)
TEXT = Scrutiny(shortest=12, excerpt=4000, least_confidence=0.5)
PARAGRAPH_GLANCE = Scrutiny(shortest=50, excerpt=64, least_confidence=0)
PARAGRAPH = Scrutiny(shortest=50, excerpt=400, least_confidence=0.97)
LINE_OF_MIXED_TEXT = Scrutiny(shortest=20, excerpt=400, least_confidence=0.5)

Part = tuple[str, str]
"""A language, and a text's paragraphs in it."""


@dataclass(frozen=True)
class Identifier:
    """A language identifier. It is cheap to make and to send to a worker, which loads its model once."""

    model: str | None = None
    """The path of a fastText model. Without one, py3langid's is used."""
    samples: tuple[tuple[str, str], ...] = ()
    """More languages to know: a label for each, and a sample of its text."""

    def __call__(self, text: str) -> str:
        """The text's language, as in `zho_Hant`, or `und` if that is unsure."""
        return self.identify([text])[0]

    def identify(self, texts: Sequence[str], scrutiny: Scrutiny = TEXT) -> list[str]:
        """Each text's language. Many at once take far less time than one by one."""
        labels = self._label(texts, GLANCE)
        closer = iter(
            self._label([text for text, label in zip(texts, labels, strict=True) if label == UND], scrutiny)
        )
        return [next(closer) if label == UND else label for label in labels]

    def split(self, texts: Sequence[str]) -> list[list[Part]]:
        """Each text's paragraphs, gathered by language. A text in one language stays whole."""
        languages = self.identify(texts)
        lines = [text.splitlines(keepends=True) for text in texts]
        # Most lines are plainly in their text's language, and only the others are looked at closely.
        suspects = [(index, line) for index, own in enumerate(lines) if len(own) > 1 for line in own]
        for scrutiny in PARAGRAPH_GLANCE, PARAGRAPH:
            labels = self._label([line for _, line in suspects], scrutiny)
            guessed = zip(suspects, labels, strict=True)
            foreign = [
                (index, line, label)
                for (index, line), label in guessed
                if label not in (languages[index], UND)
            ]
            suspects = [(index, line) for index, line, _ in foreign]
        sizes: Counter[tuple[int, str]] = Counter()
        for index, line, label in foreign:
            sizes[index, label] += _size(line)
        others = defaultdict(set)
        for (index, label), size in sizes.items():
            share = size / _size(texts[index])
            is_telling = size >= SMALLEST_PART or share > 0.2 or label[4:8] != languages[index][4:8]
            if share >= LEAST_SHARE and is_telling:
                others[index].add(label)
        return [
            self._gather(lines[index], {language, *others[index]}) if index in others else [(language, text)]
            for index, (language, text) in enumerate(zip(languages, texts, strict=True))
        ]

    def _gather(self, lines: list[str], languages: set[str]) -> list[Part]:
        """Lines that are unsure follow their neighbours, unless they are most of the text."""
        labels = [label if label in languages else UND for label in self._label(lines, PARAGRAPH)]
        sizes: Counter[str] = Counter()
        for line, label in zip(lines, labels, strict=True):
            sizes[label] += _size(line)
        unsure = sizes.pop(UND, 0)
        is_mostly_sure = unsure < sizes.total()
        if is_mostly_sure:
            likely = self._label(lines, LINE_OF_MIXED_TEXT)
            labels = [label if label in sizes else sure for label, sure in zip(likely, labels, strict=True)]
            labels = _follow_neighbours(lines, labels)
        rest = "".join(line for line, label in zip(lines, labels, strict=True) if label == UND)
        language = self(rest)
        if language == UND and is_mostly_sure:
            [(language, _)] = sizes.most_common(1)
        elif language == UND:  # a language that the model lacks, some of whose lines pass for the nearest one
            [nearest] = self._label([rest], TEXT._replace(least_confidence=0))
            labels = [UND if label == nearest else label for label in labels]
        gathered = defaultdict(list)
        for line, label in zip(lines, labels, strict=True):
            gathered[language if label == UND else label].append(line)
        if len(gathered) == 1:
            return [(next(iter(gathered)), "".join(lines))]
        return [(label, "".join(own).strip("\r\n")) for label, own in gathered.items()]

    def _label(self, texts: Sequence[str], scrutiny: Scrutiny) -> list[str]:
        labels, excerpts = [UND] * len(texts), {}
        for index, text in enumerate(texts):
            size = _size(text.strip())
            if size >= scrutiny.shortest:
                excerpts[index] = well_formed(excerpt(text, scrutiny.excerpt * len(text.strip()) // size))
        indices = iter(excerpts)
        while numbers := list(islice(indices, BATCH)):
            batch = [excerpts[index] for index in numbers]
            guesses = _load(self)(batch, main_scripts(count_scripts(batch)))
            for index, (label, confidence) in zip(numbers, guesses, strict=True):
                if confidence >= scrutiny.least_confidence:
                    labels[index] = label
        return labels


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _follow_neighbours(lines: list[str], labels: list[str]) -> list[str]:
    """An unsure line takes the label of the next sure line in its script, or else of the last."""
    scripts = [
        "Hani" if script in CJK else script
        for start in range(0, len(lines), BATCH)
        for script in main_scripts(count_scripts(lines[start : start + BATCH]))
    ]
    sure = defaultdict(list)
    for index, (script, label) in enumerate(zip(scripts, labels, strict=True)):
        if label != UND:
            sure[script].append(index)
    followed: list[str] = []
    for index, script in enumerate(scripts):
        if own := sure.get(script):
            followed.append(labels[own[min(bisect_left(own, index), len(own) - 1)]])
        else:
            followed.append(followed[-1] if script == NO_SCRIPT and followed else UND)
    return followed


@lru_cache(maxsize=2)
def _load(identifier: Identifier) -> Callable[[list[str], list[str]], list[Guess]]:
    taught = [(language_label(name, sample), sample) for name, sample in identifier.samples]
    bayes = load_naive_bayes() if taught or not identifier.model else None
    for label, sample in taught:
        bayes = bayes and bayes.taught(label, sample)
    fasttext = _load_fasttext(identifier.model) if identifier.model else None
    return partial(_guess, bayes, fasttext, {label for label, _ in taught})


def _guess(
    bayes: NaiveBayes | None, fasttext: Any, taught: set[str], texts: list[str], scripts: list[str]
) -> list[Guess]:
    """A taught language comes first. The script is counted, never guessed."""
    guesses = bayes(texts, scripts) if bayes else [(UND, 0.0)] * len(texts)
    for index, (label, confidence) in enumerate(guesses):
        if label in taught and (confidence > 0.5 or not fasttext):
            continue
        if fasttext:
            [name], [confidence] = fasttext.predict(" ".join(texts[index].split()))
            label = find_language(name.removeprefix("__label__")) or UND
        is_known = label[:3] not in (UND, "zxx") and scripts[index] not in (NO_SCRIPT, "Hani")
        guesses[index] = f"{label[:3]}_{scripts[index]}" if is_known else UND, confidence
    return guesses


def _load_fasttext(path: str) -> Any:
    try:
        import fasttext
    except ImportError:
        raise UserError("A fastText identifier needs an extra: pip install 'jaxlm[fasttext]'.") from None
    try:
        return fasttext.load_model(str(Path(path).expanduser()))
    except ValueError as error:
        raise UserError(
            f"Cannot load {path} as a fastText model ({error}). Name its .bin or .ftz file."
        ) from error
