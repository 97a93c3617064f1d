"""Export a `LanguageModel` as a GGUF file: metadata, vocabulary, chat template and weights."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Stored
from gguf import GGUFWriter, LlamaFileType

from jaxlm.errors import UserError
from jaxlm.hub.destination import exporting, require_new
from jaxlm.hub.framing import NEUTRAL_VALUES, SAMPLING_KEYS, all_end_ids
from jaxlm.hub.gguf import gemma4
from jaxlm.hub.gguf.architectures import choose_architecture, exact_context, write_settings
from jaxlm.hub.gguf.keys import END_IDS, OWN_KEY, SAMPLING
from jaxlm.hub.gguf.ollama import modelfile_of, modelfile_text
from jaxlm.hub.gguf.quantize import QUANTIZED, importance_matrix, quantize, require_llama_cpp, with_english
from jaxlm.hub.gguf.tensors import Tensor, gguf_tensors
from jaxlm.hub.gguf.vocabulary import gguf_vocabulary
from jaxlm.hub.settings import modules_using_bias
from jaxlm.model import LanguageModel
from jaxlm.progress import console, track
from jaxlm.storage import write_text
from jaxlm.tokenizers import Tokenizer, encode_chat, start_id
from jaxlm.tokenizers.chat_jinja import given_default
from jaxlm.tokenizers.hugging_face import DOCUMENT_START, NAMED_TEMPLATES, HuggingFaceTokenizer

DTYPES = {
    "float32": (Stored.F32, LlamaFileType.ALL_F32),
    "float16": (Stored.F16, LlamaFileType.MOSTLY_F16),
    "bfloat16": (Stored.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Stored.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_ALWAYS_FLOAT32 = ("_norm.weight", "ffn_gate_inp.weight", "position_embd.weight", "ssm_conv1d.weight")


def export_gguf(
    model: LanguageModel, path: str | Path, dtype: str = "float32", calibration: Sequence[str] = ()
) -> str:
    """Write a new GGUF file, and Ollama's Modelfile beside it. Returns llama.cpp's name for the architecture.

    Matrices are stored in one of `DTYPES` or `QUANTIZED`. The latter take an importance matrix from the texts
    in `calibration`, and from English.
    """
    path, dtype, config = Path(path).expanduser(), dtype.lower(), model.config
    require_writable(path, dtype)
    stored, file_type = DTYPES.get(dtype, DTYPES["bfloat16"])  # llama-quantize starts from this
    architecture = choose_architecture(config, modules_using_bias(model.params))
    vocabulary = gguf_vocabulary(model.tokenizer)
    if model.tokenizer.vocab_size > config.vocab_dim:
        raise UserError(
            "The tokenizer has more entries than the model has embeddings. Give the model its own."
        )

    writer = GGUFWriter(None, architecture.name)
    writer.add_type("model")
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _write_card(writer, model)
    write_settings(writer, config, architecture)
    vocabulary.write(writer, config.vocab_dim, path.stem)
    adds_start = _write_framing(writer, model)
    _write_sampling(writer, model)
    _write_own_settings(writer, model)
    start = model.tokenizer.decode([start_id(model.tokenizer) or 0])
    modelfile, notes = modelfile_text(model, path.name, start if adds_start else "")
    if architecture.name == gemma4.NAME:
        notes += gemma4.write_for_ollama(writer, model.tokenizer, vocabulary)
    tensors, context = gguf_tensors(config, model.params, architecture), exact_context(config, architecture)
    with exporting(path) as scratch:
        unquantised = scratch.with_name("unquantised.gguf") if dtype in QUANTIZED else scratch
        _write_file(writer, unquantised, tensors, stored)
        if dtype in QUANTIZED:
            matrix = scratch.with_name("calibration.gguf")
            importance_matrix(unquantised, with_english(calibration), matrix, context)
            quantize(unquantised, scratch, dtype, matrix, len(tensors))
    write_text(modelfile_of(path), modelfile)

    if context < config.context:
        notes.append(f"llama.cpp's {architecture.name} has no window, so the context is {context:,} tokens.")
    if model.adds_start and not adds_start:
        notes.append(f"in llama.cpp, open a raw prompt with {start} yourself. A chat needs nothing.")
    if ("_k" in dtype or dtype == "iq4_xs") and config.width % gguf.QK_K:
        notes.append(
            f"the width is no multiple of {gguf.QK_K}, so most matrices take a larger type than {dtype}."
        )
    if unheld := [key for key in model.sampling if key in NEUTRAL_VALUES]:
        notes.append(f"GGUF has no place for the model's {' and '.join(unheld)}.")
    notes += [f"llama.cpp may give other ids for {caveat}." for caveat in vocabulary.caveats]
    for note in notes:
        console.print(f"Note: {note}")
    return architecture.name


def require_writable(path: Path, dtype: str) -> None:
    """The checks that need no model, so that they can come before it is loaded."""
    if dtype not in (*DTYPES, *QUANTIZED):
        raise UserError(f"Cannot write GGUF as {dtype}. Choose from {', '.join([*DTYPES, *QUANTIZED])}.")
    require_new(path)
    modelfile_of(path)
    if dtype in QUANTIZED:
        require_llama_cpp(dtype)


def _write_card(writer: GGUFWriter, model: LanguageModel) -> None:
    if base := model.card.get("base"):
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, base)
    writer.add_license(model.card.get("license", ""))
    writer.add_license_name(model.card.get("license_name", ""))
    writer.add_license_link(model.card.get("license_link", ""))


def _write_framing(writer: GGUFWriter, model: LanguageModel) -> bool:
    """Write the special tokens and chat templates. Returns whether llama.cpp is to add a start token.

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
    if len(ends) > len(END_IDS):
        raise UserError(f"GGUF holds {len(END_IDS)} end ids, and the model has {len(ends)}. Give it fewer.")
    for role, id in zip(END_IDS, ends, strict=False):
        writer.add_uint32(role, id)
    keys = gguf.Keys.Tokenizer
    for role, optional in (keys.UNK_ID, tokenizer.unk_id), (keys.PAD_ID, tokenizer.pad_id):
        if optional is not None:
            writer.add_uint32(role, optional)
    named = tokenizer.settings.get(NAMED_TEMPLATES, {}) if isinstance(tokenizer, HuggingFaceTokenizer) else {}
    templates = [
        {"name": name, "template": _thinking_fixed(each)}
        for name, each in ({"default": template} | named).items()
        if each
    ]
    writer.add_chat_template(templates)
    return adds_start


