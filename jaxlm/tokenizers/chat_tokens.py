"""A template's output to ids. Only control tokens that the template wrote become control ids."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.unicode import well_formed

CONTROL_SPELLING = re.compile(
    r"<[|｜][\w▁]+[|｜]>|<(?:start|end)_of_\w+>|\[/?(?:INST|[A-Z]+_[A-Z_]+)\]|\[gMASK\]|<sop>"
)
"""How published templates spell control tokens. Neither a file nor every model says which it has."""


def secret() -> str:
    """A mark that no text holds. It is digits, which pass through JSON, `repr` and changes of case."""
    return str(10**30 + secrets.randbelow(10**30))


GUARD = secret()
"""Breaks up a spelling in a user's text while the template runs."""


def any_of(spellings: Iterable[str]) -> str:
    return "(?:{})".format("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _with_turn_markers_special(tokenizer: HuggingFaceTokenizer) -> HuggingFaceTokenizer:
    """DeepSeek's tokenizers, for one, do not flag the tokens that open a turn as special."""
    added = tokenizer.pipeline.get_added_tokens_decoder().values()
    unflagged = {token.content for token in added if not token.special}
    if not (markers := unflagged.intersection(CONTROL_SPELLING.findall(tokenizer.chat_template or ""))):
        return tokenizer
    description = tokenizer.description()
    for token in description["added_tokens"]:
        token["special"] |= token["content"] in markers
    return HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(json.dumps(description)), tokenizer.settings)


class TemplateEncoder:
    """Users' text goes into a template through `guard`, and what the template wrote comes back to `encode`.

    There the unguarded control tokens are swapped for random markers, which alone stand for control ids.
    """

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self.tokenizer = _with_turn_markers_special(tokenizer)
        controls = self.tokenizer.control_tokens
        self.control = re.compile(f"{any_of(controls)}(?!{GUARD})")
        self._control_start = re.compile(f"(?={any_of(controls)}).", re.DOTALL)
        self._unfinished = tuple({spelling[:cut] for spelling in controls for cut in range(1, len(spelling))})

        self._control_ids = frozenset(controls.values())
        self._markers = {spelling: f"<{secret()}>" for spelling in controls}
        self._pipeline = tokenizers.Tokenizer.from_str(self.tokenizer.pipeline.to_str())
        self._pipeline.encode_special_tokens = True
        self._pipeline.post_processor = None  # it would trim the offsets
        self._pipeline.add_tokens(
            [
                tokenizers.AddedToken(marker, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for token in self._pipeline.get_added_tokens_decoder().values()
                if (marker := self._markers.get(token.content))
            ]
        )
        self._ids = {self._pipeline.token_to_id(self._markers[name]): id for name, id in controls.items()}

    def guard(self, value: Any) -> Any:
        """In every string, break each control token's spelling, and any that the next text could finish."""
        if isinstance(value, Mapping):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        if not isinstance(value, str):
            return value
        text = self._control_start.sub(rf"\g<0>{GUARD}", well_formed(value))
        core = text.rstrip()
        return core + GUARD + text[len(core) :] if core.endswith(self._unfinished) else text

    def encode(self, text: str, after: str = "") -> list[int]:
        """The ids of `text` where it follows the token `after`, since a text's start may be cut apart."""
        if after:
            return self.encode(after + text)[len(self.encode(after)) :]
        (encoding,) = self._pipeline.encode_batch_fast([self._marked(text)], add_special_tokens=False)
        if self._control_ids.isdisjoint(ids := encoding.ids):
            return [self._ids.get(id, id) for id in ids]
        return [id for id, _, _ in self._pieces(text)]  # the model itself matched a spelling, as Unigram can

    def encode_reply(self, prompt: str, reply: str, after: str = "") -> tuple[list[int], list[int], bool]:
        """The prompt's ids, those that must follow them, and whether the two texts as one give the same."""
        read, both = self.encode(prompt, after), self.encode(prompt + reply, after)
        if both[: len(read)] == read:
            return read, both[len(read) :], True
        # A token spans the seam, but a model gets its prompt alone. The reply follows what it cannot join.
        for lead in "\n0\0":
            before, both = self.encode(lead), self.encode(lead + reply)
            if both[: len(before)] == before:
                return read, both[len(before) :], False
        return read, self.encode(reply), False

    def encode_spans(self, text: str, spans: Iterable[tuple[int, int]]) -> tuple[list[int], list[bool]]:
        """The ids, and whether each touches one of these stretches of `text`."""
        inside = bytearray(len(self._marked(text)))
        for span in spans:
            start, end = (len(self._marked(text[:place])) for place in span)
            inside[start:end] = b"\1" * (end - start)
        pieces = self._pieces(text)
        return [id for id, _, _ in pieces], [any(inside[start:end]) for _, start, end in pieces]

    def _marked(self, text: str) -> str:
        return self.control.sub(lambda match: self._markers[match[0]], text).replace(GUARD, "")

    def _pieces(self, text: str) -> list[tuple[int, int, int]]:
        """Each id, with its start and end in the marked text."""
        text = self._marked(text)
        encoding = self._pipeline.encode(text, add_special_tokens=False)
        return [
            (final, start, end)
            for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            for final in ([self._ids[id]] if id in self._ids else self.tokenizer.as_text(id, text[start:end]))
        ]
