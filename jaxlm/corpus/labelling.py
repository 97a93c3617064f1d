"""Documents → documents that each have one language: the user's label, or else the identifier's."""

from collections.abc import Sequence
from dataclasses import replace

from jaxlm.corpus.config import CorpusConfig
from jaxlm.corpus.documents import Document
from jaxlm.corpus.identifier import Identifier
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError
from jaxlm.languages import UNKNOWN_LANGUAGE, require_script
from jaxlm.unicode import excerpt

SHORTEST_SAMPLE, SAMPLE_CHARACTERS, MAX_SAMPLE_CHARACTERS = 1000, 1 << 20, 1 << 26


def load_identifier(config: CorpusConfig) -> Identifier:
    """The identifier that the config asks for, with the text of its samples."""
    samples = []
    for label, path in config.language_samples.items():
        text = CorpusFile.named(path).whole("utf-8", MAX_SAMPLE_CHARACTERS)
        if len(text.encode()) < SHORTEST_SAMPLE:
            raise UserError(f"{path} is too short to learn {label} from. Give a page or more of its text.")
        require_script(label, text, path)
        samples.append((label, excerpt(text, SAMPLE_CHARACTERS)))
    return Identifier(config.identifier and CorpusFile.named(config.identifier).path, tuple(samples))


def label_documents(documents: Sequence[Document], identifier: Identifier) -> list[list[Document]]:
    """For each document, itself if it has a label, or else a document for each language that it is in.

    Chats and prompts stay whole. The parts of one text share an `article`, and so a side of the split.
    """
    unlabelled = [each for each in documents if each.language == UNKNOWN_LANGUAGE]
    of_dialogues = iter(identifier.identify([each.text for each in unlabelled if each.is_dialogue]))
    of_prose = iter(identifier.split([each.text for each in unlabelled if not each.is_dialogue]))

    def label(document: Document) -> list[Document]:
        if document.language != UNKNOWN_LANGUAGE:
            return [document]
        if document.is_dialogue:
            return [replace(document, language=next(of_dialogues))]
        parts = next(of_prose)
        if len(parts) > 1 and not document.article:
            document = replace(document, article=f"{document.source}:{document.line}")
        return [replace(document, text=text, language=language) for language, text in parts]

    return list(map(label, documents))
