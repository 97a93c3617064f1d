"""Incremental detokenization, for streaming."""

from collections.abc import Sequence

from jaxlm.tokenizers.protocol import Tokenizer

_CONTEXT_TOKENS = 8


class StreamDecoder:
    """Decodes ids as they arrive after `context`, and gives only whole characters.

    Some tokenizers drop the space that opens a text, so new ids are always decoded behind a few older ones.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._restart([int(id) for id in context[-_CONTEXT_TOKENS:]])

    def _restart(self, ids: list[int]) -> None:
        self._ids = ids
        self._shown = len(self._tokenizer.decode(ids))

    def push(self, ids: Sequence[int]) -> str:
        """The text that `ids` complete."""
        self._ids += [int(id) for id in ids if self._tokenizer.token_bytes(int(id))]
        text = self._tokenizer.decode(self._ids)
        if text.endswith("\ufffd"):  # perhaps the first bytes of a character
            return self._show(text[:-1])
        piece = self._show(text)
        self._restart(self._ids[-_CONTEXT_TOKENS:])
        return piece

    def flush(self) -> str:
        """What is still held back when the ids end: an unfinished character, as U+FFFD."""
        return self._show(self._tokenizer.decode(self._ids))

    def _show(self, text: str) -> str:
        piece = text[self._shown :]
        self._shown += len(piece)
        return piece


def decode_after(tokenizer: Tokenizer, context: Sequence[int], ids: Sequence[int]) -> str:
    """The text that `ids` add to `context`, with the leading space that `decode(ids)` may drop."""
    decoder = StreamDecoder(tokenizer, context)
    return decoder.push(ids) + decoder.flush()
