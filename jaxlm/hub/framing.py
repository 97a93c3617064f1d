"""A checkpoint's tokenizer, its BOS and EOS conventions, and its generation settings."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxlm.errors import UserError
from jaxlm.hub.files import GENERATION_CONFIG, fetch
from jaxlm.hub.settings import Settings
from jaxlm.model import LanguageModel
from jaxlm.tokenizers import Tokenizer, load_tokenizer, start_id
from jaxlm.tokenizers.chat import terminator_ids
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.load import further_files
from jaxlm.tokenizers.settings import read_json

PIPELINE = "tokenizer.json"
SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
LENGTH_KEYS = ("max_length", "max_new_tokens")
# The other keys of generation_config.json that change a reply, each with the value at which it does not.
NEUTRAL_VALUES: dict[str, Any] = {
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "force_words_ids"), None),
    **dict.fromkeys(("sequence_bias", "stop_strings", "forced_bos_token_id", "forced_eos_token_id"), None),
    **dict.fromkeys(
        ("exponential_decay_length_penalty", "watermarking_config", "dola_layers", "top_h"), None
    ),
    **dict.fromkeys(
        ("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0
    ),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
}


def read_tokenizer(name: str | Path, folder: Path) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether transformers opens a prompt with its start token."""
    if patterns := further_files(folder):
        fetch(name, patterns)
    tokenizer = load_tokenizer(folder)
    if not (folder / PIPELINE).exists():
        stated = read_json(folder / "tokenizer_config.json")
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


def read_generation(
    folder: Path, settings: Settings, tokenizer: Tokenizer
) -> tuple[tuple[int, ...], Settings]:
    """The end ids, and every setting that changes a reply. An older checkpoint has them in config.json."""
    stated = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else settings
    numbers = (*SAMPLING_KEYS, *LENGTH_KEYS)
    sampling = {key: stated[key] for key in numbers if isinstance(stated.get(key), int | float)}
    sampling |= {
        key: stated[key] for key, off in NEUTRAL_VALUES.items() if stated.get(key) not in (off, None, [])
    }
    if "suppress_tokens" in sampling:
        sampling["suppress_tokens"] = list(_ids(sampling["suppress_tokens"], "suppress_tokens", folder))
    ends: tuple[Any, ...] = stated.get("eos_token_id"), settings.get("eos_token_id"), tokenizer.eos_id, []
    return _ids(next(ids for ids in ends if ids is not None), "eos_token_id", folder), sampling


def _ids(stated: Any, key: str, folder: Path) -> tuple[int, ...]:
    ids = stated if isinstance(stated, list) else [stated]
    if not all(isinstance(id, int) for id in ids):
        raise UserError(f"{key} in {folder} is {stated!r}. Make it an id or a list of ids.")
    return tuple(id for id in ids if id >= 0)


def all_end_ids(model: LanguageModel) -> tuple[int, ...]:
    """The chat template's terminators, which many checkpoints leave out, and then the model's end ids."""
    terminators: list[int] = []
    if model.tokenizer.chat_template:
        with suppress(UserError):  # a template that fails on the plainest chat has ended no reply
            terminators = terminator_ids(model.tokenizer)
    return tuple(dict.fromkeys([*terminators, *model.end_ids]))
