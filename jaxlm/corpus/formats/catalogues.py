"""gettext catalogues."""

import re

from jaxlm.corpus.formats.items import Items, Pair, Reading, Segment
from jaxlm.corpus.formats.markup import without_markup
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError

MAX_CHARACTERS = 1 << 26


def read_po(file: CorpusFile, reading: Reading) -> Items:
    """A pair for each message, with only its first plural form. The source is English unless stated."""
    from babel.messages.pofile import read_po  # slow to import, and seldom needed

    text = file.whole(reading.config.encoding, MAX_CHARACTERS)
    stated = dict(re.findall(r'^"((?:X-Source-)?Language): *([\w@-]+)', text, re.MULTILINE))
    # Babel would also parse the header's dates and charset, which are often wrong and never needed.
    lines = re.sub(
        r'(?m)^"(POT-Creation-Date|PO-Revision-Date|Content-Type|Plural-Forms|Language):.*', '""', text
    )
    try:
        catalogue = read_po(lines.split("\n"), ignore_obsolete=True, abort_invalid=True)
    except Exception as error:  # Babel meets a damaged catalogue with errors of several kinds
        raise UserError(f"Cannot read {file.name} as a gettext catalogue ({error}). Mend it.") from error
    source_label, target_label = stated.get("X-Source-Language", "en"), stated.get("Language")
    fuzzy = 0
    for message in catalogue:
        source, target = (
            each if isinstance(each, str) else each[0] for each in (message.id, message.string or "")
        )
        if source:
            fuzzy += bool(message.fuzzy and target)
            translation = Segment("" if message.fuzzy else without_markup(target), target_label)
            yield (
                message.lineno or 1,
                Pair(Segment(without_markup(source), source_label, message.context), translation),
            )
    if fuzzy:
        reading.note(f"Passed over {fuzzy:,} fuzzy translation(s) in {file.name}.")
