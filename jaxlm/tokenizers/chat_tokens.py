"""A chat template's output → ids, such that a user's text never becomes a control token or a markup tag."""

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
_TAG = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]")


def secret() -> str:
    """A random sentinel. It is digits, which pass through JSON, `repr` and changes of case."""
    return str(10**30 + secrets.randbelow(10**30))


GUARD = secret()
"""Inserted into a control token's spelling in a user's text, while the template runs."""


def any_of(spellings: Iterable[str]) -> str:
    return "(?:{})".format("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _unflagged_markup(tokenizer: HuggingFaceTokenizer) -> tuple[set[str], set[str]]:
    """Added tokens that are layout though not flagged as special: turn markers, and tags within a turn.

    DeepSeek's `<｜User｜>` is a turn marker, and Qwen's `<tool_call>` a tag. Gemma's `<table>` is only text.
    """
    added = tokenizer.pipeline.get_added_tokens_decoder().values()
    unflagged = {token.content for token in added if not token.special and _TAG.fullmatch(token.content)}
    source = tokenizer.chat_template or ""
    markers = unflagged.intersection(CONTROL_SPELLING.findall(source))
    written = f"{source}<think><tool_call><tool_response>".replace("/", "")  # a closing tag counts too
    tags = {each for each in unflagged if each.replace("/", "") in written or CONTROL_SPELLING.match(each)}
    return markers, tags - markers


def _with_special(tokenizer: HuggingFaceTokenizer, spellings: set[str]) -> HuggingFaceTokenizer:
    if not spellings:
        return tokenizer
    description = tokenizer.description()
    for token in description["added_tokens"]:
        token["special"] |= token["content"] in spellings
    return HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(json.dumps(description)), tokenizer.settings)


class TemplateEncoder:
    """Escapes the text that goes into a template (`guard`), and tokenizes what comes out (`encode`).

    `encode` swaps the unguarded control tokens and tags for sentinels, which alone become their ids.
    """

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        turn_markers, tags = _unflagged_markup(tokenizer)
        self.tokenizer = _with_special(tokenizer, turn_markers | tags)
        controls = self.tokenizer.control_tokens
        self.control = re.compile(f"{any_of(controls.keys() - tags)}(?!{GUARD})")
        self._markup = re.compile(f"{any_of(controls)}(?!{GUARD})")
        self._markup_start = re.compile(f"(?={any_of(controls)}).", re.DOTALL)
        self._control_start = re.compile(f"(?={any_of(controls.keys() - tags)}).", re.DOTALL)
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
        """Escape the control tokens and tags in every string of a value."""
        if isinstance(value, Mapping):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        return self._escaped(value, self._markup_start) if isinstance(value, str) else value

    def guard_reply(self, text: str) -> str:
        """Escape control tokens but not tags, since a model writes `<tool_call>` and `<think>` itself."""
        return self._escaped(text, self._control_start)

    def _escaped(self, text: str, starts: re.Pattern[str]) -> str:
        text = starts.sub(rf"\g<0>{GUARD}", well_formed(text))
        core = text.rstrip()  # the text that follows could finish a spelling
        return core + GUARD + text[len(core) :] if core.endswith(self._unfinished) else text

    def encode(self, text: str, after: str = "") -> list[int]:
        """The ids of `text` after the token `after`. Some tokenizers treat a text's start differently."""
        if after:
            return self.encode(after + text)[len(self.encode(after)) :]
        (encoding,) = self._pipeline.encode_batch_fast([self._marked(text)], add_special_tokens=False)
        if self._control_ids.isdisjoint(ids := encoding.ids):
            return [self._ids.get(id, id) for id in ids]
        return [id for id, _, _ in self._pieces(text)]  # the model itself matched a spelling, as Unigram can

    def encode_reply(self, prompt: str, reply: str, after: str = "") -> tuple[list[int], list[int], bool]:
        """The prompt's ids, the reply's ids after them, and whether the joined text gives the same ids."""
        read, both = self.encode(prompt, after), self.encode(prompt + reply, after)
        if both[: len(read)] == read:
            return read, both[len(read) :], True
        # A token spans the boundary, but at inference the prompt is tokenized alone. So the reply is
        # tokenized after a character that does not merge with it.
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
        return self._markup.sub(lambda match: self._markers[match[0]], text).replace(GUARD, "")

    def _pieces(self, text: str) -> list[tuple[int, int, int]]:
        """Each id, with its start and end in the marked text."""
        text = self._marked(text)
        encoding = self._pipeline.encode(text, add_special_tokens=False)
        return [
            (final, start, end)
            for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            for final in ([self._ids[id]] if id in self._ids else self.tokenizer.as_text(id, text[start:end]))
        ]
