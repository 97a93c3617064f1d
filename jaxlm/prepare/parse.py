"""The first pass, from records to a part: parse each document, repair its text and list its lines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxlm.corpus import CorpusConfig, Document, MalformedRecord, Record, parse_record
from jaxlm.languages import UNKNOWN_LANGUAGE
from jaxlm.prepare.boilerplate import list_lines
from jaxlm.prepare.cleaning import clean_text, edit_texts
from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.filters.markup import strip_markup
from jaxlm.prepare.filters.masking import mask_text
from jaxlm.prepare.filters.mojibake import repair_mojibake
from jaxlm.prepare.filters.protocol import FilterChain, on_prose
from jaxlm.prepare.long_texts import cut_long_text
from jaxlm.prepare.parts import MALFORMED, Part, chain_part

EXTRACTED = ("markdown", "html", "mhtml", "pdf", "docx", "odt", "epub")
"""The formats whose readers take the text out of its markup."""


@dataclass(frozen=True)
class Parser:
    corpus: CorpusConfig
    config: PrepareConfig

    @property
    def settings(self) -> dict[str, object]:
        """The settings that decide its parts."""
        return self.config.model_dump(
            mode="json", include={"clean", "filter", "skip", "mask", "skip_malformed"}
        )

    def __call__(self, records: Sequence[Record]) -> Part:
        config, mask = self.config, partial(mask_text, kinds=self.config.mask)
        parsed = [(*each, record) for record in records for each in self._parse(record)]
        documents, reasons, origins = zip(*parsed, strict=True)
        chain = FilterChain(list(documents), list(reasons), [0] * len(documents), redact=mask)
        if config.clean:
            if "mojibake" not in config.skip:  # first, since it needs the control characters
                chain.apply("mojibake", on_prose(repair_mojibake))
            if "markup" not in config.skip:
                unextracted = [number for number in chain.kept() if self._may_hold_tags(origins[number])]
                chain.apply("markup", on_prose(strip_markup), unextracted)
            chain.documents = [edit_texts(each, clean_text) for each in chain.documents]
        if config.mask:  # dropped documents too, since the report quotes them
            chain.apply(
                "mask", lambda batch: [edit_texts(each, mask) for each in batch], range(len(documents))
            )
        candidates = chain.kept() if config.filter and "boilerplate" not in config.skip else []
        pages, lines = list_lines(chain.documents, candidates)
        return replace(chain_part(chain), pages=pages, lines=lines)

    def _may_hold_tags(self, record: Record) -> bool:
        """A tag that one of jaxlm's readers has left, or that `format = "text"` asks for, is content."""
        return record.kind != "html" and (record.config or self.corpus).format not in (*EXTRACTED, "text")

    def _parse(self, record: Record) -> Iterator[tuple[Document, str]]:
        """The record's documents, each with the reason to drop it, if there is one."""
        try:
            document = parse_record(record, self.corpus)
        except MalformedRecord as error:
            if not self.config.skip_malformed:
                raise
            cause = str(error).removeprefix(f"{record.place}: ")
            yield Document(cause, record.language or UNKNOWN_LANGUAGE, record.source, record.line), MALFORMED
            return
        for _, text in [(0, document.text)] if document.is_dialogue else cut_long_text(document.text):
            yield (document if text is document.text else replace(document, text=text)), ""
