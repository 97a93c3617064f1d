"""A store's held-out text, divided into a part that chooses the best step and a part for the verdict."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, groupby, pairwise

import numpy as np
from jaxtyping import Bool

from jaxlm.data import TokenizedDocuments
from jaxlm.evaluate.bits import Example
from jaxlm.evaluate.seen import MOST_LEFT_OUT, Seen, seen_share, stretches_of
from jaxlm.intervals import FEWEST_ITEMS
from jaxlm.prepare import TokenStore
from jaxlm.prepare.framing import boundaries
from jaxlm.prepare.letters import without_spans
from jaxlm.tokenizers import Tokenizer, new_token_pieces

EVERY = 3
"""One document in so many goes to the selection."""


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Each field is by language. Undivided, there is no selection."""

    tokenizer: Tokenizer
    texts: dict[str, list[str]]
    chats: dict[str, list[Example]]
    """These two are for the verdict."""
    selection_texts: dict[str, list[str]]
    selection_tokens: dict[str, TokenizedDocuments]

    def scored_texts(self) -> list[str]:
        prose = [text for part in (self.texts, self.selection_texts) for own in part.values() for text in own]
        chats = [chat for own in self.chats.values() for chat in own]
        return prose + [text for chat in chats for text in (chat.text, chat.prompt) if text]

    def selection(self, seen: Seen) -> dict[str, TokenizedDocuments]:
        """The selection part, with the stretches of prose that training holds cut out."""
        start, end = boundaries(self.tokenizer)
        documents = dict(self.selection_tokens)
        for name, texts in self.selection_texts.items():
            if seen_share(texts, seen) <= MOST_LEFT_OUT:
                texts = list(filter(None, (without_spans(each, stretches_of(each, seen)) for each in texts)))
            encoded = TokenizedDocuments.from_lists(
                [start + ids + end for ids in self.tokenizer.encode_batch(texts)]
            )
            documents[name] = replace(encoded, text_bytes=sum(len(text.encode()) for text in texts))
        return documents

    def chats_for(self, tokenizer: Tokenizer) -> dict[str, list[Example]]:
        """As the run lays them out, but with each token that this tokenizer lacks in its pieces."""
        pieces = new_token_pieces(tokenizer, self.tokenizer) if self.chats else {}

        def spelt(chat: Example) -> Example:
            ((ids, scored),) = chat.sequences
            parts = [pieces.get(id, [id]) for id in ids]
            flags = [flag for own, flag in zip(parts, scored, strict=True) for _ in own]
            return chat._replace(sequences=[([id for own in parts for id in own], flags)])

        return {name: list(map(spelt, chats)) for name, chats in self.chats.items()}


def read_held_out(store: TokenStore, tokenizer: Tokenizer, divided: bool) -> HeldOut:
    """The division depends only on the store, and puts the same places of every language on one side."""
    held_out = HeldOut(tokenizer, {}, {}, {}, {})
    for name, documents in store.validation.items():
        if documents.scored is None:
            texts = store.validation_texts(name)
            selection, held_out.texts[name] = _divide_texts(texts) if divided else ([], texts)
            if selection:
                held_out.selection_texts[name] = selection
            continue
        sides = 1 + documents.paired
        is_selected = np.repeat(_selected(len(documents.lengths) // sides), sides) & divided
        if is_selected.any():
            held_out.selection_tokens[name] = _subset(documents, is_selected)
        if not documents.paired:
            held_out.chats[name] = _chats(_subset(documents, ~is_selected), tokenizer)
    return held_out


def _selected(count: int) -> Bool[np.ndarray, " document"]:
    """Evenly spread, and leaving enough documents for an interval if there are more than that."""
    wanted = min(count // EVERY, count - FEWEST_ITEMS) if count > FEWEST_ITEMS else (count + 1) // EVERY
    return np.diff(np.arange(count + 1) * wanted // count) > 0


def _divide_texts(texts: Sequence[str]) -> tuple[list[str], list[str]]:
    """Whole documents if there are enough for both parts. Otherwise each gives the selection its end."""
    if len(texts) - len(texts) // EVERY >= FEWEST_ITEMS and len(texts) // EVERY >= FEWEST_ITEMS / 2:
        is_selected = _selected(len(texts))
        return list(compress(texts, is_selected)), list(compress(texts, ~is_selected))
    cuts = [(text, _cut(text)) for text in texts]
    return [text[cut:] for text, cut in cuts if text[cut:].strip()], [text[:cut] for text, cut in cuts]


def _cut(text: str) -> int:
    """Where a text's last third begins: at a line, a sentence or a word, if one is near."""
    aim = len(text) - len(text) // EVERY
    near = text[aim : aim + len(text) // EVERY // 2]
    found = re.search(r"\n+|。|[.!?](?= )", near) or re.search(r"(?= )", near)
    return aim + (found.end() if found else 0)


def _subset(documents: TokenizedDocuments, is_kept: Bool[np.ndarray, " document"]) -> TokenizedDocuments:
    assert documents.scored is not None
    kept_tokens = np.repeat(is_kept, documents.lengths)
    return replace(
        documents,
        tokens=documents.tokens[kept_tokens],
        offsets=np.cumsum([0, *documents.lengths[is_kept]]),
        scored=documents.scored[kept_tokens],
        text_bytes=round(documents.text_bytes * kept_tokens.mean()),
    )


def _chats(documents: TokenizedDocuments, tokenizer: Tokenizer) -> list[Example]:
    assert documents.scored is not None
    controls = set(tokenizer.control_tokens.values())
    is_reply = (documents.scored != 0) & ~np.isin(documents.tokens, list(controls))
    chats = []
    for start, end in pairwise(documents.offsets):
        ids, scored = documents.tokens[start:end], is_reply[start:end]
        runs = groupby(ids[: scored.argmax()].tolist(), controls.__contains__)
        prompt = "\n".join(tokenizer.decode(list(run)) for is_control, run in runs if not is_control)
        reply = tokenizer.decode(ids[scored].tolist())
        chats.append(Example(reply, [(ids.tolist(), scored.tolist())], article=prompt, prompt=prompt))
    return chats
