"""A language in a file's name may be its subject: `essay_french.txt` may be in English."""

from jaxlm.corpus.identifier import TEXT, Identifier
from jaxlm.errors import UserError
from jaxlm.languages import SCRIPT_SAMPLE, is_code, language_label, language_name
from jaxlm.unicode import excerpt

WELL_KNOWN = (
    "arb", "ces", "deu", "eng", "fin", "fra", "hun", "ind", "ita", "jpn", "lat", "nld", "pes", "pol", "por",
    "ron", "rus", "spa", "swe", "tur", "ukr", "vie", "zho",
)  # fmt: skip
"""The identifier tells these apart. Any other language might be mistaken for a neighbour."""
SURE = TEXT._replace(least_confidence=0.98)
FEWEST_BYTES = 60


def require_written_in(label: str, text: str, place: str) -> None:
    """Refuse a spelt-out name if the text is surely in another language, with no line in that one."""
    stated = language_label(label)[:3]
    if is_code(label) or stated not in WELL_KNOWN or len(text.encode(errors="replace")) < FEWEST_BYTES:
        return
    [found] = Identifier().identify([text], SURE)
    if found[:3] == stated or found[:3] not in WELL_KNOWN:
        return
    lines = excerpt(text, 25 * SCRIPT_SAMPLE).splitlines()
    if all(each[:3] != stated for each in Identifier().identify(lines, SURE)):
        raise UserError(
            f"{place} is labelled {label} by its path, but reads as {language_name(found)}. Put the right "
            f"code in place of {label}, or give the entry {{path='FILE',language='{found}'}}."
        )
