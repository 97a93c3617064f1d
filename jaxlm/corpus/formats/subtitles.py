"""SubRip, WebVTT and SubStation subtitles, as the words that are shown."""

import html
import re
from functools import reduce

from jaxlm.corpus.formats.items import Items, Reading, Segment
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError
from jaxlm.unicode import WIDE

MAX_CHARACTERS, MAX_CUE_CHARACTERS = 1 << 26, 10_000


def read_subtitles(file: CorpusFile, reading: Reading) -> Items:
    """A segment for each cue, keyed by its times, which its translations share."""
    import pysubs2

    text = file.whole(reading.config.encoding, MAX_CHARACTERS)
    if not text.strip():
        return
    is_substation = "[Events]" in text and "-->" not in text
    blocks = text.split("\n") if is_substation else re.split(r"\n\s*\n", text)
    if max(map(len, blocks if is_substation else text.split("-->"))) > MAX_CUE_CHARACTERS:
        raise UserError(f"{file.name} has a cue of over {MAX_CUE_CHARACTERS:,} characters. Split it.")
    is_webvtt = text.lstrip().startswith("WEBVTT")
    if is_webvtt:  # pysubs2 would take its comments, the names of cues and times within them for speech
        cues = (match[0] for block in blocks if (match := re.search(r"(?ms)^[^\n]*-->.*", block)))
        text = re.sub(r"<[\d:.]{1,20}>", "", "\n\n".join(cues))
    try:
        events = pysubs2.SSAFile.from_string(text, None if is_substation else "vtt" if is_webvtt else "srt")
        spoken = [(each, each.plaintext) for each in events if not each.is_comment and not each.is_drawing]
    except Exception as error:  # pysubs2 meets a damaged file with errors of several kinds
        raise UserError(f"Cannot read {file.name} as subtitles ({error}). Mend it.") from error
    for number, (cue, shown) in enumerate(spoken, 1):
        lines = (html.unescape(shown) if is_webvtt else shown).split("\n")
        words = reduce(_join, filter(None, map(str.strip, lines)), "")
        yield number, Segment(words, key=f"{cue.start}-{cue.end}")


def _join(before: str, line: str) -> str:
    """Join a cue's wrapped lines, with no space in Chinese and Japanese."""
    return before + line if not before or re.fullmatch(WIDE * 2, before[-1] + line[0]) else f"{before} {line}"
