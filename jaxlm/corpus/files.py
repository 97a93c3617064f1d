"""Listing a corpus: paths, globs and URLs → the files to read, and why the others are left out."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from jaxlm.corpus.archives import is_archive, unpack
from jaxlm.corpus.columns import listed
from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.formats import MARKUP, by_content
from jaxlm.corpus.formats.items import NoText, Reading, ignore
from jaxlm.corpus.formats.whole_files import EXTRACTORS
from jaxlm.corpus.named import NAMED_CORPORA, fetch_corpus, is_named
from jaxlm.corpus.names import (
    FORMATS,
    REFUSED,
    UNREADABLE_MARKUP,
    document_language,
    holds_lines,
    known_formats,
    name_languages,
    split_name,
)
from jaxlm.corpus.records import read_lines
from jaxlm.corpus.siblings import DOCUMENT_IDS, Placed, find_siblings, name_own_varieties
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError
from jaxlm.progress import console

README_OR_LICENCE = re.compile(
    r"(?i:(readme|licen[cs]e|copying|copyright)(\.txt|\.md|\.html|\.pdf)?|readme[._-].*)|SOURCE\.md"
)
# A token store may be made inside the folder that it is made from.
STORE_FILES = ("tokens.bin", "lengths.bin", "scored.bin", "validation.jsonl", "store.json")
OUTPUT_RECORDS = ("run.json", "study.json", "jaxlm_tokenizer.json")
"""These mark a folder that jaxlm wrote, which may lie inside the corpus."""
OWN_FOLDERS = (".cleaned", ".unfinished")
HOST_CHECKSUMS = ("blob_id", "md5Hash", "crc32c", "ETag", "etag")
# A folder's tables may be about its text, as a list of sources is.
MAY_HOLD_NO_TEXT = (".csv", ".tsv", ".xlsx", ".xlsm", ".json")


@dataclass
class Listing:
    files: list[CorpusFile] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each file or hidden folder is left out."""

    def notes(self) -> list[str]:
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        return [f"Leaving out {listed(names)}: {reason}." for reason, names in by_reason.items()]


class _Found(NamedTuple):
    file: CorpusFile
    root: str
    """The folder that was named, or that holds what was."""

    @property
    def inner(self) -> str:
        return self.file.path.removeprefix(self.root).lstrip("/")


def find_files(config: CorpusConfig) -> list[CorpusFile]:
    """The files that the config names. Those left out are named on stderr."""
    listing = list_files(config)
    for note in listing.notes():
        console.print(note)
    return listing.files


def list_files(config: CorpusConfig, aligned: bool = False) -> Listing:
    """Each file once, in the config's order and then by name. `aligned` says that they are translations."""
    listing = Listing()
    found: dict[str, _Found] = {}
    for pattern in config.files:
        own = config.of_entry(pattern)
        for each in _expand(pattern, known_formats((own or config).endings), listing.skipped):
            file = each.file
            address = file.filesystem.unstrip_protocol(file.path) if file.filesystem else file.name
            if own:  # its settings hold, though a folder that was named has the file too
                found[address] = each._replace(file=replace(file, config=own))
            found.setdefault(address, each)
    id_files = [each.file for each in found.values() if _holds_ids(each, len(found))]
    aligned = aligned and len(found) > 1
    placed = _choose(
        [each for each in found.values() if not _holds_ids(each, len(found))], config, aligned, listing
    )
    if not placed:
        raise UserError(
            f"No text is at {', '.join(config.files)}. {' '.join(listing.notes()[:3]) or 'Check the path.'} "
            f"The corpora with names are {', '.join(NAMED_CORPORA)}."
        )
    files = find_siblings(name_own_varieties(placed, config, aligned), id_files)
    used = {file.siblings.document_ids.name for file in files if file.siblings and file.siblings.document_ids}
    listing.skipped |= {each.name: "ids for no file" for each in id_files if each.name not in used}
    if config.group_by in ("file", "folder"):
        groups = _shortest_names([_group_path(file, config.group_by) for file in files])
        files = [replace(file, group=group) for file, group in zip(files, groups, strict=True)]
    labels = Counter(file.label for file in files)
    listing.files = [replace(file, shares_label=labels[file.label] > 1) for file in files]
    for file in files:
        listing.skipped.pop(file.name, None)
    return listing


