"""Which files translate each other: those whose names differ only in their language."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.formats.text import count_lines
from jaxlm.corpus.names import split_name
from jaxlm.corpus.streams import CorpusFile, Siblings
from jaxlm.errors import UserError

DOCUMENT_IDS = re.compile(r"document_ids\.(tsv|txt)|metadata_(?P<part>\w+)\.tsv", re.IGNORECASE)
MOST_OWN_VARIETIES, FEWEST_LINES = 20, 20

Placed = tuple[CorpusFile, str]
"""A file, with its path inside the corpus, less the name of its language."""


def name_own_varieties(placed: Sequence[Placed], config: CorpusConfig, aligned: bool) -> list[Placed]:
    """Label a text file with its own name if it lines up with a labelled one: it is the user's variety."""
    texts = defaultdict(list)
    for file, _ in placed:
        if file.format == "text":
            texts[file.path.rpartition("/")[0]].append(file)
    own = set()
    for files in texts.values():
        unnamed, named = [each for each in files if not each.label], [each for each in files if each.label]
        if named and unnamed and (aligned or len(unnamed) <= MOST_OWN_VARIETIES):
            near = [each for each in unnamed if aligned or named[0].size / 8 < each.size < 8 * named[0].size]
            length = _length(named[0], config) if near else 0
            if length > 1 or (length and aligned):
                own |= {each.name for each in near if _length(each, config) == length}
        elif aligned and len(unnamed) > 1 and not any(file.label for file, _ in placed):
            # With no language named, only the same and a telling number of lines shows translations.
            length = _length(unnamed[0], config) if len(unnamed) <= MOST_OWN_VARIETIES else 0
            if length >= FEWEST_LINES and all(_length(each, config) == length for each in unnamed):
                own |= {each.name for each in unnamed}

    def as_variety(file: CorpusFile, rest: str) -> Placed:
        stem = split_name(file.path)[0]
        before, _, after = rest.rpartition(stem)
        return replace(file, label=stem), before + after

    return [as_variety(file, rest) if file.name in own else (file, rest) for file, rest in placed]


def _length(file: CorpusFile, config: CorpusConfig) -> int:
    try:
        return count_lines(file, config)
    except UserError:  # it is reported when it is read, with any others
        return 0


def find_siblings(placed: Sequence[Placed], id_files: Sequence[CorpusFile]) -> list[CorpusFile]:
    """The files with their siblings, and their parts where a language has several, as `dev` and `test`."""
    named = [(file, rest) for file, rest in placed if file.label]
    repeats = Counter((file.format, file.language) for file, _ in named)
    repeated = {format for (format, _), count in repeats.items() if count > 1}
    folders = {file.format: rest.rpartition("/")[0] or "." for file, rest in reversed(named)}

    def part(file: CorpusFile, rest: str) -> str:
        if file.label and file.format not in repeated:
            return folders[file.format]
        return "/".join(dict.fromkeys(filter(None, re.split(r"[/.]", rest))))

    files = [replace(file, part=part(file, rest)) for file, rest in placed]
    parts = defaultdict(list)
    for file in files:
        if file.label:
            parts[file.format, file.part].append(file)
    siblings = {
        (format, title): Siblings(members, ids, are_documents=format in repeated)
        for (format, title), members in parts.items()
        if (ids := _document_ids(id_files, title) if format == "text" else None) or len(members) > 1
    }
    return [
        replace(file, siblings=siblings.get((file.format, file.part))) if file.label else file
        for file in files
    ]


def _document_ids(id_files: Sequence[CorpusFile], part: str) -> CorpusFile | None:
    """A part's file of document ids, from its own folder if that has one."""
    pieces = part.split("/")
    for file in sorted(id_files, key=lambda file: not set(file.path.split("/")[-2:-1]) & set(pieces)):
        match = DOCUMENT_IDS.fullmatch(file.path.rpartition("/")[2])
        if match and match["part"] in (None, *pieces):
            return file
    return None
