"""Writing the file: what the model is, how it talks, and its weights."""

import math
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Stored
from gguf import GGUFWriter, LlamaFileType

from jaxlm.errors import UserError
from jaxlm.hub.framing import all_end_ids
from jaxlm.hub.gguf.architectures import choose_architecture, exact_context, write_settings
from jaxlm.hub.gguf.tensors import Tensor, gguf_tensors
from jaxlm.hub.gguf.vocabulary import gguf_vocabulary
from jaxlm.hub.settings import modules_using_bias
from jaxlm.model import LanguageModel
from jaxlm.progress import console, track
from jaxlm.storage import atomic
from jaxlm.tokenizers import Tokenizer, encode_chat, start_id
from jaxlm.tokenizers.chat_jinja import given_default

DTYPES = {
    "float32": (Stored.F32, LlamaFileType.ALL_F32),
    "float16": (Stored.F16, LlamaFileType.MOSTLY_F16),
    "bfloat16": (Stored.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Stored.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_ALWAYS_FLOAT32 = ("_norm.weight", "ffn_gate_inp.weight", "position_embd.weight")


def export_gguf(model: LanguageModel, path: str | Path, dtype: str = "float32") -> str:
    """Write a new file, with matrices in one of `DTYPES`. Returns llama.cpp's name for the architecture."""
    path, config = Path(path).expanduser(), model.config
    if dtype.lower() not in DTYPES:
        raise UserError(f"Cannot write GGUF as {dtype}. Choose from {', '.join(DTYPES)}.")
    stored, file_type = DTYPES[dtype.lower()]
    require_new(path)
    architecture = choose_architecture(config, modules_using_bias(model.params))
    vocabulary = gguf_vocabulary(model.tokenizer)
    if model.tokenizer.vocab_size > config.vocab_dim:
        raise UserError("The tokenizer has more entries than the model has rows. Give the model its own.")

    writer = GGUFWriter(None, architecture.name)
    writer.add_type("model")
    writer.add_name(path.stem)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _write_card(writer, model)
    write_settings(writer, config, architecture)
    vocabulary.write(writer, config.vocab_dim)
    adds_start = _write_framing(writer, model)
    _write_sampling(writer, model)
    with atomic(path) as scratch:
        _write_file(writer, scratch, gguf_tensors(config, model.params, architecture), stored)

    if (context := exact_context(config, architecture)) < config.context:
        console.print(
            f"Note: llama.cpp's {architecture.name} has no window, so the context is {context:,} tokens."
        )
    if model.adds_start and not adds_start:
        start = model.tokenizer.decode([start_id(model.tokenizer) or 0])
        console.print(f"Note: in llama.cpp, open a raw prompt with {start} yourself. A chat needs nothing.")
    for caveat in vocabulary.caveats:
        console.print(f"Note: llama.cpp may give other ids for {caveat}.")
    return architecture.name


def require_new(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise UserError(f"{path} already exists. Choose another name, or delete it.")


def _write_card(writer: GGUFWriter, model: LanguageModel) -> None:
    if base := model.card.get("base"):
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, base)
    writer.add_license(model.card.get("license", ""))
    writer.add_license_name(model.card.get("license_name", ""))
    writer.add_license_link(model.card.get("license_link", ""))


def _write_framing(writer: GGUFWriter, model: LanguageModel) -> bool:
    """Returns whether llama.cpp is to open prompts with the start token.

    It fills a template's `bos_token` and `eos_token` from the ids written here.
    """
    tokenizer, template = model.tokenizer, model.tokenizer.chat_template or ""
    start, ends = start_id(tokenizer), list(all_end_ids(model))
    if tokenizer.eos_id is not None and ("eos_token" in template or not ends):
        ends = list(dict.fromkeys([tokenizer.eos_id, *ends]))
    if start is None or not ends:
        raise UserError("llama.cpp needs an end token, and this model has none. Name one as its eos_token.")
    bos = tokenizer.bos_id if "bos_token" in template and tokenizer.bos_id is not None else start
    writer.add_bos_token_id(bos)
    adds_start = model.adds_start and bos == start and not _chats_open_without(start, tokenizer)
    writer.add_add_bos_token(adds_start)
    writer.add_add_eos_token(False)
    keys = gguf.Keys.Tokenizer  # llama.cpp stops at the token of each of these roles
    roles = (keys.EOS_ID, keys.EOT_ID, keys.EOM_ID, keys.FIM_SEP_ID, keys.FIM_REP_ID, keys.FIM_PAD_ID)
    if len(ends) > len(roles):
        raise UserError(f"GGUF holds {len(roles)} end ids, and the model has {len(ends)}. Give it fewer.")
    for role, id in zip(roles, ends, strict=False):
        writer.add_uint32(role, id)
    for role, optional in (keys.UNK_ID, tokenizer.unk_id), (keys.PAD_ID, tokenizer.pad_id):
        if optional is not None:
            writer.add_uint32(role, optional)
    if given_default(template, "enable_thinking") == "false":  # llama.cpp always sets it, by default to true
        template = "{% set enable_thinking = false %}\n" + template
    if template:
        writer.add_chat_template(template)
    return adds_start


def _chats_open_without(start: int, tokenizer: Tokenizer) -> bool:
    """llama.cpp has one setting for raw prompts and for chats, and only a raw prompt can bring its own."""
    if tokenizer.chat_template:
        with suppress(UserError):  # a template that fails on the plainest chat says nothing
            return encode_chat(tokenizer, [{"role": "user", "content": "?"}], True).ids[:1] != [start]
    return False


def _write_sampling(writer: GGUFWriter, model: LanguageModel) -> None:
    stated = dict(model.sampling) | ({"temperature": 0} if model.sampling.get("do_sample") is False else {})
    settings = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    for key, add in settings.items():
        if stated.get(key) is not None:
            add(stated[key])  # type: ignore[operator]


def _stored_as(name: str, shape: tuple[int, ...], wanted: Stored) -> Stored:
    if len(shape) == 1 or name.endswith(_ALWAYS_FLOAT32):
        return Stored.F32
    return Stored.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _write_file(writer: GGUFWriter, path: Path, tensors: dict[str, Tensor], wanted: Stored) -> None:
    types = {name: _stored_as(name, tensor.shape, wanted) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, types[name]))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, types[name])
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in track(tensors.items(), "Exporting", len(tensors)):
            weights = np.ascontiguousarray(tensor.read())
            if types[name] == Stored.F16 and np.abs(weights).max() > np.finfo(np.float16).max:
                raise UserError(f"{name} is too large for float16. Export as bfloat16 or float32.")
            writer.write_tensor_data(gguf.quantize(weights, types[name]))
    finally:
        writer.close()
