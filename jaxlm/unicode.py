"""Unicode: well-formed text, code points and scripts."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from jaxtyping import Int, UInt8, UInt32

NO_SCRIPT = ""
HAN = ("Hani", "Hans", "Hant")
CJK = (*HAN, "Jpan", "Hang")
SCRIPTS_FIRST = (NO_SCRIPT, *CJK)
WIDE = "[\u2e80-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff65\U00020000-\U0003ffff]"
"""A pattern for a Chinese or Japanese character, or their punctuation."""
UNSPACED = WIDE[:-1] + "\u0e00-\u109f\u1780-\u17ff]"
"""Those, and Thai, Lao, Tibetan, Burmese and Khmer: the scripts with no spaces between words."""
CJK_WEIGHT = 3
"""A Chinese, Japanese or Korean character says about as much as this many letters."""


def well_formed(text: str) -> str:
    """The text with each lone surrogate, which JSON allows and UTF-8 cannot hold, as U+FFFD."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def code_points(text: str) -> UInt32[np.ndarray, " characters"]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


@cache
def script_table() -> tuple[tuple[str, ...], UInt8[np.ndarray, " code_points"]]:
    """ISO 15924 codes, and each code point's index among them. Digits and punctuation have `NO_SCRIPT`.

    Kana are `Jpan`. A Han character is `Hant` if only Big5 has it, `Hans` if only GB 2312 does, else `Hani`.
    """
    from fontTools.unicodedata import Scripts

    renamed = {"Hira": "Jpan", "Kana": "Jpan"} | dict.fromkeys(["Zyyy", "Zinh", "Zzzz"], NO_SCRIPT)
    scripts = [renamed.get(script, script) for script in Scripts.VALUES]
    names = tuple(dict.fromkeys([*SCRIPTS_FIRST, *scripts]))
    table = np.repeat(
        np.array(list(map(names.index, scripts)), np.uint8), np.diff([*Scripts.RANGES, 0x110000])
    )
    han = "".join(map(chr, range(0x4E00, 0xA000)))
    big5, gb2312 = (set(han.encode(codec, "ignore").decode(codec)) for codec in ("big5", "gb2312"))
    table[list(map(ord, big5 - gb2312))] = names.index("Hant")
    table[list(map(ord, gb2312 - big5))] = names.index("Hans")
    return names, table


def count_scripts(texts: Sequence[str]) -> Int[np.ndarray, "texts scripts"]:
    """How many letters each text has in each script of `script_table`."""
    names, table = script_table()
    scripts = table[code_points(well_formed("".join(texts)))]
    cells = np.repeat(np.arange(len(texts)) * len(names), list(map(len, texts))) + scripts
    counts = np.bincount(cells, minlength=len(texts) * len(names)).reshape(len(texts), len(names))
    counts[:, 0] = 0
    return counts


def main_scripts(counts: Int[np.ndarray, "texts scripts"]) -> list[str]:
    """The script that each text is mostly in. `Hani` is Chinese that could be Traditional or Simplified."""
    shared, simplified, traditional, kana, hangul = counts[:, 1 : 1 + len(CJK)].T
    han = shared + simplified + traditional
    within_cjk = np.select(
        [5 * hangul > han + kana, 10 * kana > han, traditional > simplified, simplified > traditional],
        [SCRIPTS_FIRST.index(script) for script in ("Hang", "Jpan", "Hant", "Hans")],
        SCRIPTS_FIRST.index("Hani"),
    )
    is_cjk = CJK_WEIGHT * (han + kana + hangul) > counts[:, len(SCRIPTS_FIRST) :].max(axis=1)
    names = script_table()[0]
    return [names[index] for index in np.where(is_cjk, within_cjk, counts.argmax(axis=1)).tolist()]


def script_of(text: str) -> str:
    """The ISO 15924 code of the script that the text is mostly in, or `NO_SCRIPT` if it has no letters."""
    return main_scripts(count_scripts([excerpt(text, 4000)]))[0]


def excerpt(text: str, size: int) -> str:
    """About `size` characters of a longer text, in up to eight pieces that are spread over it."""
    pieces = min(size // 50, 8)
    if len(text) <= size or pieces < 2:
        return text[:size]
    step = len(text) // pieces
    return " ".join(text[start : start + size // pieces] for start in range(0, pieces * step, step))
