"""tokenizer_config.json and the files beside it: special tokens' roles, added tokens and chat templates."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from jaxlm.errors import UserError
from jaxlm.storage import write_text
from jaxlm.tokenizers.hugging_face import (
    DOCUMENT_START,
    NAMED_TEMPLATES,
    ROLES,
    UNEMBEDDED,
    HuggingFaceTokenizer,
)
from jaxlm.tokenizers.record import RECORD_FILE

CONFIG, ADDED_TOKENS = "tokenizer_config.json", "added_tokens.json"
TEMPLATE_FILE, TEMPLATE_FOLDER = "chat_template.jinja", "additional_chat_templates"
_KEPT = (DOCUMENT_START, UNEMBEDDED, "model_max_length", "padding_side", "truncation_side")
_EXTRA = "additional_special_tokens"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_USUAL_SPELLINGS = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[CLS]"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "[SEP]"),
    "pad_token": ("<pad>", "[PAD]"),
}

Settings = dict[str, Any]


def with_settings(
    pipeline: tokenizers.Tokenizer, folder: Path | None, roles: Mapping[str, str]
) -> HuggingFaceTokenizer:
    """The tokenizer that transformers makes of a pipeline and its folder. `roles` are the defaults."""
    settings = dict(roles) | (_read_settings(folder, pipeline) if folder else {})
    special = {token.content for token in pipeline.get_added_tokens_decoder().values() if token.special}
    for role, spellings in _USUAL_SPELLINGS.items():
        if role not in settings and (found := [token for token in spellings if token in special]):
            settings[role] = found[0]
    tokenizer = HuggingFaceTokenizer(pipeline, settings)
    stated = settings.get(DOCUMENT_START)
    if stated and pipeline.token_to_id(str(stated)) is None:
        raise UserError(f"{DOCUMENT_START} in {folder} is {stated!r}, which is no token. Name one that is.")
    # What jaxlm saved is taken at its word, since a model may have trained with it.
    if not (folder and (folder / RECORD_FILE).exists()):
        tokenizer = with_document_start(tokenizer)
    embeddings = folder and read_json(folder / "config.json").get("vocab_size")
    return without_unembedded(tokenizer, embeddings) if isinstance(embeddings, int) else tokenizer


def adds_to_vocabulary_file(folder: Path, size: int) -> bool:
    """Whether a folder has a chat template, or tokens beyond the `size` of its vocabulary file."""
    stated = read_json(folder / CONFIG)
    return bool(_read_templates(folder, stated)) or max(_listed_tokens(folder, stated), default=0) >= size


def with_document_start(tokenizer: HuggingFaceTokenizer) -> HuggingFaceTokenizer:
    """Name the token between documents, where a chat model's BOS or EOS is a turn's marker."""
    start = tokenizer.settings.get("bos_token")
    stated = start or tokenizer.settings.get("eos_token")
    starts, ends = _USUAL_SPELLINGS["bos_token"], _USUAL_SPELLINGS["eos_token"]
    if stated is None or stated in starts + ends or tokenizer.frame([-1])[0] != -1:
        return tokenizer
    if start and start != "<|im_start|>" and start not in (tokenizer.chat_template or ""):
        return tokenizer
    usual = [token for token in (*reversed(ends), *starts) if token in tokenizer.control_tokens]
    if not usual:
        return tokenizer
    return HuggingFaceTokenizer(tokenizer.pipeline, {DOCUMENT_START: usual[0]} | tokenizer.settings)


def without_unembedded(tokenizer: HuggingFaceTokenizer, embeddings: int) -> HuggingFaceTokenizer:
    """Drop unused control tokens that lie past the embedding table, such as Gemma 3's image token."""
    spare = {token: id for token, id in tokenizer.control_tokens.items() if id >= embeddings}
    if not spare or len(spare) != tokenizer.vocab_size - embeddings:
        return tokenizer
    settings = tokenizer.settings
    templates = [tokenizer.chat_template or "", *settings.get(NAMED_TEMPLATES, {}).values()]
    used = " ".join(
        [*templates, *(str(settings.get(key)) for key in ("bos_token", "eos_token", DOCUMENT_START))]
    )
    if any(token in used or tokenizer.pipeline.model.token_to_id(token) is not None for token in spare):
        return tokenizer
    description = tokenizer.description()
    description["added_tokens"] = [each for each in description["added_tokens"] if each["id"] < embeddings]
    kept = {key: value for key, value in settings.items() if not (isinstance(value, str) and value in spare)}
    if _EXTRA in kept:
        kept[_EXTRA] = [token for token in kept[_EXTRA] if token not in spare]
    return HuggingFaceTokenizer(
        tokenizers.Tokenizer.from_str(json.dumps(description)), kept | {UNEMBEDDED: spare}
    )


