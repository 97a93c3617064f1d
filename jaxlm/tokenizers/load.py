"""From what the user typed to a tokenizer, and from a tokenizer to transformers."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models

from jaxlm.errors import UserError
from jaxlm.storage import as_damage, read_record
from jaxlm.tokenizers.hub import download
from jaxlm.tokenizers.hugging_face import DOCUMENT_START, ROLES, HuggingFaceTokenizer
from jaxlm.tokenizers.protocol import Tokenizer
from jaxlm.tokenizers.rank_files import ENCODING_NAMES, named_encoding, read_rank_file
from jaxlm.tokenizers.ranks import RANK_FILE
from jaxlm.tokenizers.raw_bytes import ByteTokenizer
from jaxlm.tokenizers.record import FORMAT_VERSION, RECORD_FILE
from jaxlm.tokenizers.sentence_piece import MODEL_FILE, SentencePieceTokenizer

HUB_FILES = ("tokenizer*.json", "special_tokens_map.json", "config.json", "chat_template.jinja", RECORD_FILE)
OTHER_HUB_FILES = ("*.model", "*.tiktoken", "encoding.json")
"""Fetched only where no tokenizer.json stands for them."""
_BACK_END_FILES = {"tokenizers": "tokenizer.json", "tiktoken": RANK_FILE, "sentencepiece": MODEL_FILE}
_USUAL_SPELLINGS = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[CLS]"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "[SEP]"),
    "pad_token": ("<pad>", "[PAD]"),
}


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
    if (folder / RECORD_FILE).exists() or not (folder / "tokenizer.json").exists():
        folder = download(spec, OTHER_HUB_FILES, show_progress=False)
    return _read_folder(folder, spec)


def save_for_transformers(tokenizer: Tokenizer, folder: Path) -> None:
    """Like `tokenizer.save`, and `AutoTokenizer.from_pretrained(folder)` gives the same ids."""
    tokenizer.to_hugging_face().write_files(folder)
    tokenizer.save(folder)


def _read_folder(folder: Path, name: str) -> Tokenizer:
    if (folder / RECORD_FILE).exists():
        with as_damage(folder / RECORD_FILE):
            back_end = read_record(folder / RECORD_FILE, "tokenizer", FORMAT_VERSION)["back_end"]
            file = None if back_end == "bytes" else _BACK_END_FILES[back_end]
        return _read_file(folder / file) if file else ByteTokenizer()
    for pattern in ("tokenizer.json", "*.model", "*.tiktoken"):
        if paths := sorted(folder.glob(pattern)):
            return _read_file(paths[0])
    if (folder / "tokenizer").is_dir():
        return _read_folder(folder / "tokenizer", name)
    raise UserError(f"{name} holds no tokenizer.json, .model or .tiktoken file. Give one that does.")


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
    settings = _read_settings(path.parent, pipeline) if path.name == "tokenizer.json" else {}
    special = {token.content for token in pipeline.get_added_tokens_decoder().values() if token.special}
    for role, spellings in _USUAL_SPELLINGS.items():
        if role not in settings and (found := [token for token in spellings if token in special]):
            settings[role] = found[0]
    tokenizer = HuggingFaceTokenizer(pipeline, settings)
    if (stated := settings.get(DOCUMENT_START)) and pipeline.token_to_id(str(stated)) is None:
        raise UserError(f"{DOCUMENT_START} beside {path} is {stated!r}, which is no token. Name one that is.")
    # What jaxlm saved is taken at its word, since a model may have trained with it.
    if not (path.parent / RECORD_FILE).exists() and (start := _document_start(tokenizer)):
        tokenizer.settings.setdefault(DOCUMENT_START, start)
    return tokenizer


def _document_start(tokenizer: HuggingFaceTokenizer) -> str | None:
    """The token between documents, where a chat model has given its start or end role to a turn's mark."""
    start = tokenizer.settings.get("bos_token")
    stated = start or tokenizer.settings.get("eos_token")
    starts, ends = _USUAL_SPELLINGS["bos_token"], _USUAL_SPELLINGS["eos_token"]
    if stated is None or stated in starts + ends or tokenizer.frame([-1])[0] != -1:
        return None
    if start and start != "<|im_start|>" and start not in (tokenizer.chat_template or ""):
        return None
    return next((token for token in (*reversed(ends), *starts) if token in tokenizer.control_tokens), None)


def _implied_decoder(pipeline: tokenizers.Tokenizer) -> decoders.Decoder | None:
    """Home-made files often lack one. `Ġcat` would then be taken for the token's own text."""
    cutting = json.loads(pipeline.to_str())["pre_tokenizer"] or {"pretokenizers": []}
    steps = {step["type"]: step for step in cutting.get("pretokenizers", [cutting])}
    if "ByteLevel" in steps:
        return decoders.ByteLevel()
    if spaces := steps.get("Metaspace"):
        return decoders.Metaspace(spaces["replacement"], spaces["prepend_scheme"])
    if isinstance(pipeline.model, models.WordPiece):
        return decoders.WordPiece(pipeline.model.continuing_subword_prefix, cleanup=False)
    return None


def _read_settings(folder: Path, pipeline: tokenizers.Tokenizer) -> dict[str, Any]:
    """Each role's token and the chat template, from wherever transformers would take them."""
    stated = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    model = _read_json(folder / "config.json")
    keys = (*ROLES, DOCUMENT_START, "chat_template", "model_max_length")
    settings = {key: stated[key] for key in keys if key in stated}
    for role in ROLES:
        if isinstance(settings.get(role), dict):
            settings[role] = settings[role].get("content")
        elif role not in settings and isinstance(id := model.get(f"{role}_id"), int) and id >= 0:
            settings[role] = pipeline.id_to_token(id)
    if (folder / "chat_template.jinja").exists():
        settings["chat_template"] = (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    elif isinstance(templates := settings.get("chat_template"), list):
        settings["chat_template"] = {entry["name"]: entry["template"] for entry in templates}.get("default")
    return settings


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(
            f"Cannot read {path} as a JSON object ({error}). Mend it or fetch it again."
        ) from error
