"""Pre-tokenization patterns: regular expressions that cut text into the words within which BPE merges."""

_CLITIC = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_JOINED = "\\p{L}\\p{M}\u200c\u200d"

PATTERNS = {
    "gpt2": r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
    "cl100k_base": (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
        r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
    ),
    "o200k_base": (
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}?|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
    ),
    "llama3": rf"{_CLITIC}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}",
    "qwen2": rf"{_CLITIC}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}",
    "qwen35": rf"{_CLITIC}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}",
    "joiners": (
        rf"[^\r\n\p{{N}}{_JOINED}]?[{_JOINED}]+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
    ),
}
"""Patterns that match all of any text, as tiktoken needs."""

SPLITS = {
    **{name: (pattern,) for name, pattern in PATTERNS.items()},
    "deepseek-v3": (
        r"\p{N}{1,3}",
        "[一-龥぀-ゟ゠-ヿ]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ),
    "bloom": (r" ?[^(\s|.,!?…。，、।۔،)]+",),
    "superbpe": (r"\p{N}+", r"(?=(\d{3})+(?!\d))"),
}
"""Sequences of patterns for the `tokenizers` library. Each in turn cuts the text round its matches."""


def for_oniguruma(pattern: str) -> str:
    """A pattern for Oniguruma, which reads `{1,3}+` as a repeat of repeats, and `$` as any line's end."""
    return pattern.replace("{1,3}+", "{1,3}").replace("+$", r"+\z")
