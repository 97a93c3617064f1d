"""What a file's name says: its format and its language."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import langcodes

from jaxlm.languages import find_language, is_code, is_major, is_plainly_language


def _endings(endings: str, meaning: str) -> dict[str, str]:
    return {f".{ending}": meaning for ending in endings.split()}


FORMATS = {
    **_endings("txt", "text"),
    **_endings("xml", "xml"),
    **_endings("jsonl ndjson json arb", "json"),
    **_endings("xlsx xlsm", "xlsx"),
    **_endings("xliff xlf sdlxliff", "xliff"),
    **_endings("po pot", "po"),
    **_endings("srt vtt ass ssa", "subtitles"),
    **_endings("html htm xhtml", "html"),
    **_endings("mhtml mht", "mhtml"),
    **_endings("md markdown", "markdown"),
    **_endings("docx docm", "docx"),
    **_endings("odt odp", "odt"),
    **_endings("warc wet", "warc"),
    **{f".{name}": name for name in ("parquet", "csv", "tsv", "tmx", "pdf", "epub")},
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2", ".tgz": "gzip"}
# Read as one text, these would give a result, and a wrong one.
UNREADABLE_MARKUP = (
    "markup that jaxlm cannot read. Extract its text, or set format to text to take the markup too"
)
REFUSED = {
    **_endings("xls ods numbers arrow feather sqlite db", "a table of another kind. Save it as CSV or .xlsx"),
    **_endings("7z rar", "an archive of another kind. Unpack it and name the folder"),
    **_endings("doc rtf pptx pages", "a document of another kind. Save it as .docx, .odt or PDF"),
    **_endings("mo", "a compiled catalogue. Name its .po file"),
    **_endings(
        "sgm sgml svg ttml dfxp smi sbv tbx resx plist strings xcstrings properties ftl "
        "yaml yml toml ini ipynb conll conllu eaf js php json5 jsonc stringsdict resw tei lrc",
        UNREADABLE_MARKUP,
    ),
}

# NTREX files whose names mislead: cantons that read as countries, an unusual script, a second translation.
_NTREX = {
    "newstest2019-ref-2.spa.txt": "spa_Latn_ref2",
    "newstest2019-ref.gsw-BE.txt": "gsw_Latn_bern",
    "newstest2019-ref.gsw-ZH.txt": "gsw_Latn_zurich",
    "newstest2019-ref.shi.txt": "shi_Arab",
}
_BARE_CODE = re.compile(r"([a-z]{2,3})([-_][a-z]{2})?", re.IGNORECASE)
_FULL_CODE = re.compile(
    r"(?<![a-zA-Z])[a-z]{2,3}([-_][A-Z][a-z]{3}|[-_][A-Z]{2}){1,2}$|^[a-z]{2,3}[-_][a-z]{4}$"
)
WIDELY_WRITTEN = 5_000_000
_SPLIT = "train|test|dev|devtest|valid|val|eval|tst|src|tgt|ref|tok"
_SPLIT_AT_END = re.compile(rf"[-_ ]({_SPLIT}|part\d*|\d+)$", re.IGNORECASE)
_WORDS_IN_NAMES = re.compile("am|as|be|cv|he|hi|hr|id|in|io|is|it|lo|ml|my|no|oh|os|pi|pr|so|ts|uk|co|na|ok")
_ENDINGS_OF_CODE = re.compile("as|cs|el|gl|ml|pl|ps|rm|so|ss|sv|ts")
_OTHER_ENDINGS = re.compile("py|sh|mo|bak|png|gif|mov|wav|ogg|pkl|npy|npz|swp|mat|tex|sql|css|pyc|yml")


class Mention(NamedTuple):
    """A part of a name that may be a language."""

    label: str
    rest: str
    """The path without it, which a translation's file would share."""
    is_plain: bool


def split_name(path: str) -> tuple[str, str, str | None]:
    """`a/en.JSONL.gz` → `en`, `.jsonl`, `gzip`."""
    name = PurePosixPath(path.partition("?")[0] if "://" in path else path)
    if compression := COMPRESSIONS.get(name.suffix.lower()):
        name = name.with_suffix(".tar" if name.suffix.lower() == ".tgz" else "")
    return name.stem, name.suffix.lower(), compression


def known_formats(endings: Sequence[str] | None) -> dict[str, str]:
    """`FORMATS`, or only those of some endings."""
    if endings is None:
        return FORMATS
    dotted = (f".{ending.strip().lstrip('.').lower()}" for each in endings for ending in each.split(","))
    return {ending: FORMATS.get(ending, "text") for ending in dotted}


