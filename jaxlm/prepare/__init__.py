"""Documents → a token store: filtering, deduplication, decontamination and the validation split."""

from jaxlm.prepare.cleaned import CleanedCorpus, clean_corpus
from jaxlm.prepare.cleaning import clean_text
from jaxlm.prepare.config import PrepareConfig
from jaxlm.prepare.contamination import trained_shares, without_test_text
from jaxlm.prepare.filters import Dropped, Filter
from jaxlm.prepare.overlap import document_texts, holds_test_text, read_test_texts, texts_fingerprint
from jaxlm.prepare.pipeline import (
    make_store,
    prepare,
    prepare_share,
    train_tokenizer,
    training_texts,
    write_cleaned,
)
from jaxlm.prepare.store import TokenStore, open_store

__all__ = [
    "CleanedCorpus",
    "Dropped",
    "Filter",
    "PrepareConfig",
    "TokenStore",
    "clean_corpus",
    "clean_text",
    "document_texts",
    "holds_test_text",
    "make_store",
    "open_store",
    "prepare",
    "prepare_share",
    "read_test_texts",
    "texts_fingerprint",
    "train_tokenizer",
    "trained_shares",
    "training_texts",
    "without_test_text",
    "write_cleaned",
]
