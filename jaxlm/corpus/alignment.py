"""Holding a corpus's lines in memory, and lining up those that translate each other."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from jaxlm.corpus import streams
from jaxlm.corpus.archives import is_archive
from jaxlm.corpus.columns import Selection, listed
from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.documents import parse_record
from jaxlm.corpus.files import list_files
from jaxlm.corpus.formats.items import Reading
from jaxlm.corpus.languages import UNKNOWN_LANGUAGE, leaves_script_open
from jaxlm.corpus.named import NAMED_CORPORA, fetch_corpus
from jaxlm.corpus.records import Record, read_lines
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError

Part = dict[str, dict[str, Record]]
"""Each language's records, by the key that translations share."""


@dataclass
class Gathered:
    name: str
    files: dict[str, CorpusFile]
    notes: list[str]
    languages: dict[str, list[Record]] = field(default_factory=dict)
    """Records of text, by language. The file of a language that is not wanted is not read."""
    is_part: bool = False

    @property
    def looks_parallel(self) -> bool:
        """Text files in several languages are taken for translations. Other formats show it by their keys."""
        texts = {file.language for file in self.files.values() if file.format == "text" and file.label}
        if self.is_part or len(texts) > 1:
            return True
        first: dict[object, str | None] = {}
        records = (each for own in self.languages.values() for each in own if each.key)
        return any(first.setdefault(each.key, each.language) != each.language for each in records)


def gather(corpus: str | Path, selection: Selection, parallel: bool | None, **settings: object) -> Gathered:
    path, part = _locate(corpus)
    config = CorpusConfig.parse({**settings, "files": path, "unit": "lines"})
    is_several = is_archive(path) or not Path(path).is_file()
    listing = list_files(config, aligned=is_several and parallel is not False)
    files = [file for file in listing.files if part is None or part in file.part.split("/")]
    if not files:
        parts = dict.fromkeys(file.part for file in listing.files)
        raise UserError(f"{corpus} has no part called {part}. It has {listed(parts)}.")
    notes = [] if str(corpus).partition(":")[0] in NAMED_CORPORA else listing.notes()
    text = Gathered(
        str(corpus), {file.name: file for file in files}, notes, is_part=bool(part and parallel is None)
    )
    reading, size = Reading(config, notes.append, selection.names, whole=True), 0
    for file in files:
        is_settled = file.format == "text" and file.label and not leaves_script_open(file.label)
        if is_settled and not selection.may_want(str(file.language)):
            text.languages.setdefault(str(file.language), [])
            continue
        for record in read_lines(file, reading):
            if record.kind != "text":
                document = parse_record(record, config)
                record = record._replace(value=document.text, kind="text", language=document.language)
            if (size := size + len(record.value)) > streams.MAX_BYTES:
                raise UserError(
                    f"{corpus} holds more than {streams.MAX_BYTES:,} characters. Measure a sample of it."
                )
            text.languages.setdefault(record.language or UNKNOWN_LANGUAGE, []).append(record)
    return text


def _locate(corpus: str | Path) -> tuple[str, str | None]:
    """Where a corpus is, and the part asked for after a colon. A name wins over a path: write `./sample`."""
    name, _, part = str(corpus).rpartition(":")
    for candidate, chosen in (corpus, None), (name, part):
        if candidate in NAMED_CORPORA:
            return str(fetch_corpus(str(candidate))), chosen
        if candidate and (path := Path(candidate).expanduser()).exists():
            return f"./{path}" if str(path).partition(":")[0] in NAMED_CORPORA else str(path), chosen
    if "://" in str(corpus) or set(str(corpus)) & set("*?["):
        return str(corpus), None
    raise UserError(f"There is no corpus at {corpus}. Give a path, or one of {', '.join(NAMED_CORPORA)}.")


