"""llama.cpp's built-in pre-tokenizers. A GGUF file names one, and cannot hold a pattern of its own."""

from typing import NamedTuple

from jaxlm.tokenizers.patterns import PATTERNS, SPLITS, for_oniguruma

Splits = tuple[str, ...]
"""Patterns that split the text round their matches, each in turn."""


class PreTokenizer(NamedTuple):
    name: str
    caveat: str | None = None
    """The texts that llama.cpp splits otherwise, as it does for the published model."""


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_O200K, _CLITIC = PATTERNS["o200k_base"], r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_TEKKEN = _O200K.replace(_CLITIC, "").replace(r"\p{N}{1,3}", r"\p{N}")
_MARKS = "words with combining marks, as in Hindi and Thai, or with capitals outside ASCII"

PRE_TOKENIZERS: dict[Splits, PreTokenizer] = {
    (GPT2,): PreTokenizer("gpt-2"),
    (for_oniguruma(PATTERNS["gpt2"]),): PreTokenizer("gpt-2"),
    (r"\p{N}", GPT2): PreTokenizer("smollm"),
    SPLITS["llama3"]: PreTokenizer("dbrx"),
    (for_oniguruma(PATTERNS["cl100k_base"]),): PreTokenizer(
        "dbrx", "text that ends in spaces after a line break"
    ),
    (*SPLITS["bloom"], r"\p{N}"): PreTokenizer("viking"),
    **{SPLITS[name]: PreTokenizer(name) for name in ("qwen2", "qwen35", "deepseek-v3", "bloom", "superbpe")},
    (r"\d{1,3}(?=(?:\d{3})*\b)", _O200K): PreTokenizer("tiny_aya", "camelCase, and digits beside letters"),
    (_O200K,): PreTokenizer("gpt-4o", _MARKS),
    (_TEKKEN,): PreTokenizer("tekken", _MARKS),
}
TAKE_WHOLE_WORDS = ("llama-bpe", "llama3", "tekken")
"""These look a word up before they merge its bytes, as `ignore_merges` does."""


def _with_letters(pattern: str, upper: str, lower: str) -> str:
    return pattern.replace(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", upper).replace(
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", lower
    )


_ASCII_CASES = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
_EXACT = {each.name: splits for splits, each in reversed(PRE_TOKENIZERS.items())}
SPLITS_BY_NAME: dict[str, Splits] = _EXACT | {
    **dict.fromkeys(("llama-bpe", "llama3", "smaug-bpe"), _EXACT["dbrx"]),
    **dict.fromkeys(("command-r", "starcoder", "refact"), _EXACT["smollm"]),
    **dict.fromkeys(("stablelm2", "deepseek-r1-qwen"), _EXACT["qwen2"]),
    "olmo": _EXACT["gpt-2"],
    "gpt-4o": (_with_letters(_O200K, *_ASCII_CASES),),
    "tekken": (_with_letters(_TEKKEN, *_ASCII_CASES),),
    "tiny_aya": (r"\p{N}+", r"(?=(?:\p{N}{3})+\z)", _with_letters(_O200K, r"[\p{L}\p{M}]", r"[\p{L}\p{M}]")),
}
"""What llama.cpp does for each name, approximations included, so that a file is scored as it will run."""