def _holds_ids(found: _Found, files: int) -> bool:
    return files > 1 and bool(DOCUMENT_IDS.fullmatch(found.inner.rpartition("/")[2]))


def _choose(found: Sequence[_Found], config: CorpusConfig, aligned: bool, listing: Listing) -> list[Placed]:
    """Each file that holds text, with its format and language. What was named outright is never skipped."""
    paths = [f"{PurePosixPath(each.root).name}/{each.inner}" for each in found]
    has_one_root = len({each.root for each in found}) == 1
    placed, refusals = [], []
    for (file, _), path, mention in zip(found, paths, name_languages(paths, aligned), strict=True):
        own, ending = file.config or config, split_name(file.path)[1]
        formats = known_formats(own.endings)
        format = own.format or formats.get(ending, "text")
        if format in (*EXTRACTORS, "warc"):
            mention = document_language(path)
        rest = mention.rest if mention else path
        rest = rest.partition("/")[2] if has_one_root else rest
        if is_named(file.name) and not file.in_folder:
            placed.append((file, file.name))
            continue
        file = replace(file, format=format, label=mention and mention.label)
        if not file.in_folder:
            if ending in REFUSED and not own.format:
                refusals.append(f"{file.name} is {REFUSED[ending]}.")
            placed.append((file, rest))
        elif ending not in formats and ending in FORMATS:
            listing.skipped[file.name] = "not among corpus.endings"
        elif ending not in formats and (ending in REFUSED or not holds_lines(file.path, mention)):
            listing.skipped[file.name] = REFUSED.get(ending, "an unknown ending. A glob takes any")
        elif ending == ".xml" and by_content(file, Reading(own)).format == MARKUP:
            listing.skipped[file.name] = UNREADABLE_MARKUP
        elif ending in MAY_HOLD_NO_TEXT and len(found) > 1 and not _holds_text(file, own):
            listing.skipped[file.name] = "no field or column of text. Name it with text_field"
        else:
            placed.append((file, rest))
    if refusals:
        raise UserError("\n  ".join(refusals))
    return placed


def _holds_text(file: CorpusFile, config: CorpusConfig) -> bool:
    try:
        next(read_lines(file, Reading(config, note=ignore)), None)
    except UserError as error:  # any other fault is reported when the file is read
        return not isinstance(error, NoText)
    return True


def _group_path(file: CorpusFile, group_by: str) -> tuple[str, ...]:
    if is_named(file.name):
        return (file.name,)
    folder = PurePosixPath(file.path if file.filesystem else file.name).parent.parts
    return (*folder, split_name(file.path)[0]) if group_by == "file" else folder


def _shortest_names(paths: Sequence[tuple[str, ...]]) -> list[str]:
    """The shortest ending that tells each path from the others, as in `web/train` and `books/train`."""
    owners = defaultdict(set)
    for path in paths:
        for start in range(len(path)):
            owners[path[start:]].add(path)
    ends = ([path[start:] for start in reversed(range(len(path)))] for path in paths)
    return [
        "/".join(next((end for end in own if len(owners[end]) == 1), path))
        for path, own in zip(paths, ends, strict=True)
    ]


