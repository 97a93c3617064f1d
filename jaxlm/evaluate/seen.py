"""Contamination: which stretches of the scored text a model trained on, so that scores can leave them out."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import zip_longest
from typing import TypedDict

import numpy as np
from jaxtyping import Bool

from jaxlm.prepare import TokenStore
from jaxlm.prepare.contamination import held_passages
from jaxlm.prepare.letters import Span, byte_spans
from jaxlm.prepare.overlap import Chosen, Forms, Passages, ScoredPassages, united
from jaxlm.storage import fingerprint
from jaxlm.tokenizers import Tokenizer, well_formed

MOST_LEFT_OUT = 0.9
"""If training holds more of a row's text, the rest says nothing about it. All is then scored, and marked."""

LONGEST_CANNED_REPLY = 200
"""In bytes. To choose a label or a canned reply is the task, so it is seen only if its prompt is too."""

Trained = Sequence[tuple[TokenStore, Tokenizer] | None]
"""The stores that a model and its ancestors trained on. None stands for text that cannot be read."""


class Seen(TypedDict):
    """What training holds of some scored texts, which are named by fingerprint. JSON can hold it."""

    stretches: dict[str, list[Span]]
    """The characters of each text that training holds, if there are any."""
    leaked: dict[str, bool]
    """The texts that it gives away, beyond an idiom or an instruction that they share."""
    unchecked: bool
    """Whether there is more training text, which could not be searched."""


def seen_in_training(texts: Iterable[str], models: Sequence[Trained]) -> list[Seen]:
    """What each model has seen of these texts, and last what any of them has."""
    stores = {each[0].fingerprint: each for trained in models for each in trained if each}
    distinct = list(dict.fromkeys(texts)) if stores else []
    passages, forms = ScoredPassages(distinct), Forms(distinct)
    names = list(map(_name, distinct))

    @cache
    def held_in(store: str, index: Passages) -> Chosen:
        return held_passages(*stores[store], index)

    def held(trained: Trained, index: Passages) -> Chosen:
        found = (held_in(store.fingerprint, index) for store, _ in filter(None, trained))
        return np.any([np.zeros(len(index), bool), *found], axis=0)

    def seen(trained: Trained) -> Seen:
        both = (index.stretches(held(trained, index)) for index in (passages, forms))
        stretches = [united(own + more) if more else own for own, more in zip(*both, strict=True)]
        leaked = passages.are_leaked(held(trained, passages))
        return Seen(
            stretches={name: spans for name, spans in zip(names, stretches, strict=True) if spans},
            leaked={name: True for name, is_leaked in zip(names, leaked, strict=True) if is_leaked},
            unchecked=not all(trained),
        )

    return [*map(seen, models), seen([each for trained in models for each in trained])]


def stretches_of(text: str, seen: Seen | None) -> list[Span]:
    return seen["stretches"].get(_name(text), []) if seen and seen["stretches"] else []


def seen_bytes(text: str, seen: Seen | None, prompt: str | None = None) -> Bool[np.ndarray, " byte"]:
    """Whether training holds each byte of a text, or of the reply to a `prompt`."""
    is_seen, spans = np.zeros(len(text.encode()), bool), stretches_of(text, seen)
    for start, end in byte_spans(text, spans) if spans else ():
        is_seen[start:end] = True
    if seen and prompt and len(is_seen) <= LONGEST_CANNED_REPLY and is_seen.all():
        is_seen[:] = is_leaked(prompt, seen)
    return is_seen


def seen_share(texts: Sequence[str], seen: Seen | None, prompts: Iterable[str | None] = ()) -> float:
    """The share of these texts' bytes that training holds."""
    flags = [seen_bytes(text, seen, prompt) for text, prompt in zip_longest(texts, prompts)]
    return sum(int(each.sum()) for each in flags) / max(1, sum(map(len, flags)))


def is_leaked(text: str, seen: Seen) -> bool:
    return _name(text) in seen["leaked"]


def trained_on(share: float, seen: Seen) -> float | None:
    """A row's `trained_on`. To find nothing proves nothing, while some training text is unknown."""
    return None if seen["unchecked"] and not share else share


def _name(text: str) -> str:
    return fingerprint(well_formed(text))