def code_in_name(path: str) -> str | None:
    """The code that `zh-TW.txt`, `train.en` or `wiki_gaz_Latn` holds; none for `train`, `dev` or `all`."""
    stem, ending, _ = split_name(path)
    for piece in reversed((stem if ending in FORMATS else stem + ending).split(".")):
        match = _FULL_CODE.search(piece)
        if match and find_language(match[0]):
            return match[0]
        match = _BARE_CODE.fullmatch(piece)
        if match and is_major(match[1].lower()):
            return piece if find_language(piece) else None
    return None


def name_languages(paths: Sequence[str], aligned: bool = False) -> list[Mention | None]:
    """The language of each file. `cat.txt` is Catalan beside `en.txt`, and alone it is about cats.

    Among files that are known to be `aligned`, any code counts.
    """
    found = [list(_mentions(path)) for path in paths]
    # `split` numbers its pieces part_aa, part_ab and so on.
    numbered = {
        "".join(match.groups()) for path in paths if (match := re.fullmatch(r"(.*[-_])aa(\..*|)", path))
    }
    found = [[each for each in own if each.rest not in numbered] for own in found]
    plain = [next((each for each in own if each.is_plain), None) for own in found]
    patterns = {each.rest for each in plain if each}
    return [
        sure
        or next((each for each in own if each.rest in patterns), None)
        or next((each for each in own if aligned and each.label in PurePosixPath(path).name.split(".")), None)
        for path, own, sure in zip(paths, found, plain, strict=True)
    ]


def document_language(path: str) -> Mention | None:
    """Only a plain code labels a web page or a document: `german/week1.md` may be notes on German."""
    return next((each for each in _mentions(path) if each.is_plain and is_code(each.label)), None)


def holds_lines(path: str, mention: Mention | None) -> bool:
    """Whether a file of no known format is text in a language, as `train.de` and `eng_Latn.dev` are."""
    ending = split_name(path)[1][1:]
    return mention is not None and (ending in mention.label.lower() or bool(re.fullmatch(_SPLIT, ending)))


def _mentions(path: str) -> Iterator[Mention]:
    """The parts of a path that may name a language, likeliest first: the name before its folders."""
    *folders, name = path.split("/")

    def mention(label: str, is_plain: bool, written: str | None = None) -> Mention:
        before, _, after = name.rpartition(written or label)
        return Mention(label, "/".join([*folders, before + after]), is_plain)

    if name in _NTREX:
        yield mention(_NTREX[name], True, name.split(".")[1])
    stem, ending, _ = split_name(name)
    is_format = ending in FORMATS or ending in REFUSED or _OTHER_ENDINGS.fullmatch(ending[1:])
    if code := code_in_name(f"{stem}.txt" if is_format else name):
        yield mention(code, f".{code}" != ending or not _ENDINGS_OF_CODE.fullmatch(code))
    for piece in reversed((stem if is_format else stem + ending).split(".")):
        piece = _SPLIT_AT_END.sub("", piece)
        if find_language(piece):
            yield mention(piece, is_plainly_language(piece) and not _ENDINGS_OF_CODE.fullmatch(piece))
        cuts = [match.start() for match in re.finditer(r"[-_ ]", piece)]
        for cut in cuts[-4:]:
            end = piece[cut + 1 :]
            if find_language(end):
                yield mention(end, piece[cut] != " " and _stands_alone(end))
        for cut in reversed(cuts[:2]):
            start = piece[:cut]
            if find_language(start):
                is_coded = _FULL_CODE.fullmatch(start) or (start.islower() and len(start) == 2)
                yield mention(start, bool(is_coded) and piece[cut] == "_" and _stands_alone(start))
    for index, folder in reversed(list(enumerate(folders))):
        if find_language(folder):
            rest = "/".join([*folders[:index], "", *folders[index + 1 :], name])
            yield Mention(folder, rest, _stands_alone(folder))


def _stands_alone(label: str) -> bool:
    """Whether it is a language with no other evidence. Two letters must name a widely written one."""
    if not is_plainly_language(label) or _WORDS_IN_NAMES.fullmatch(label.lower()):
        return False
    is_two_letters = len(label) == 2 and label.isascii()
    return not is_two_letters or langcodes.get(label.lower()).writing_population() > WIDELY_WRITTEN


def pair_in_name(text: str) -> tuple[str, str] | None:
    """The two languages of `en-th` or `news.en_zh-TW`."""
    for piece in reversed(text.split(".")):
        for cut in re.finditer(r"[-_2]", piece):
            pair = piece[: cut.start()], piece[cut.end() :]
            if all(map(is_plainly_language, pair)):
                return pair
    return None
