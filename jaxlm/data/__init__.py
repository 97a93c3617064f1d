"""Ids to `Batch`: windows, packing, padding and mixing."""

from jaxlm.data.batch import Batch, bucket, loss_mask, positions_in_document, shift
from jaxlm.data.config import DataConfig
from jaxlm.data.documents import TokenizedDocuments
from jaxlm.data.layouts import pack, pad, windows

__all__ = [
    "Batch",
    "DataConfig",
    "TokenizedDocuments",
    "bucket",
    "loss_mask",
    "pack",
    "pad",
    "positions_in_document",
    "shift",
    "windows",
]
