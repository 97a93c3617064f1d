"""Calibration text for an importance matrix: a sample of a run's training text, or of the user's files."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxlm.corpus import CorpusConfig, read_documents
from jaxlm.data.documents import TokenizedDocuments
from jaxlm.errors import UserError
from jaxlm.run.folder import RunFolder
from jaxlm.run.stores import reachable_store
from jaxlm.tokenizers import Tokenizer

CALIBRATION_TOKENS, PASSAGE_TOKENS = 8192, 256


def training_passages(run: RunFolder) -> list[str]:
    """Passages of the training split, which holds none of the text that the run is scored on."""
    store = reachable_store(run)
    if store is None:
        raise UserError(
            f"The tokens that {run} trained on are gone, and an importance matrix needs its language. "
            "Give text with --calibration FILE, but none that you will score."
        )
    return _passages(list(store.train.values()), run.read_tokenizer())


def file_passages(files: Sequence[str], tokenizer: Tokenizer) -> list[str]:
    """Passages from the start of each file."""
    corpora = [CorpusConfig.parse({"files": [file]}) for file in files]
    texts = [(document.text for document in read_documents(corpus)) for corpus in corpora]
    sources = [TokenizedDocuments.from_lists(list(_first_ids(each, tokenizer))) for each in texts]
    if empty := [file for file, source in zip(files, sources, strict=True) if not len(source.tokens)]:
        raise UserError(f"{empty[0]} holds no text to calibrate with. Give another file.")
    return _passages(sources, tokenizer)


def _first_ids(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    wanted = 16 * CALIBRATION_TOKENS
    for text in filter(str.strip, texts):
        ids = tokenizer.encode(text[: 8 * wanted] + "\n")
        yield ids
        wanted -= len(ids)
        if wanted <= 0:
            return


def _passages(sources: Sequence[TokenizedDocuments], tokenizer: Tokenizer) -> list[str]:
    """Evenly spaced passages, with an equal share for each source, so that a small language counts too."""
    share, passages = max(1, CALIBRATION_TOKENS // PASSAGE_TOKENS // len(sources)), []
    for source in sources:
        available = -(-len(source.tokens) // PASSAGE_TOKENS)
        for start in (
            np.linspace(0, available, min(share, available), endpoint=False).astype(int) * PASSAGE_TOKENS
        ):
            ids = source.tokens[int(start) : int(start) + PASSAGE_TOKENS].tolist()
            passages.append(tokenizer.decode(ids).strip("\ufffd"))  # a cut may fall inside a character
    return passages