def _expand(pattern: str, formats: dict[str, str], skipped: dict[str, str]) -> list[_Found]:
    if is_named(pattern):
        return [_Found(_named_corpus(pattern), "")]
    try:
        filesystem, path = fsspec.url_to_fs(pattern or "''")
        if filesystem.isfile(path):
            found = [
                _Found(_describe(filesystem, path, filesystem.info(path), pattern), os.path.dirname(path))
            ]
        elif filesystem.isdir(path):
            found = _inside(_describe_all(filesystem, filesystem.find(path, detail=True)), path, skipped)
            texts = [each for each in found if split_name(each.inner)[1] in formats]
            archives = [each for each in found if is_archive(each.inner)]
            if not texts and len(archives) == 1:
                found = [_Found(replace(archives[0].file, in_folder=None), path)]
        else:
            found = _matches(filesystem, path, skipped)
    except UserError:
        raise
    except Exception as error:  # each host's client has errors of its own
        raise UserError(
            f"Cannot open {pattern} ({error}). Check the address and your access to it."
        ) from error
    if not found:
        raise UserError(
            f"No text file is at {pattern}. Check the path, or name a corpus: {', '.join(NAMED_CORPORA)}."
        )
    expanded = []
    for each in found:
        is_packed = is_archive(each.file.path) and not each.file.in_folder
        expanded += _inside(unpack(each.file), "", skipped) if is_packed else [each]
    return [_Found(replace(file, may_be_empty=len(expanded) > 1), root) for file, root in expanded]


def _named_corpus(name: str) -> CorpusFile:
    if Path(name).exists():
        console.print(f"Reading the corpus called {name}. For your own file or folder, write ./{name}.")
    if name not in NAMED_CORPORA or NAMED_CORPORA[name].parallel:
        return CorpusFile(name, "parallel")
    return replace(CorpusFile.local(fetch_corpus(name)), name=name, label="eng_Latn")


def _inside(files: Sequence[CorpusFile], root: str, skipped: dict[str, str]) -> list[_Found]:
    """The files of a folder or an archive, without hidden ones, READMEs, licences and jaxlm's output."""
    stores = {os.path.dirname(file.path) for file in files if file.path.endswith(f"/{STORE_FILES[0]}")}
    outputs = {os.path.dirname(file.path) for file in files if os.path.basename(file.path) in OUTPUT_RECORDS}
    outputs.discard(root.rstrip("/"))
    kept = []
    for file in files:
        folder, name = os.path.split(file.path)
        inner = _Found(file, root).inner
        if hidden := re.search(r"(^|/)((\.|__MACOSX|~\$)[^/]*)", inner):
            if hidden[2] not in OWN_FOLDERS:
                skipped[file.name.removesuffix(inner[hidden.end() :])] = "hidden"
        elif folder in stores and name in STORE_FILES:
            skipped[os.path.dirname(file.name)] = "a token store"
        elif output := next((each for each in outputs if file.path.startswith(f"{each}/")), None):
            skipped[file.name.removesuffix(file.path[len(output) :])] = "made by jaxlm"
        elif README_OR_LICENCE.fullmatch(name):
            skipped[file.name] = "a README or a licence"
        else:
            kept.append(_Found(replace(file, in_folder=inner), root))
    return kept


def _matches(filesystem: Any, pattern: str, skipped: dict[str, str]) -> list[_Found]:
    """The files that a glob matches. As in a shell, a wildcard matches no hidden file."""
    root = os.path.dirname(re.split(r"[*?[]", pattern)[0])
    found = []
    for file in _describe_all(filesystem, filesystem.glob(pattern, detail=True)):
        folder, name = os.path.split(file.path)
        if re.search(r"/(\.|__MACOSX)", file.path.removeprefix(root)) and "/." not in pattern.removeprefix(
            root
        ):
            skipped[file.name] = "hidden"
        elif name in STORE_FILES and filesystem.exists(f"{folder}/{STORE_FILES[0]}"):
            skipped[os.path.dirname(file.name)] = "a token store"
        else:
            found.append(_Found(file, root))
    return found


def _describe_all(filesystem: Any, found: dict[str, dict[str, Any]]) -> list[CorpusFile]:
    return [
        _describe(filesystem, path, found[path])
        for path in sorted(found)
        if found[path]["type"] != "directory"
    ]


def _describe(filesystem: Any, path: str, info: dict[str, Any], name: str | None = None) -> CorpusFile:
    name = name or (path if isinstance(filesystem, LocalFileSystem) else filesystem.unstrip_protocol(path))
    checksum = next((str(info[key]) for key in HOST_CHECKSUMS if info.get(key)), None)
    return CorpusFile(name, "text", info["size"] or 0, filesystem, path, split_name(path)[2], checksum)
