"""Superscripts and subscripts in plain text, where 10⁸ must not become 108."""

import re

_PLAIN = "0123456789+-−–()"
_RAISED = str.maketrans(_PLAIN, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁽⁾")
_LOWERED = str.maketrans(_PLAIN, "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₍₎")
_NUMBER = re.compile(f"[{re.escape(_PLAIN)}]+")
# The endings of ordinals and abbreviations, as in 1st, 2e and Mme, are written on the line.
_EXPONENT = re.compile(r"[bcf-np-qu-z]|(?=.*[\d+−/-])[\w+−(-][\w+−/.,() -]{0,40}")


def superscript(text: str) -> str:
    """`8` → `⁸`, `n` → `^n` and `n+1` → `^(n+1)`. Words and marks such as `[1]` stay as they are."""
    core = text.strip()
    if _NUMBER.fullmatch(core):
        return text.translate(_RAISED)
    if _EXPONENT.fullmatch(core):
        return text.replace(core, f"^{core}" if len(core) == 1 else f"^({core})")
    return text


def subscript(text: str) -> str:
    return text.translate(_LOWERED) if _NUMBER.fullmatch(text.strip()) else text
