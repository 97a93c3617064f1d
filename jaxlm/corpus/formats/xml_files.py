"""Translation memories (TMX) and XLIFF, a unit at a time. No entity is expanded, and nothing is fetched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from lxml import etree

from jaxlm.corpus.formats.items import Items, NoText, Pair, Reading, Segment
from jaxlm.corpus.formats.markup import GAP, close_gaps, without_markup
from jaxlm.corpus.streams import MAX_BYTES, CorpusFile
from jaxlm.errors import UserError

MAX_UNIT_ELEMENTS = 100_000
LANG = "{http://www.w3.org/XML/1998/namespace}lang"
# These hold the tags of the file that was translated. Others, such as <hi> and <g>, hold its words.
CODES = ("bpt", "ept", "ph", "it", "ut", "x", "bx", "ex", "sc", "ec")
# Without `huge_tree`, libxml2 refuses nesting past 256 levels and one text past 10 MB.
_SAFE: dict[str, Any] = {"resolve_entities": False, "no_network": True, "load_dtd": False, "huge_tree": False}


def read_tmx(file: CorpusFile, reading: Reading) -> Items:
    for number, unit in enumerate(_units(file, "tmx", "tu")):
        for variant in unit.iterchildren("{*}tuv"):
            label = variant.get(LANG) or variant.get("lang")
            if not label:
                raise UserError(f"{file.name}, line {variant.sourceline}: a <tuv> lacks xml:lang. Add it.")
            yield variant.sourceline, Segment(_prose(variant.find("{*}seg")), label, str(number))


def read_xliff(file: CorpusFile, reading: Reading) -> Items:
    """Version 1 has `trans-unit`s, and version 2 `unit`s of `segment`s."""
    untranslatable = 0
    for unit in _units(file, "xliff", "trans-unit", "segment"):
        stated: dict[str, str] = {}
        for element in (*reversed(list(unit.iterancestors())), unit):
            stated |= element.attrib
        if stated.get("translate") == "no":
            untranslatable += 1
            continue
        source, target = unit.find("{*}source"), unit.find("{*}target")
        source_label = stated.get("source-language") or stated.get("srcLang") or _label(source)
        target_label = stated.get("target-language") or stated.get("trgLang") or _label(target)
        is_pending = target is not None and target.get("state") in ("new", "needs-translation")
        translation = "" if is_pending and _prose(target) == _prose(source) else _prose(target)
        yield unit.sourceline, Pair(Segment(_prose(source), source_label), Segment(translation, target_label))
    if untranslatable:
        reading.note(f'Passed over {untranslatable:,} unit(s) of {file.name} marked translate="no".')


def parse_xml(data: bytes) -> Any:
    """A part of a document. A ValueError says what is wrong with it."""
    try:
        root = etree.fromstring(data, etree.XMLParser(remove_comments=True, remove_pis=True, **_SAFE))
    except etree.XMLSyntaxError as error:
        raise ValueError(f"its XML is damaged, or past a limit ({error}). Save it again") from error
    declared = root.getroottree().docinfo.internalDTD
    if declared is not None and declared.entities():
        raise ValueError("it declares XML entities, which jaxlm does not expand. Save it again")
    return root


def check_xml(stream: IO[bytes], name: str) -> None:
    """Apply the same limits to XML that another parser will read."""

    class Discard:
        depth = 0

        def start(self, *_: object) -> None:
            self.depth += 1
            if self.depth > 256:
                raise UserError(f"{name} is nested more than 256 deep. Save it again.")

        def end(self, _: object) -> None:
            self.depth -= 1

        def doctype(self, *_: object) -> None:
            raise _declares_entities(name)

        def close(self) -> None:
            pass

    with _as_user_error(name):
        etree.parse(stream, etree.XMLParser(target=Discard(), **_SAFE))


def _units(file: CorpusFile, root: str, *names: str) -> Iterator[Any]:
    too_large = UserError(f"{file.name} holds more than {MAX_BYTES:,} bytes of XML. Split it.")
    if file.size > MAX_BYTES:
        raise too_large
    parser = etree.XMLPullParser(("start", "end"), remove_comments=True, remove_pis=True, **_SAFE)
    size = held = 0
    with file.open() as stream, _as_user_error(file.name):
        while piece := stream.read(1 << 16):
            size += len(piece)
            if size > MAX_BYTES:
                raise too_large
            parser.feed(piece)
            for event, element in parser.read_events():
                if event == "start":
                    if element.getparent() is None:
                        _check_root(element, root, file)
                    held += 1
                    if held > MAX_UNIT_ELEMENTS:
                        raise UserError(f"{file.name} has a unit of over {held - 1:,} elements. Split it.")
                elif local_name(element) in names:
                    yield element
                    held = 0
                    _forget(element)
        parser.close()


def _check_root(element: Any, root: str, file: CorpusFile) -> None:
    declared = element.getroottree().docinfo.internalDTD
    if declared is not None and declared.entities():
        raise _declares_entities(file.name)
    if local_name(element) != root:
        raise NoText(
            f"{file.name} opens with <{local_name(element)}>, not <{root}>. Export it as TMX or XLIFF."
        )


def _forget(unit: Any) -> None:
    unit.clear()
    for element in (unit, *unit.iterancestors()):
        while (parent := element.getparent()) is not None and element.getprevious() is not None:
            del parent[0]


@contextmanager
def _as_user_error(name: str) -> Iterator[None]:
    try:
        yield
    except (etree.XMLSyntaxError, UnicodeError) as error:
        raise UserError(f"Cannot read {name} as XML ({error}). Mend it, or export it again.") from error


def _declares_entities(name: str) -> UserError:
    return UserError(f"{name} declares XML entities, which jaxlm does not expand. Export it without them.")


def local_name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def _label(element: Any) -> str | None:
    return None if element is None else element.get(LANG)


def _prose(element: Any) -> str:
    def words(element: Any) -> str:
        inner = ((GAP if local_name(each) in CODES else words(each)) + (each.tail or "") for each in element)
        return (element.text or "") + "".join(inner)

    return "" if element is None else without_markup(close_gaps(words(element))).strip()