def align(text: Gathered, selection: Selection) -> tuple[dict[str, list[str]], list[str]]:
    """Each language's lines, and the document of each line."""
    _drop_strays(text)
    if not text.languages or UNKNOWN_LANGUAGE in text.languages:
        raise UserError(
            f"{text.name} is not parallel text. Give a folder or archive with a file per language, "
            "a table with a column per language, or a file of translations such as TMX."
        )
    names = list(text.languages) if len(text.files) == 1 else sorted(text.languages)
    lines: dict[str, list[str]] = {language: [] for language in selection.among(names, text.name)}
    document_ids: list[str] = []
    incomplete = total = 0
    for title, part in _parts(text, lines).items():
        first = next(iter(next(iter(part.values())).values()))
        by_line = first.alignment == "line"
        if by_line:
            _require_same_length(part, title, lines, text.name)
        keys = list(
            dict.fromkeys(key for own in part.values() for key, each in own.items() if each.value.strip())
        )
        if first.alignment != "key":
            _require_filled(part, keys, by_line)
        whole = [
            key
            for key in keys
            if all(key in part.get(name, ()) and part[name][key].value.strip() for name in lines)
        ]
        incomplete, total = incomplete + len(keys) - len(whole), total + len(keys)
        for language in lines if whole else ():
            lines[language] += [part[language][key].value for key in whole]
        for key in whole:
            own_name = (
                f"{title}:{part[next(iter(lines))][key].line - 1}" if by_line else str(len(document_ids))
            )
            document_ids.append(part[next(iter(lines))][key].document or own_name)
    _report_gaps(text, incomplete, total)
    if padded := sum(
        each.counted_in == "row" and each.value != each.value.strip()
        for name in lines
        for each in text.languages[name]
    ):
        text.notes.append(f"Spaces at the edge of {padded:,} cell(s) count as text.")
    return lines, document_ids


def _drop_strays(text: Gathered) -> None:
    """Beside translations, files that line up with nothing."""
    records = [each for own in text.languages.values() for each in own]
    aligned = {each.source for each in records if each.key and each.language}
    if aligned and (strays := {each.source for each in records} - aligned):
        text.notes.append(f"Passed over {listed(sorted(strays))}: it lines up with no other language.")
        kept = {
            name: [each for each in own if each.source in aligned] for name, own in text.languages.items()
        }
        text.languages = {name: own for name, own in kept.items() if own or not text.languages[name]}


def _parts(text: Gathered, languages: Iterable[str]) -> dict[str, Part]:
    """Records without keys are lined up by their order, and so are those that repeat a key."""
    parts: dict[str, Part] = {}
    for language in languages:
        uses: Counter[object] = Counter()
        for record in text.languages[language]:
            title, key = record.key or (text.files[record.source].part, "")
            own = parts.setdefault(title, {}).setdefault(language, {})
            if not key or key in own:
                if key and (other := own[key]).source != record.source:
                    if title == "":  # files of pairs may each hold the source text
                        continue
                    raise UserError(
                        f"{other.source} and {record.source} are both {language}. "
                        "Remove one, or add a region as in en-GB."
                    )
                uses[title, key] += 1
                key = f"{key}#{uses[title, key]}" if key else str(uses[title, key])
            own[key] = record
        if not text.languages[language]:
            raise UserError(f"{text.name} holds no text in {language}. Leave it out with --languages.")
    return parts


def _require_same_length(part: Part, title: str, languages: Iterable[str], corpus: str) -> None:
    if missing := [language for language in languages if language not in part]:
        raise UserError(
            f"{corpus} has no {listed(missing)} for {title}. Add it, or pick a part, as in {corpus}:dev."
        )
    lengths = {(last := next(reversed(own.values()))).source: last.line for own in part.values()}
    [(usual, _)] = Counter(lengths.values()).most_common(1)
    if odd := [f"{name} has {length:,}" for name, length in lengths.items() if length != usual]:
        typical = next(name for name, length in lengths.items() if length == usual)
        raise UserError(
            f"The files do not line up: {typical} has {usual:,} lines, but {listed(odd)}. "
            "Align them, or pass --no-parallel if they are not translations."
        )


def _require_filled(part: Part, keys: list[str], by_line: bool) -> None:
    """A missing translation would look cheap."""
    for language, own in part.items():
        if empty := [
            own[key].line if key in own else key
            for key in keys
            if key not in own or not own[key].value.strip()
        ]:
            source = next(iter(own.values())).source
            where = f"{source} is empty at line" if by_line else f"{language} in {source} is empty in row"
            raise UserError(
                f"{where} {listed(empty)}, where other languages have text. "
                "Fill or delete it in every language, or leave this one out with --languages."
            )


def _report_gaps(text: Gathered, incomplete: int, total: int) -> None:
    """Catalogues are seldom translated in full, so the texts that every language has are compared."""
    are_cues = any(file.format == "subtitles" for file in text.files.values())
    if incomplete and (incomplete == total or (are_cues and incomplete > total / 2)):
        raise UserError(
            f"{incomplete:,} of the {total:,} texts of {text.name} lack a translation into some language. "
            "Choose fewer --languages, or pass --no-parallel."
        )
    if incomplete:
        text.notes.append(f"Left out {incomplete:,} of {total:,} texts, which some language lacks.")