def _thinking_fixed(template: str) -> str:
    """llama.cpp always sets `enable_thinking`, by default to true, so a default of false must be forced."""
    is_off = given_default(template, "enable_thinking") == "false"
    return "{% set enable_thinking = false %}\n" + template if is_off else template


def _chats_open_without(start: int, tokenizer: Tokenizer) -> bool:
    """llama.cpp has one setting for raw prompts and for chats, and only a raw prompt can bring its own."""
    if tokenizer.chat_template:
        with suppress(UserError):  # a template that fails on the plainest chat says nothing
            return encode_chat(tokenizer, [{"role": "user", "content": "?"}], True).ids[:1] != [start]
    return False


def _write_sampling(writer: GGUFWriter, model: LanguageModel) -> None:
    stated = dict(model.sampling) | ({"temperature": 0} if model.sampling.get("do_sample") is False else {})
    for name, key in SAMPLING.items():
        if stated.get(name) is not None:
            (writer.add_int32 if name == "top_k" else writer.add_float32)(key, stated[name])


def _write_own_settings(writer: GGUFWriter, model: LanguageModel) -> None:
    settings, scaling = model.tokenizer.to_hugging_face().settings, model.config.rope_scaling
    own = {
        "roles": {
            key: each for key, each in settings.items() if key.endswith("_token") or key == DOCUMENT_START
        },
        "adds_start": model.adds_start,
        "sampling": {key: each for key, each in model.sampling.items() if key in SAMPLING_KEYS},
        "rope_scaling": scaling and scaling.model_dump(),
    }
    writer.add_string(OWN_KEY, json.dumps(own))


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
        file = (writer.fout or [])[0]
        for name, tensor in track(tensors.items(), "Exporting", len(tensors)):
            weights = np.ascontiguousarray(tensor.read())
            if types[name] == Stored.F16 and np.abs(weights).max() > np.finfo(np.float16).max:
                raise UserError(f"{name} is too large for float16. Export as bfloat16 or float32.")
            # Not `write_tensor_data`: its error would not say that the disk is full.
            writer.write_padding(file, file.tell())
            file.write(gguf.quantize(weights, types[name]).data)
        writer.write_padding(file, file.tell())
    finally:
        writer.close()
