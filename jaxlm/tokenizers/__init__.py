"""Text to ids and back: one protocol, its back ends, trainers and chat templates."""

from jaxlm.tokenizers.build import build_tokenizer
from jaxlm.tokenizers.chat import EncodedChat, chat_rows, encode_chat
from jaxlm.tokenizers.chat_setup import ChatConfig, with_chat
from jaxlm.tokenizers.config import TokenizerConfig
from jaxlm.tokenizers.extend import new_token_pieces
from jaxlm.tokenizers.labels import token_labels
from jaxlm.tokenizers.load import load_tokenizer, save_for_transformers
from jaxlm.tokenizers.padding import PaddedRows, encode_padded
from jaxlm.tokenizers.protocol import Tokenizer, start_id, without_document_start
from jaxlm.tokenizers.stream import StreamDecoder, decode_after
from jaxlm.unicode import well_formed

__all__ = [
    "ChatConfig",
    "EncodedChat",
    "PaddedRows",
    "StreamDecoder",
    "Tokenizer",
    "TokenizerConfig",
    "build_tokenizer",
    "chat_rows",
    "decode_after",
    "encode_chat",
    "encode_padded",
    "load_tokenizer",
    "new_token_pieces",
    "save_for_transformers",
    "start_id",
    "token_labels",
    "well_formed",
    "with_chat",
    "without_document_start",
]
