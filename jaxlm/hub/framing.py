"""A checkpoint's tokenizer, the tokens that open a prompt and end a reply, and its sampling defaults."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxlm.errors import UserError
from jaxlm.hub.files import GENERATION_CONFIG, fetch, read_optional_json
from jaxlm.hub.settings import Settings
from jaxlm.model import LanguageModel
from jaxlm.progress import console
from jaxlm.tokenizers import Tokenizer, load_tokenizer, start_id
from jaxlm.tokenizers.chat import terminator_ids
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.load import OTHER_HUB_FILES
from jaxlm.tokenizers.record import RECORD_FILE

PIPELINE = "tokenizer.json"
SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_tokenizer(name: str | Path, folder: Path) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether transformers opens a prompt with its start token."""
    if not (folder / PIPELINE).exists() or (folder / RECORD_FILE).exists():
        fetch(name, OTHER_HUB_FILES)
    tokenizer = load_tokenizer(folder)
    if not (folder / PIPELINE).exists():
        stated = read_optional_json(folder / "tokenizer_config.json")
        _warn_of_unread(name, folder, stated, tokenizer)
        return tokenizer, tokenizer.bos_id is not None and bool(stated.get("add_bos_token", True))

    # Transformers follows tokenizer.json, whichever back end we took from the folder, and not `bos_token`.
    theirs = tokenizer if isinstance(tokenizer, HuggingFaceTokenizer) else load_tokenizer(folder / PIPELINE)
    text = -1
    framed = theirs.frame([text])
    opening = framed[: framed.index(text)]
    if opening in ([], [start_id(tokenizer)]):
        return tokenizer, bool(opening)
    converted = theirs.to_hugging_face()
    spelling = "".join(str(converted.pipeline.id_to_token(id)) for id in opening)
    if len(opening) > 1 or "bos_token" in (converted.chat_template or ""):
        raise UserError(
            f"{name}/{PIPELINE} opens each text with {spelling}, but bos_token is "
            f"{converted.settings.get('bos_token')}. Make them agree."
        )
    return HuggingFaceTokenizer(converted.pipeline, converted.settings | {"bos_token": spelling}), True


def _warn_of_unread(name: str | Path, folder: Path, stated: Settings, tokenizer: Tokenizer) -> None:
    added = set(stated.get("added_tokens_decoder") or ()) - set(map(str, range(tokenizer.vocab_size)))
    if added or stated.get("chat_template") or (folder / "chat_template.jinja").exists():
        console.print(
            f"Warning: {name} has no {PIPELINE}, so its chat template and added tokens are not read. "
            "Load its tokenizer in transformers and call save_pretrained."
        )


def read_sampling(folder: Path) -> dict[str, Any]:
    """The sampling defaults that the checkpoint states."""
    stated = read_optional_json(folder / GENERATION_CONFIG)
    return {key: stated[key] for key in SAMPLING_KEYS if isinstance(stated.get(key), int | float)}


def all_end_ids(model: LanguageModel) -> tuple[int, ...]:
    """Many checkpoints leave their template's terminator out of their end ids. Here it comes first."""
    terminators: list[int] = []
    if model.tokenizer.chat_template:
        with suppress(UserError):  # a template that fails on the plainest chat has ended no reply
            terminators = terminator_ids(model.tokenizer)
    return tuple(dict.fromkeys([*terminators, *model.end_ids]))


def read_end_ids(folder: Path, settings: Settings, tokenizer: Tokenizer) -> tuple[int, ...]:
    generation = read_optional_json(folder / GENERATION_CONFIG)
    stated: tuple[Any, ...] = (
        generation.get("eos_token_id"),
        settings.get("eos_token_id"),
        tokenizer.eos_id,
        [],
    )
    found = next(ids for ids in stated if ids is not None)
    ids = found if isinstance(found, list) else [found]
    if not all(isinstance(id, int) for id in ids):
        raise UserError(f"eos_token_id in {folder} is {found!r}. Make it an id or a list of ids.")
    return tuple(id for id in ids if id >= 0)