def read_json(path: Path) -> Settings:
    """A file's JSON object, or an empty one if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Mend it or fetch it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object. Mend it or fetch it again.")
    return content


def _read_settings(folder: Path, pipeline: tokenizers.Tokenizer) -> Settings:
    """Read them from wherever transformers would, and add to `pipeline` the tokens that only they list."""
    stated = read_json(folder / "special_tokens_map.json") | read_json(folder / CONFIG)
    extra = stated.get("extra_special_tokens") or stated.get(_EXTRA) or []
    if isinstance(extra, dict):
        stated, extra = extra | stated, stated.get(_EXTRA) or []
    named = {key: _content(value) for key, value in stated.items() if key.endswith("_token")}
    settings = {key: token for key, token in named.items() if key in ROLES or isinstance(token, str)}
    extra = [token for token in map(_content, extra) if isinstance(token, str)]

    _add_listed(pipeline, _listed_tokens(folder, stated), folder)
    if not (folder / RECORD_FILE).exists():
        in_order = [settings.get(role) for role in (*ROLES, *settings)] + extra
        added = {token.content for token in pipeline.get_added_tokens_decoder().values()}
        pipeline.add_special_tokens(
            [token for token in dict.fromkeys(in_order) if token and token not in added]
        )
    if stated.get("add_prefix_space") and isinstance(pipeline.pre_tokenizer, pre_tokenizers.ByteLevel):
        pipeline.pre_tokenizer.add_prefix_space = True

    model = read_json(folder / "config.json")
    for role in ROLES:
        id = model.get(f"{role}_id")
        if role not in settings and isinstance(id, int) and id >= 0:
            settings[role] = pipeline.id_to_token(id)
    templates = _read_templates(folder, stated)
    optional = {"chat_template": templates.pop("default", None), NAMED_TEMPLATES: templates, _EXTRA: extra}
    settings |= {key: stated[key] for key in _KEPT if key in stated}
    return settings | {key: value for key, value in optional.items() if value}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _read_templates(folder: Path, stated: Settings) -> dict[str, str]:
    """Every chat template by name. Files take the place of all that tokenizer_config.json holds."""
    files = {path.stem: path for path in sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))}
    if (folder / TEMPLATE_FILE).exists():
        files["default"] = folder / TEMPLATE_FILE
    try:
        if files:
            return {name: path.read_text(encoding="utf-8-sig") for name, path in files.items()}
        listed = stated.get("chat_template") or {}
        if isinstance(listed, list):
            return {entry["name"]: entry["template"] for entry in listed}
        return {"default": listed} if isinstance(listed, str) else dict(listed)
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"Cannot read the chat templates of {folder} ({error!r}). Mend them.") from error


def write_templates(tokenizer: HuggingFaceTokenizer, folder: Path) -> None:
    """Write each chat template as a file, which is where a multimodal model's processor looks for it."""
    if tokenizer.chat_template:
        write_text(folder / TEMPLATE_FILE, tokenizer.chat_template)
    for name, template in tokenizer.settings.get(NAMED_TEMPLATES, {}).items():
        write_text(folder / TEMPLATE_FOLDER / Path(f"{name}.jinja").name, template)


def _listed_tokens(folder: Path, stated: Settings) -> dict[int, Settings]:
    """The added tokens by id, from `added_tokens_decoder` or else from the older added_tokens.json."""
    try:
        if "added_tokens_decoder" in stated:
            return {
                int(id): {"content": str(token["content"])}
                | {key: bool(token[key]) for key in _FLAGS if key in token}
                for id, token in stated["added_tokens_decoder"].items()
            }
        return {int(id): {"content": token} for token, id in read_json(folder / ADDED_TOKENS).items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"Cannot read the added tokens of {folder} ({error!r}). Mend {CONFIG}.") from error


def _add_listed(pipeline: tokenizers.Tokenizer, listed: Mapping[int, Settings], folder: Path) -> None:
    held = {id: token.__getstate__() for id, token in pipeline.get_added_tokens_decoder().items()}
    new = [token for id, token in sorted(listed.items()) if not token.items() <= held.get(id, {}).items()]
    pipeline.add_tokens([AddedToken(**token) for token in new])
    for id, token in listed.items():
        if pipeline.token_to_id(token["content"]) != id:
            raise UserError(
                f"{folder / CONFIG} gives the added token {token['content']!r} the id {id}, but the "
                f"vocabulary gives it {pipeline.token_to_id(token['content'])}. Make the two files agree."
            )
