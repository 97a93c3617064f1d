"""Load a tokenizer by name, file, folder or hub id, and save one for transformers."""

import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, models

from jaxlm.errors import UserError
from jaxlm.storage import as_damage, read_record
from jaxlm.tokenizers.hub import download
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.protocol import Tokenizer
from jaxlm.tokenizers.rank_files import ENCODING_NAMES, named_encoding, read_rank_file
from jaxlm.tokenizers.ranks import RANK_FILE
from jaxlm.tokenizers.raw_bytes import ByteTokenizer
from jaxlm.tokenizers.record import FORMAT_VERSION, RECORD_FILE
from jaxlm.tokenizers.sentence_piece import MODEL_FILE, SentencePieceTokenizer
from jaxlm.tokenizers.settings import (
    ADDED_TOKENS,
    CONFIG,
    TEMPLATE_FOLDER,
    adds_to_vocabulary_file,
    read_json,
    with_settings,
)

HUB_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "config.json", RECORD_FILE),
    *("chat_template.jinja", f"{TEMPLATE_FOLDER}/*.jinja"),
)
_BACK_END_FILES = {"tokenizers": "tokenizer.json", "tiktoken": RANK_FILE, "sentencepiece": MODEL_FILE}


def load_tokenizer(spec: str | Path) -> Tokenizer:
    """`bytes`, a tiktoken encoding's name, a file, a folder (saved, Hugging Face or run) or a hub id."""
    if spec == "bytes":
        return ByteTokenizer()
    if spec in ENCODING_NAMES:
        return named_encoding(str(spec))
    path = Path(spec).expanduser()
    if spec and path.is_dir():
        return _read_folder(path, str(spec))
    if path.is_file():
        return _read_file(path)
    file, _, pattern = str(path).rpartition(":")
    if file and Path(file).is_file():
        return read_rank_file(Path(file), pattern)
    names_a_file = str(spec).startswith(("/", ".", "~")) or path.suffix in (".json", ".tiktoken", ".model")
    if isinstance(spec, Path) or names_a_file or not spec:
        raise UserError(
            f"There is no tokenizer at '{spec}'. Check the path, or give a hub id or an encoding's name."
        )
    try:
        folder = download(spec, HUB_FILES, show_progress=False)
    except UserError as error:
        if "/" in spec:
            raise
        raise UserError(f"{error} Built-in tokenizers: bytes, {', '.join(ENCODING_NAMES)}.") from error
    if patterns := further_files(folder):
        folder = download(spec, patterns, show_progress=False)
    return _read_folder(folder, spec)


def further_files(folder: Path) -> list[str]:
    """What to fetch after `HUB_FILES`: a vocabulary in another form than tokenizer.json, if one is needed."""
    is_needed = (folder / RECORD_FILE).exists() or not (folder / "tokenizer.json").exists()
    return ["*.model", "*.tiktoken", "encoding.json", ADDED_TOKENS, CONFIG] if is_needed else []


def save_for_transformers(tokenizer: Tokenizer, folder: Path) -> None:
    """Like `tokenizer.save`, and `AutoTokenizer.from_pretrained(folder)` gives the same ids."""
    tokenizer.to_hugging_face().write_files(folder)
    tokenizer.save(folder)


def _read_folder(folder: Path, name: str) -> Tokenizer:
    if (folder / RECORD_FILE).exists():
        with as_damage(folder / RECORD_FILE):
            back_end = read_record(folder / RECORD_FILE, "tokenizer", FORMAT_VERSION)["back_end"]
            file = None if back_end == "bytes" else _BACK_END_FILES[back_end]
        return _completed(_read_file(folder / file) if file else ByteTokenizer(), folder)
    for pattern in ("tokenizer.json", "*.model", "*.tiktoken"):
        if paths := sorted(folder.glob(pattern)):
            return _completed(_read_file(paths[0]), folder)
    if (folder / "tokenizer").is_dir():
        return _read_folder(folder / "tokenizer", name)
    raise UserError(f"{name} holds no tokenizer.json, .model or .tiktoken file. Give one that does.")


def _completed(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """A bare vocabulary file with the added tokens and chat template that its folder holds, if any."""
    if isinstance(tokenizer, HuggingFaceTokenizer) or not adds_to_vocabulary_file(
        folder, tokenizer.vocab_size
    ):
        return tokenizer
    if (folder / "tokenizer.json").exists():  # as in an export, whose own back end cannot hold them
        return _read_file(folder / "tokenizer.json")
    stated = read_json(folder / CONFIG)
    spaces = [key for key in ("legacy", "add_prefix_space") if stated.get(key) is False]
    if not isinstance(tokenizer, SentencePieceTokenizer) or (spaces and tokenizer.adds_space):
        raise UserError(
            f"{folder} has added tokens or a chat template, but no tokenizer.json. "
            "Load its tokenizer in transformers and call save_pretrained."
        )
    converted = tokenizer.to_hugging_face()
    return with_settings(converted.pipeline, folder, converted.settings)


def _read_file(path: Path) -> Tokenizer:
    with path.open("rb") as file:
        start = file.read(64)
    if path.suffix.lower() == ".json" or start.startswith(b"{"):
        return _read_tokenizer_json(path)
    # Llama 3's tokenizer.model is a rank file; SentencePiece's opens with the tags of its first piece.
    if start[:1] == start[2:3] == b"\n":
        return SentencePieceTokenizer(path.read_bytes(), str(path))
    return read_rank_file(path)


def _read_tokenizer_json(path: Path) -> HuggingFaceTokenizer:
    try:
        pipeline = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"Cannot read {path} as a UTF-8 tokenizer.json ({error}). Check the file.") from error
    if not pipeline.get_vocab_size():
        raise UserError(f"{path} has an empty vocabulary. Train the tokenizer before saving it.")
    if pipeline.decoder is None and (decoder := _implied_decoder(pipeline)):
        pipeline.decoder = decoder
    # Files beside some-other.json may describe another tokenizer.
    return with_settings(pipeline, path.parent if path.name == "tokenizer.json" else None, {})


def _implied_decoder(pipeline: tokenizers.Tokenizer) -> decoders.Decoder | None:
    """The decoder for a file that lacks one, where `Ġcat` would be taken for the token's own text."""
    splitting = json.loads(pipeline.to_str())["pre_tokenizer"] or {"pretokenizers": []}
    steps = {step["type"]: step for step in splitting.get("pretokenizers", [splitting])}
    if "ByteLevel" in steps:
        return decoders.ByteLevel()
    if spaces := steps.get("Metaspace"):
        return decoders.Metaspace(spaces["replacement"], spaces["prepend_scheme"])
    if isinstance(pipeline.model, models.WordPiece):
        return decoders.WordPiece(pipeline.model.continuing_subword_prefix, cleanup=False)
    return None
