"""The parts of a byte-level tokenizer.json, which spells each byte as a printable character."""

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

BOS, EOS, UNK = "<|startoftext|>", "<|endoftext|>", "<|unknown|>"

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
_SPELL = {byte: 256 + index for index, byte in enumerate(_SHIFTED)}
_UNSPELL = {character: byte for byte, character in _SPELL.items()}


def spell(data: bytes) -> str:
    return data.decode("latin-1").translate(_SPELL)


def unspell(piece: str) -> bytes:
    try:
        return piece.translate(_UNSPELL).encode("latin-1")
    except UnicodeEncodeError:  # an entry written as plain text, which the library decodes as such
        return piece.encode()


def byte_level(model: tokenizers.models.Model, *patterns: str) -> tokenizers.Tokenizer:
    """A byte-level tokenizer that splits text by each pattern in turn, and gives the parts to `model`."""
    pipeline = tokenizers.Tokenizer(model)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def start_each_text(token: str, id: int) -> processors.PostProcessor:
    return processors.TemplateProcessing(f"{token} $A", f"{token} $A {token}:1 $B:1", [(token, id)])
